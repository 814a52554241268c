"""Patch embedding, window attention, the Swin block and patch merging. All pass (B, H, W, C) grids."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from swin_dense.ops.attention import attend
from swin_dense.ops.modes import is_eager
from swin_dense.ops.windows import (
    padded_length,
    partition,
    region_mask,
    relative_position_index,
    shift_regions,
    unpartition,
)

PATCH_SIZE = 4


class PatchEmbedding(nn.Module):
    def __init__(self, in_channels: int, channels: int) -> None:
        super().__init__()
        self.proj = nn.Conv2d(in_channels, channels, PATCH_SIZE, stride=PATCH_SIZE)
        self.norm = nn.LayerNorm(channels)

    def forward(self, images: Tensor) -> Tensor:
        """(B, in_channels, H, W) to (B, ceil(H / 4), ceil(W / 4), C)."""
        return self.norm(self.project(images))

    def project(self, images: Tensor) -> Tensor:
        height, width = images.shape[2:]
        padding = (0, padded_length(width, PATCH_SIZE) - width, 0, padded_length(height, PATCH_SIZE) - height)
        images = F.pad(images, padding).contiguous(memory_format=torch.channels_last)
        return self.proj(images).permute(0, 2, 3, 1)


class WindowAttention(nn.Module):
    """Self-attention inside (shifted) windows, with a learned bias for each relative position."""

    position_index: Tensor

    def __init__(self, channels: int, num_heads: int, window_size: int) -> None:
        super().__init__()
        self.window_size, self.head_width = window_size, channels // num_heads
        self.relative_position_bias_table = nn.Parameter(torch.zeros((2 * window_size - 1) ** 2, num_heads))
        self.qkv = nn.Linear(channels, 3 * channels)
        self.proj = nn.Linear(channels, channels)
        self.register_buffer('position_index', relative_position_index(window_size), persistent=False)

    def position_bias(self) -> Tensor:
        """(heads, N, N)."""
        bias = self.relative_position_bias_table.T.index_select(1, self.position_index.flatten())
        return bias.unflatten(1, self.position_index.shape)

    def forward(self, grid: Tensor, shift: int) -> Tensor:
        _, height, width, _ = grid.shape
        mask = None
        if shift:
            mask = region_mask(shift_regions(height, width, self.window_size, shift, grid.device), grid.dtype)
        # Padding is not masked: as in the published models, it takes part with the qkv bias as key and value.
        windows = partition(grid, self.window_size, shift)
        windows = self.proj(attend(self.qkv(windows), self.position_bias(), mask))
        return unpartition(windows, height, width, self.window_size, shift)


class Mlp(nn.Module):
    def __init__(self, channels: int, ratio: float) -> None:
        super().__init__()
        self.fc1 = nn.Linear(channels, int(channels * ratio))
        self.fc2 = nn.Linear(int(channels * ratio), channels)

    def forward(self, x: Tensor) -> Tensor:
        return self.fc2(F.gelu(self.fc1(x)))


class Block(nn.Module):
    def __init__(self, channels: int, num_heads: int, window_size: int, mlp_ratio: float, drop_path: float) -> None:
        super().__init__()
        self.drop_path = drop_path
        self.norm1 = nn.LayerNorm(channels)
        self.attn = WindowAttention(channels, num_heads, window_size)
        self.norm2 = nn.LayerNorm(channels)
        self.mlp = Mlp(channels, mlp_ratio)

    def keep_scale(self, grid: Tensor) -> Tensor | None:
        """Stochastic depth: a (B, 1, 1, 1) factor for one residual branch, or None when nothing is dropped."""
        if not (self.training and self.drop_path):
            return None
        keep = 1 - self.drop_path
        return grid.new_empty(len(grid), 1, 1, 1).bernoulli_(keep) / keep

    def forward(self, grid: Tensor, shift: int) -> Tensor:
        grid = add_branch(grid, self.attn(self.norm1(grid), shift), self.keep_scale(grid))
        return add_branch(grid, self.mlp(self.norm2(grid)), self.keep_scale(grid))


def add_branch(x: Tensor, branch: Tensor, keep_scale: Tensor | None) -> Tensor:
    return x + branch if keep_scale is None else torch.addcmul(x, branch, keep_scale)


class PatchMerging(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(4 * channels)
        self.reduction = nn.Linear(4 * channels, 2 * channels, bias=False)

    def forward(self, grid: Tensor) -> Tensor:
        """(B, H, W, C) to (B, ceil(H / 2), ceil(W / 2), 2C)."""
        return self.reduction(self.norm(join_neighbours(grid)))


def join_neighbours(grid: Tensor) -> Tensor:
    """The tokens of each 2x2 square side by side, column by column as the official weights expect."""
    batch, height, width, channels = grid.shape
    if not is_eager() or height % 2 or width % 2:
        grid = F.pad(grid, (0, 0, 0, width % 2, 0, height % 2))
    down, across = (height + 1) // 2, (width + 1) // 2
    squares = grid.reshape(batch, down, 2, across, 2, channels).permute(0, 1, 3, 4, 2, 5)
    return squares.reshape(batch, down, across, 4 * channels)


# What a fast path expects to find. It reads the weights and calls no layer, so it would miss an adapter such as LoRA.
KINDS = {Block, WindowAttention, Mlp, PatchEmbedding, PatchMerging, nn.Linear, nn.LayerNorm, nn.Conv2d}
