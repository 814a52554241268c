"""`Block.forward` with PyTorch's fused attention, and with one gather for padding, shift and partition."""

from contextlib import nullcontext
from functools import lru_cache

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from swin_dense.ops.modes import computing_dtype
from swin_dense.ops.windows import MASKED, partition, shift_regions, unpartition
from swin_dense.swin.layers import Block, WindowAttention, add_branch

_MOST_WINDOWS = 65535  # in one launch of CUDA's fused attention


def run_layer(layer: nn.Module, x: Tensor) -> Tensor:
    return layer(x)


def run_block(block: Block, grid: Tensor, shift: int) -> Tensor:
    grid = add_branch(grid, _attention(block.attn, block.norm1(grid), shift), block.keep_scale(grid))
    return add_branch(grid, block.mlp(block.norm2(grid)), block.keep_scale(grid))


def _attention(attn: WindowAttention, grid: Tensor, shift: int) -> Tensor:
    batch, height, width, channels = grid.shape
    tokens, slots, apart = _geometry(height, width, attn.window_size, shift, grid.device)
    size, count, dtype = attn.window_size**2, batch * len(apart), computing_dtype(grid)
    # CUDA's fused attention keeps what its backward pass needs only if the queries, keys or values need gradients.
    only_bias = attn.relative_position_bias_table.requires_grad and not attn.qkv.weight.requires_grad
    if only_bias or not 0 < count <= _MOST_WINDOWS:
        return attn(grid, shift)
    windows = F.pad(grid.flatten(1, 2).to(dtype), (0, 0, 0, 1)).index_select(1, tokens)
    query, key, value = attn.qkv(windows).view(count, size, 3, -1, attn.head_width).permute(2, 0, 3, 1, 4).unbind()
    bias = attn.position_bias().to(dtype)[None]
    if shift:
        bias = torch.where(apart.expand(batch, -1, 1, -1, -1), bias + MASKED, bias).flatten(0, 1)
    backends = torch.nn.attention.SDPBackend
    # cuDNN's attention would be compiled anew for each image size.
    with nn.attention.sdpa_kernel([backends.EFFICIENT_ATTENTION, backends.MATH]) if grid.is_cuda else nullcontext():
        mixed = F.scaled_dot_product_attention(query, key, value, bias)
    return attn.proj(mixed.transpose(1, 2).reshape(batch, -1, channels).index_select(1, slots)).view(grid.shape)


@lru_cache(maxsize=32)  # One image size takes eight entries.
@torch.inference_mode(False)
def _geometry(height: int, width: int, size: int, shift: int, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """Each slot's token, with one past the last for padding; each token's slot; and the pairs that are masked."""
    numbers = torch.arange(height * width, device=device).view(1, height, width, 1)
    tokens = partition(numbers, size, shift, fill=height * width)
    slots = unpartition(torch.arange(tokens.numel(), device=device).view(tokens.shape), height, width, size, shift)
    regions = shift_regions(height, width, size, shift, device)[:, None]
    return tokens.flatten(), slots.flatten(), regions[..., None] != regions[..., None, :]
