"""3x3 convolution by Winograd's method, on a CPU.

In float32, each 6x6 tile of the input is transformed to 36 points. Channels are mixed at each point on its own, which
is one grouped 1x1 convolution, and the 36 results are transformed to a 4x4 tile of the output. That is a quarter of the
multiplications. Both transforms are weighted sums of pixels, which go straight from and to (B, H, W, C) grids.

Such tiles magnify rounding tenfold, so bfloat16 takes 16 points to a 2x2 tile, which does not even double it.
"""

from collections.abc import Callable, Iterator
from functools import cache, lru_cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from swin_dense.fast.cpu import onednn
from swin_dense.fast.cpu.buffers import empty
from swin_dense.fast.cpu.recompute import Kernels, Layer, unchanged
from swin_dense.fast.cpu.sums import Sums

# Where the polynomials are evaluated, besides infinity. The five round less than 0, ±1, ±2.
_PLACES = {torch.float32: (1, 0, -1, 0.5, -2), torch.bfloat16: (1, 0, -1)}
# A chunk has enough pixels to pay for reading the kernel, and if its points take fewer bytes than this, more pixels.
_CHUNK_PIXELS, _CHUNK_BYTES = 2560, 2**22
# Tiles are padded to a multiple of this, so that images of many sizes give oneDNN few shapes.
_TILE_STEP = 8


class Scheme(NamedTuple):
    tile: int  # side of an output tile
    points: int  # of a tile. The first adds to all its pixels alike.
    to_points: Tensor  # (tile + 2, tile + 2)
    from_points: Tensor  # (tile, tile + 2)
    kernel_to_points: Tensor  # (points, 9)


@cache
@torch.inference_mode(False)
def scheme_of(dtype: torch.dtype) -> Scheme:
    places = torch.tensor(_PLACES[dtype], dtype=torch.float64, device='cpu')

    def powers(count: int) -> Tensor:
        finite = torch.stack([places**exponent for exponent in range(count)], dim=1)
        return torch.cat([finite, torch.eye(count, dtype=torch.float64, device='cpu')[-1:]])

    side = len(places) + 1
    matrices = powers(side).inverse().T.round(decimals=12), powers(side - 2).T, torch.kron(powers(3), powers(3))
    return Scheme(side - 2, side**2, *(matrix.float() for matrix in matrices))


class Mixing:
    """Mixes the channels of (tiles, points, C) values, each point with its own transform of a 3x3 weight.

    The bias goes to the first `level` points, which add to all the pixels of their tile alike.
    """

    def __init__(
        self, kernel_to_points: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, level: int = 1
    ) -> None:
        self.kernel_to_points, self.weight, self.dtype = kernel_to_points, weight, dtype
        spare = (len(kernel_to_points) - level) * len(weight)
        self.bias = bias if bias is None else F.pad(bias.repeat(level), (0, spare)).to(dtype)
        self.kernels: dict[bytes, Tensor] = {}

    def __call__(self, values: Tensor) -> Tensor:
        tiles, points, inputs = values.shape
        shape = (points * len(self.weight), inputs, 1, 1)
        layout = _layout(shape, self.dtype, points, tiles, torch.get_num_threads())
        if layout not in self.kernels:
            with torch.autocast('cpu', enabled=False):
                kernel = (self.kernel_to_points @ self.weight.reshape(-1, 9).T.float()).to(self.dtype)
            self.kernels[layout] = onednn.pack_for_convolution(kernel.view(shape), points, tiles)
        mixed = onednn.convolution(values.view(1, tiles, 1, -1), self.kernels[layout], self.bias, points)
        return mixed.reshape(tiles, points, -1)


@lru_cache(maxsize=1024)
def _layout(shape: tuple[int, ...], dtype: torch.dtype, groups: int, tiles: int, threads: int) -> bytes:
    """oneDNN's layout of a kernel depends on the work and the threads, and only packing one shows which it is."""
    return onednn.layout_of(onednn.pack_for_convolution(empty(shape, dtype), groups, tiles))


class Winograd:
    """The convolution with one weight and bias, for (B, H, W, C) grids."""

    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> None:
        self.dtype, self.outputs = dtype, len(weight)
        self.mixing = Mixing(scheme_of(dtype).kernel_to_points, weight, bias, dtype)

    def __call__(self, grid: Tensor, relu: bool = False) -> Tensor:
        result = empty((*grid.shape[:3], self.outputs), self.dtype)
        for images, rows, points in _chunks(grid, self.dtype):
            target = result[images, rows]
            pixels = _from_points(self.dtype, *target.shape[:3])(self.mixing(points).flatten(0, 1)).view(target.shape)
            if relu:
                torch.clamp_min(pixels, 0, out=target)
            else:
                target.copy_(pixels)
        return result


