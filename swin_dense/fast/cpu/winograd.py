"""3x3 convolution as Winograd's F(4x4, 3x3), with a quarter of the multiplications. For float32 on a CPU.

Each 6x6 tile of the input is transformed to 36 points. Channels are mixed at each point on its own, which is one
grouped 1x1 convolution, and the 36 results are transformed to a 4x4 tile of the output. Both transforms are weighted
sums of pixels, which go straight from and to (B, H, W, C) grids.
"""

from collections.abc import Callable, Iterator
from functools import lru_cache

import torch
from torch import Tensor

from swin_dense.fast.cpu.recompute import Kernels, Layer, unchanged
from swin_dense.fast.cpu.sums import Sums

_TILE, _POINTS = 4, 36
# The transformed tiles of one chunk hold about this many values, and stay in the processor's cache.
_CHUNK_VALUES = 3 * 2**20


def _powers(count: int) -> Tensor:
    """(6, count): evaluates a polynomial at five points and at infinity. These points round less than 0, ±1, ±2."""
    points = torch.tensor([0, 1, -1, 0.5, -2], dtype=torch.float64, device='cpu')
    powers = torch.stack([points**exponent for exponent in range(count)], dim=1)
    return torch.cat([powers, torch.eye(count, dtype=torch.float64, device='cpu')[-1:]])


_TO_POINTS = _powers(6).inverse().T.round(decimals=12).float()  # (6, 6)
_FROM_POINTS = _powers(_TILE).T.float()  # (4, 6)
_KERNEL_TO_POINTS = torch.kron(_powers(3), _powers(3)).float()  # (36, 9)


@lru_cache(maxsize=48)
@torch.inference_mode(False)
def _to_points(count: int, height: int, width: int, above: int, below: int, adjoint: bool) -> Sums:
    """Pixels to (tile, point) rows. The input has `above` and `below` rows of context; elsewhere the border is zero.

    With `adjoint`, the transpose of `_from_points`, for gradients.
    """
    matrix, reach = (_FROM_POINTS.T, 0) if adjoint else (_TO_POINTS, 1)
    axes = []
    for length, before, after in ((height, above, below), (width, 0, 0)):
        lines = torch.arange(0, length, _TILE)[:, None] + torch.arange(matrix.shape[1]) - reach + before
        axes.append((lines, matrix * ((lines >= 0) & (lines < before + length + after))[:, None]))
    (rows, down), (columns, across) = axes
    weights = torch.einsum('ypi,xqj->yxpqij', down, across)
    pixels = (rows[:, None, None, None, :, None] * width + columns[:, None, None, None, :]).expand_as(weights)
    taps = matrix.shape[1] ** 2
    return Sums.of(pixels.reshape(-1, taps), weights.reshape(-1, taps), count, (above + height + below) * width)


@lru_cache(maxsize=32)
@torch.inference_mode(False)
def _from_points(count: int, height: int, width: int) -> Sums:
    y, x, across = torch.arange(height), torch.arange(width), -(-width // _TILE)
    tiles = (y[:, None] // _TILE * across + x // _TILE).view(-1, 1)
    weights = torch.einsum('yp,xq->yxpq', _FROM_POINTS[y % _TILE], _FROM_POINTS[x % _TILE]).reshape(-1, _POINTS)
    return Sums.of(tiles * _POINTS + torch.arange(_POINTS), weights, count, -(-height // _TILE) * across * _POINTS)


def _chunks(grid: Tensor) -> Iterator[tuple[slice, slice, Tensor]]:
    """Several small images, or a band of one large one: its images, its rows, and its (tiles, 36 * C) points."""
    batch, height, width, channels = grid.shape
    tile_rows = max(_CHUNK_VALUES // (_POINTS * channels * -(-width // _TILE)), 1)
    band, images = min(tile_rows * _TILE, height), max(tile_rows // -(-height // _TILE), 1)
    for first in range(0, batch, images):
        for top in range(0, height, band):
            bottom = min(top + band, height)
            above, below = int(top > 0), int(bottom < height)
            part = grid[first : first + images, top - above : bottom + below]
            points = _to_points(len(part), bottom - top, width, above, below, False)(part.reshape(-1, channels))
            yield slice(first, first + images), slice(top, bottom), points.view(-1, _POINTS * channels)


def _as_image(points: Tensor) -> Tensor:
    return points[None, :, None].permute(0, 3, 1, 2)


def _convolve(grid: Tensor, weight: Tensor, bias: Tensor | None, relu: bool = False) -> Tensor:
    outputs, inputs = weight.shape[:2]
    kernel = (_KERNEL_TO_POINTS @ weight.reshape(-1, 9).T).view(_POINTS * outputs, inputs, 1, 1)
    geometry = ([0, 0], [1, 1], [1, 1], _POINTS)  # padding, stride, dilation, groups
    result = grid.new_empty(*grid.shape[:3], outputs)
    for images, rows, points in _chunks(grid):
        if not kernel.is_mkldnn:
            kernel = torch.ops.mkldnn._reorder_convolution_weight(kernel, *geometry, list(_as_image(points).shape))
        mixed = torch.ops.mkldnn._convolution_pointwise(_as_image(points), kernel, None, *geometry, 'none', [], '')
        target = result[images, rows]
        pixels = _from_points(*target.shape[:3])(mixed.permute(0, 2, 3, 1).reshape(-1, outputs)).view(target.shape)
        if bias is not None:
            pixels += bias
        if relu:
            torch.clamp_min(pixels, 0, out=target)
        else:
            target.copy_(pixels)
    return result


def _input_gradient(gradient: Tensor, weight: Tensor) -> Tensor:
    return _convolve(gradient, weight.flip(2, 3).transpose(0, 1), None)


def _weight_gradient(gradient: Tensor, grid: Tensor) -> Tensor:
    outputs, inputs = gradient.shape[3], grid.shape[3]
    totals = grid.new_zeros(_POINTS, outputs, inputs)
    for images, rows, points in _chunks(grid):
        part = gradient[images, rows]
        grads = _to_points(*part.shape[:3], 0, 0, True)(part.reshape(-1, outputs)).view(-1, _POINTS, outputs)
        totals.baddbmm_(grads.permute(1, 2, 0), points.view(-1, _POINTS, inputs).transpose(0, 1))
    return (totals.flatten(1).T @ _KERNEL_TO_POINTS).view(outputs, inputs, 3, 3)


_KERNELS = Kernels(_convolve, _input_gradient, _weight_gradient)


def winograd(
    grid: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    before: Callable[..., Tensor] = unchanged,
    *parameters: Tensor,
    relu: bool = False,
) -> Tensor:
    """Convolve the (B, H, W, C) grid `before(grid, *parameters)` with a padding of 1. `before` is as for `linear`."""
    if not torch.is_grad_enabled():
        return _convolve(before(grid, *parameters), weight, bias, relu)
    result = Layer.apply(_KERNELS, weight, bias, before, grid, *parameters)
    return result.relu_() if relu else result
