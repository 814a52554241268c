"""Bilinear resizing as matrices, so that resizes can be chained, shifted and applied to a part of the output."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from swin_dense.fast.cpu.sums import Sums

# A tile of this many values stays in a processor's cache. A GPU wants larger pieces of work.
_TILE_VALUES = {'cpu': 2**21}
_LARGE_TILE_VALUES = 2**27


def resize_matrix(source: int, target: int, align_corners: bool = False, device: torch.device | None = None) -> Tensor:
    """The (target, source) matrix of `F.interpolate` along one axis."""
    return resize_rows(torch.eye(source, device=device), target, align_corners)


def nearest_matrix(source: int, target: int) -> Tensor:
    """`resize_matrix` for `mode='nearest'`."""
    return F.interpolate(torch.eye(source)[None], target)[0].T


def resize_rows(matrix: Tensor, target: int, align_corners: bool = False) -> Tensor:
    """A resize matrix followed by one more resize."""
    return F.interpolate(matrix.T[None], target, mode='linear', align_corners=align_corners)[0].T


def taps(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """A resize matrix as (target, k) weights and source lines. A row with fewer taps repeats one, with no weight."""
    weights, lines = matrix.topk(int(matrix.count_nonzero(1).max()))
    return weights, torch.where(weights > 0, lines, lines[:, :1])


def resample(values: Tensor, matrix: Tensor) -> Tensor:
    """`matrix @ values` for (A, L, B) values and an (L', L) matrix of mostly zeros. Gradients reach `values`."""
    if values.is_cpu:
        return _Resample.apply(values, matrix)
    return torch.bmm(matrix.to(values.dtype).expand(len(values), -1, -1), values)


class _Resample(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, matrix: Tensor) -> Tensor:
        ctx.matrix = matrix
        count, length, _ = values.shape
        sums = Sums.of(torch.arange(length).expand_as(matrix), matrix, count, length)
        return sums(values.reshape(count * length, -1)).view(count, len(matrix), -1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return resample(gradient, ctx.matrix.T), None


def tiles(height: int, width: int, channels: int, device: torch.device) -> Iterator[tuple[slice, slice]]:
    side = max(int((_TILE_VALUES.get(device.type, _LARGE_TILE_VALUES) / channels) ** 0.5), 1)
    for top in range(0, height, side):
        for left in range(0, width, side):
            yield slice(top, top + side), slice(left, left + side)


def support(matrix: Tensor) -> slice:
    """The source lines that some rows of a resize matrix read."""
    if not matrix.is_cpu:  # Finding them would mean waiting for the GPU, which is quicker at multiplying zeros.
        return slice(None)
    used = matrix.any(0).nonzero()
    return slice(int(used[0]), int(used[-1]) + 1)


def resize_grid(grid: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """(h, w, C) to (H, W, C), by an (H, h) and a (W, w) matrix."""
    widened = columns.to(grid) @ grid
    return (rows.to(grid) @ widened.flatten(1)).view(len(rows), len(columns), -1)