@lru_cache(maxsize=64)
@torch.inference_mode(False)
def _to_points(dtype: torch.dtype, count: int, height: int, width: int, above: int, below: int, adjoint: bool) -> Sums:
    """Pixels to (tile, point) rows. The input has `above` and `below` rows of context; elsewhere the border is zero.

    With `adjoint`, the transpose of `_from_points`, for gradients.
    """
    scheme = scheme_of(dtype)
    matrix, reach = (scheme.from_points.T, 0) if adjoint else (scheme.to_points, 1)
    axes = []
    for length, before, after in ((height, above, below), (width, 0, 0)):
        lines = torch.arange(0, length, scheme.tile)[:, None] + torch.arange(matrix.shape[1]) - reach + before
        axes.append((lines, matrix * ((lines >= 0) & (lines < before + length + after))[:, None]))
    (rows, down), (columns, across) = axes
    weights = (down[:, None, :, None, :, None] * across[:, None, :, None, :]).to(dtype)
    pixels = (rows[:, None, None, None, :, None] * width + columns[:, None, None, None, :]).expand_as(weights)
    taps = matrix.shape[1] ** 2
    sums = Sums.of(pixels.reshape(-1, taps), weights.reshape(-1, taps), count, (above + height + below) * width)
    spare = -len(sums.starts) % (_TILE_STEP * scheme.points)
    return sums._replace(starts=F.pad(sums.starts, (0, spare), value=len(sums.rows)))


@lru_cache(maxsize=48)
@torch.inference_mode(False)
def _from_points(dtype: torch.dtype, count: int, height: int, width: int) -> Sums:
    tile, points, _, matrix, _ = scheme_of(dtype)
    y, x, across = torch.arange(height), torch.arange(width), -(-width // tile)
    tiles = (y[:, None] // tile * across + x // tile).view(-1, 1)
    weights = (matrix[y % tile, None, :, None] * matrix[x % tile, None]).reshape(-1, points).to(dtype)
    return Sums.of(tiles * points + torch.arange(points), weights, count, -(-height // tile) * across * points)


def _chunks(grid: Tensor, dtype: torch.dtype) -> Iterator[tuple[slice, slice, Tensor]]:
    """Several small images, or a band of one large one: its images, its rows, and its (tiles, points, C) values."""
    (batch, height, width, channels), (tile, points, *_) = grid.shape, scheme_of(dtype)
    tiles = max(_CHUNK_PIXELS // tile**2, _CHUNK_BYTES // (points * channels * dtype.itemsize))
    tile_rows, down = max(tiles // -(-width // tile), 1), -(-height // tile)
    band, images = _evenly(down, tile_rows) * tile, _evenly(batch, max(tile_rows // down, 1))
    for first in range(0, batch, images):
        for top in range(0, height, band):
            bottom = min(top + band, height)
            above, below = int(top > 0), int(bottom < height)
            part = grid[first : first + images, top - above : bottom + below].to(dtype)
            values = _to_points(dtype, len(part), bottom - top, width, above, below, False)(part.reshape(-1, channels))
            yield slice(first, first + images), slice(top, bottom), values.view(-1, points, channels)


def _evenly(total: int, most: int) -> int:
    """The size of the fewest equal parts of at most `most`."""
    return -(-total // -(-total // most))


def _convolve(grid: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return Winograd(weight, bias, grid.dtype)(grid)


def _input_gradient(gradient: Tensor, weight: Tensor) -> Tensor:
    return _convolve(gradient, weight.flip(2, 3).transpose(0, 1), None)


def _weight_gradient(gradient: Tensor, grid: Tensor) -> Tensor:
    outputs, inputs, scheme = gradient.shape[3], grid.shape[3], scheme_of(grid.dtype)
    totals = grid.new_zeros(scheme.points, outputs, inputs)
    for images, rows, points in _chunks(grid, grid.dtype):
        part = gradient[images, rows]
        grads = _to_points(grid.dtype, *part.shape[:3], 0, 0, True)(part.reshape(-1, outputs))
        totals.baddbmm_(grads.view(len(points), -1, outputs).permute(1, 2, 0), points.transpose(0, 1))
    return (totals.flatten(1).T @ scheme.kernel_to_points).view(outputs, inputs, 3, 3)


_KERNELS = Kernels(_convolve, _input_gradient, _weight_gradient)


def winograd(
    grid: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    before: Callable[..., Tensor] = unchanged,
    *parameters: Tensor,
) -> Tensor:
    """Convolve the float32 grid `before(grid, *parameters)`, with gradients. `before` is as for `linear`."""
    return Layer.apply(_KERNELS, weight, bias, before, grid, *parameters)
