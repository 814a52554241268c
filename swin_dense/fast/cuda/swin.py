"""The GPU fast path of `Block.forward`. The linear layers never see padding.

A block hands its last residual sum to the next one unfinished, so that one kernel can both add and normalise.
"""

from torch import Tensor, nn
from torch.nn import functional as F

from swin_dense.fast.cuda.attention import AttentionBranch
from swin_dense.fast.cuda.mlp import MlpBranch
from swin_dense.fast.cuda.norm import Residual
from swin_dense.ops.modes import computing_dtype, is_eager
from swin_dense.swin.layers import Block, PatchEmbedding, PatchMerging, add_branch, join_neighbours


def run_block(block: Block, residual: Residual, shift: int) -> Residual:
    if not is_eager():
        return Residual(_run_for_compiler(block, residual.grid, shift))
    attn, first, second, dtype = block.attn, block.mlp.fc1, block.mlp.fc2, computing_dtype(residual.grid)
    grid, normed = residual.normalised(block.norm1, dtype)
    weights = (attn.qkv.weight, attn.qkv.bias, attn.relative_position_bias_table, attn.proj.weight)
    branch = AttentionBranch.apply(normed, *weights, attn.window_size, shift)
    grid, normed = Residual(grid, branch, attn.proj.bias, block.keep_scale(grid)).normalised(block.norm2, dtype)
    branch = MlpBranch.apply(normed, first.weight, first.bias, second.weight)
    return Residual(grid, branch, second.bias, block.keep_scale(grid))


def _run_for_compiler(block: Block, grid: Tensor, shift: int) -> Tensor:
    """The compiler fuses all but attention by itself."""
    # Imported here because it registers an operator, which the old PyTorch of a compiled mmcv cannot do.
    from swin_dense.fast.cuda.operator import window_attention

    attn = block.attn
    qkv = F.linear(block.norm1(grid), attn.qkv.weight)
    mixed = window_attention(qkv, attn.qkv.bias, attn.relative_position_bias_table, attn.window_size, shift)
    grid = add_branch(grid, attn.proj(mixed), block.keep_scale(grid))
    return add_branch(grid, block.mlp(block.norm2(grid)), block.keep_scale(grid))


def run_layer(layer: nn.Module, x: Tensor) -> Tensor:
    """`layer(x)` for the layers between the blocks, with our LayerNorm. PyTorch's is slow on narrow tokens."""
    if not is_eager():
        return layer(x)
    if isinstance(layer, PatchMerging):
        return layer.reduction(Residual(join_neighbours(x)).normalised(layer.norm, computing_dtype(x))[1])
    if isinstance(layer, PatchEmbedding):
        return run_layer(layer.norm, layer.project(x))
    assert isinstance(layer, nn.LayerNorm)
    return Residual(x).normalised(layer, layer.weight.dtype)[1]
