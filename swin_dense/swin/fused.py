"""The GPU fast path of `Block.forward`: attention is one kernel, and the linear layers never see padding."""

from torch import Tensor

from swin_dense.swin.layers import Block, add_branch


def run_fused(block: Block, grid: Tensor, shift: int) -> Tensor:
    # Imported here because it registers an operator, which the old PyTorch of a compiled mmcv cannot do.
    from swin_dense.ops.attention_triton import window_attention

    attn = block.attn
    qkv = attn.qkv(block.norm1(grid))
    # Padding is zero after the norm, so the linear layer would turn it into its bias.
    mixed = window_attention(qkv, attn.qkv.bias, attn.relative_position_bias_table, attn.window_size, shift)
    grid = add_branch(grid, attn.proj(mixed), block.survival(grid))
    return add_branch(grid, block.mlp(block.norm2(grid)), block.survival(grid))
