"""The CPU fast path of `Block.forward`: the whole block on a few thousand tokens at a time.

Tokens are gathered in window order, so nothing is padded, rolled or partitioned, and the linear layers never see
padding. Attention weights and the MLP's wide layer are computed again in the backward pass, which takes about as long
as keeping them would, in less than half the memory.
"""

from collections.abc import Callable
from functools import partial
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from swin_dense.fast.choose import is_cpu_tuned
from swin_dense.fast.cpu.attention import attend_quickly
from swin_dense.fast.cpu.buffers import PIECE, empty
from swin_dense.fast.cpu.linear import linear, multiply
from swin_dense.fast.cpu.window_order import Chunk, Reorder, window_order
from swin_dense.ops.attention import attend
from swin_dense.ops.windows import region_mask
from swin_dense.swin.layers import PATCH_SIZE, Block, PatchEmbedding, PatchMerging, add_branch, join_neighbours

# In a smaller grid, the memory saved is not worth computing anything twice.
_FEWEST_VALUES_TO_RECOMPUTE = 2_000_000


def run_layer(layer: nn.Module, x: Tensor) -> Tensor:
    """`layer(x)` for the layers between the blocks. Without gradients, it takes a few lines of the result at a time."""
    if isinstance(layer, PatchEmbedding):
        return _by_lines(partial(_embed, layer), x, 2, PATCH_SIZE)
    return _by_lines(partial(_merge, layer), x, 1, 2) if isinstance(layer, PatchMerging) else _by_lines(layer, x, 1, 1)


def _embed(layer: PatchEmbedding, images: Tensor) -> Tensor:
    # The residual stream starts here. Under autocast, too, it has the type of the weights.
    return layer.norm(layer.project(images).to(layer.norm.weight.dtype))


def _merge(layer: PatchMerging, grid: Tensor) -> Tensor:
    return norm_linear(join_neighbours(grid), layer.norm, layer.reduction).to(grid.dtype)


def _by_lines(function: Callable[[Tensor], Tensor], x: Tensor, axis: int, stride: int) -> Tensor:
    """A function to (B, H, W, C) grids, each line of which comes from its own `stride` lines along `axis` of `x`."""
    if torch.is_grad_enabled() or x.nbytes <= PIECE:
        return function(x)
    result, lines = None, max(x.shape[axis] * PIECE // (x.nbytes * stride), 1)
    for index, part in enumerate(map(function, x.split(lines * stride, axis))):
        if result is None:
            result = empty((len(x), -(-x.shape[axis] // stride), *part.shape[2:]), part.dtype)
        result[:, index * lines : (index + 1) * lines] = part
    return cast(Tensor, result)


def run_block(block: Block, grid: Tensor, shift: int) -> Tensor:
    trained = grid.requires_grad or any(parameter.requires_grad for parameter in block.parameters())
    with torch.set_grad_enabled(torch.is_grad_enabled() and trained):  # A frozen stage runs as it does in prediction.
        return _run_block(block, grid, shift)


def _run_block(block: Block, grid: Tensor, shift: int) -> Tensor:
    batch, height, width, channels = grid.shape
    order = window_order(batch, height, width, block.attn.window_size, shift)
    tokens = grid.reshape(-1, channels)
    bias = block.attn.position_bias()
    keep_scales = [block.keep_scale(grid), block.keep_scale(grid)]

    def project(layer: nn.Linear, before: Callable[..., Tensor], x: Tensor, *parameters: Tensor) -> Tensor:
        if grid.numel() >= _FEWEST_VALUES_TO_RECOMPUTE:
            return linear(x, layer.weight, layer.bias, before, *parameters)
        return linear(before(x, *parameters), layer.weight, layer.bias)

    def run(chunk: Chunk, x: Tensor) -> Tensor:
        first, second = (s if s is None else s.view(-1, 1)[chunk.tokens // (height * width)] for s in keep_scales)
        x = add_branch(x, _attention(block, x, chunk, bias, project), first)
        return add_branch(x, _mlp(block, x, project), second)

    if torch.is_grad_enabled():
        # Gathering chunk by chunk would make one full-size gradient for each chunk.
        parts = Reorder.apply(tokens, order.forward, order.inverse).split([len(c.tokens) for c in order.chunks])
        results = torch.cat([run(chunk, part) for chunk, part in zip(order.chunks, parts, strict=True)])
        return Reorder.apply(results, order.inverse, order.forward).view(grid.shape)
    results = empty(tokens.shape, tokens.dtype)
    for chunk in order.chunks:
        results.index_copy_(0, chunk.tokens, run(chunk, tokens.index_select(0, chunk.tokens)))
    return results.view(grid.shape)


def norm_linear(x: Tensor, norm: nn.LayerNorm, layer: nn.Linear) -> Tensor:
    """`layer(norm(x))`, keeping only `x` for the backward pass."""

    def normalise(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return F.layer_norm(x, norm.normalized_shape, weight, bias, norm.eps)

    return linear(x, layer.weight, layer.bias, normalise, norm.weight, norm.bias)


def _attention(block: Block, x: Tensor, chunk: Chunk, bias: Tensor, project: Callable[..., Tensor]) -> Tensor:
    def mix(qkv: Tensor, bias: Tensor, padding: Tensor | None = None) -> Tensor:
        if padding is not None and chunk.slots is not None:
            qkv = padding.to(qkv.dtype).repeat(chunk.windows * bias.shape[1], 1).index_put_((chunk.slots,), qkv)
        mask = None if chunk.regions is None else region_mask(chunk.regions, x.dtype)
        quick = not torch.is_grad_enabled() and is_cpu_tuned(qkv)
        mixed = (attend_quickly if quick else attend)(qkv.unflatten(0, (chunk.windows, -1)), bias, mask).flatten(0, 1)
        return mixed if chunk.slots is None else mixed.index_select(0, chunk.slots)

    # Padding is zero after the norm, so the linear layer would turn it into its bias.
    padding = [] if chunk.slots is None else [block.attn.qkv.bias]
    return project(block.attn.proj, mix, norm_linear(x, block.norm1, block.attn.qkv), bias, *padding)


def _mlp(block: Block, x: Tensor, project: Callable[..., Tensor]) -> Tensor:
    norm, first, second = block.norm2, block.mlp.fc1, block.mlp.fc2

    def widen(x: Tensor, gain: Tensor, offset: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        x = F.layer_norm(x, norm.normalized_shape, gain, offset, norm.eps)
        return F.gelu(linear(x, weight, bias)) if torch.is_grad_enabled() else multiply(x, weight, bias, 'gelu')

    return project(second, widen, x, norm.weight, norm.bias, first.weight, first.bias)
