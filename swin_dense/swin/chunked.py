"""The CPU fast path of `Block.forward`: the whole block on a few thousand tokens at a time.

Tokens are gathered in window order, so nothing is padded, rolled or partitioned, and the linear layers never see
padding.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from swin_dense.ops.attention import attend
from swin_dense.ops.linear import linear, multiply
from swin_dense.ops.window_order import Chunk, Reorder, window_order
from swin_dense.ops.windows import region_mask
from swin_dense.swin.layers import Block, add_branch, norm_linear


def run_chunked(block: Block, grid: Tensor, shift: int) -> Tensor:
    batch, height, width, channels = grid.shape
    order = window_order(batch, height, width, block.attn.window_size, shift)
    tokens = grid.reshape(-1, channels)
    bias = block.attn.position_bias()
    survivals = [block.survival(grid), block.survival(grid)]

    def run(chunk: Chunk, x: Tensor) -> Tensor:
        first, second = (s if s is None else s.view(-1, 1)[chunk.tokens // (height * width)] for s in survivals)
        x = add_branch(x, _attention(block, x, chunk, bias), first)
        return add_branch(x, _mlp(block, x), second)

    if torch.is_grad_enabled():
        # Gathering chunk by chunk would make one full-size gradient for each chunk.
        parts = Reorder.apply(tokens, order.forward, order.inverse).split([len(c.tokens) for c in order.chunks])
        results = torch.cat([run(chunk, part) for chunk, part in zip(order.chunks, parts, strict=True)])
        return Reorder.apply(results, order.inverse, order.forward).view(grid.shape)
    results = torch.empty_like(tokens)
    for chunk in order.chunks:
        results.index_copy_(0, chunk.tokens, run(chunk, tokens.index_select(0, chunk.tokens)))
    return results.view(grid.shape)


def _attention(block: Block, x: Tensor, chunk: Chunk, bias: Tensor) -> Tensor:
    qkv = norm_linear(x, block.norm1, block.attn.qkv)
    if chunk.slots is not None:
        # Padding is zero after the norm, so the linear layer would turn it into its bias.
        padding = block.attn.qkv.bias.to(qkv.dtype).repeat(chunk.windows * bias.shape[1], 1)
        qkv = padding.index_put_((chunk.slots,), qkv)
    mask = None if chunk.regions is None else region_mask(chunk.regions, x.dtype)
    mixed = attend(qkv.unflatten(0, (chunk.windows, -1)), bias, mask).flatten(0, 1)
    if chunk.slots is not None:
        mixed = mixed.index_select(0, chunk.slots)
    return linear(mixed, block.attn.proj.weight, block.attn.proj.bias)


def _mlp(block: Block, x: Tensor) -> Tensor:
    first, second = block.mlp.fc1, block.mlp.fc2
    if torch.is_grad_enabled():
        return linear(norm_linear(x, block.norm2, first), second.weight, second.bias, F.gelu)
    return multiply(multiply(block.norm2(x), first.weight, first.bias, 'gelu'), second.weight, second.bias)
