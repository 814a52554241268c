"""Convolution of (B, H, W, C) grids on a CPU where no gradient is needed, from weights that are prepared once."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from swin_dense.fast.cpu import onednn
from swin_dense.fast.cpu.buffers import PIECE, empty, in_pieces
from swin_dense.fast.cpu.fourier import SIDE, Fourier
from swin_dense.fast.cpu.linear import Product, multiply
from swin_dense.fast.cpu.prepared import prepared
from swin_dense.fast.cpu.seven import Seven
from swin_dense.fast.cpu.sums import Sums
from swin_dense.fast.cpu.winograd import Winograd
from swin_dense.fast.resample import taps
from swin_dense.ops.modes import computing_dtype, has_matrix_tiles

# On fewer pixels, or with fewer channels, the transforms cost more than they save.
_FEWEST_PIXELS, _FEWEST_CHANNELS = 900, {torch.float32: 64, torch.bfloat16: 128}
_ROI_SIDES = (7, 14)  # Such maps are small, but come in hundreds.


class _Direct:
    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> None:
        self.kernel = weight.to(dtype, memory_format=torch.channels_last)
        self.bias = bias if bias is None else bias.to(dtype)

    def __call__(self, grid: Tensor, relu: bool = False) -> Tensor:
        return onednn.convolution(grid.to(self.kernel.dtype), self.kernel, self.bias, 1, 'relu' if relu else 'none')


def convolve_grid(grid: Tensor, weight: Tensor, bias: Tensor | None, relu: bool) -> Tensor:
    """A 1x1 or 3x3 convolution that keeps the size, then ReLU if asked."""
    dtype = computing_dtype(grid)
    if weight.shape[2:] == (1, 1):
        product = partial(multiply, weight=weight.flatten(1), bias=bias, activation='relu' if relu else 'none')
        return in_pieces(product, len(weight) * dtype.itemsize, grid.flatten(0, 2)).unflatten(0, grid.shape[:3])
    method = _method(grid, weight, dtype)
    convolve = prepared((method, dtype), lambda: method(weight.detach(), bias, dtype), weight, bias)
    return convolve(grid.contiguous(), relu)


def _method(grid: Tensor, weight: Tensor, dtype: torch.dtype) -> type[_Direct | Fourier | Seven | Winograd]:
    """The quickest one. It does not depend on the batch, or an image's rounding would depend on its company."""
    (height, width), narrow = grid.shape[1:3], dtype == torch.bfloat16
    small = height * width < _FEWEST_PIXELS and not (height == width and width in _ROI_SIDES)
    # Intel's matrix tiles multiply bfloat16 so quickly that no transform pays.
    if small or min(weight.shape[:2]) < _FEWEST_CHANNELS[dtype] or (narrow and has_matrix_tiles()):
        return _Direct
    if height == width == SIDE:
        return Fourier if narrow else Seven
    return Winograd


def convolve_levels(
    grids: Sequence[Tensor], weight: Tensor, bias: Tensor | None, rows: Tensor, columns: Sequence[Tensor]
) -> Tensor:
    """`convolve_pyramid`, whose matrices these are, a few output channels at a time."""
    (finest, *coarser), dtype = grids, computing_dtype(grids[0])
    widths, step = tuple(grid.shape[3] for grid in grids), 256 // dtype.itemsize
    method = _method(finest, weight[:, : widths[0]], dtype)

    def prepare() -> tuple[Callable, list[list[Product]]]:
        first, *others = weight.detach().split(widths, dim=1)
        parts = [[part.permute(2, 3, 0, 1).flatten(0, 2) for part in kernel.split(step)] for kernel in others]
        return method(first, bias, dtype), [[Product(part, None, dtype) for part in level] for level in parts]

    convolve, products = prepared((method, widths, dtype), prepare, weight, bias)
    result = convolve(finest)
    heights = [3 * grid.shape[1] for grid in coarser]
    for grid, level, down, across in zip(coarser, products, rows.split(heights, dim=1), columns, strict=True):
        count, height, width, _ = grid.shape
        # Products come as (y, x, row tap, column tap). Widening takes them to (y, row tap, X), lengthening to (Y, X).
        mixed = torch.arange(9 * width).view(width, 3, 3).transpose(0, 1).reshape(3, 1, -1).expand(-1, len(across), -1)
        widen = Sums.of(mixed.flatten(0, 1), across.repeat(3, 1).to(dtype), count * height, 9 * width)
        lines = torch.arange(3 * height).view(height, 3).T.flatten().expand_as(down)
        lengthen = Sums.of(lines, down.to(dtype), count, 3 * height)
        for product, target in zip(level, result.split(step, dim=3), strict=True):
            widened = widen(product(grid).view(-1, target.shape[3]))
            target += lengthen(widened.view(count * 3 * height, -1)).view(target.shape)
    return result


def add_resized(grid: Tensor, coarse: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """`grid` plus `coarse`, which an (H, h) and a (W, w) matrix resize to it."""
    (down, y), (across, x) = taps(rows), taps(columns)
    pixels = (y[:, None, :, None] * coarse.shape[2] + x[:, None]).flatten(2).flatten(0, 1)
    weights = (down[:, None, :, None] * across[:, None]).reshape(pixels.shape).to(coarse.dtype)
    result, step = empty(grid.shape, grid.dtype), PIECE // (grid.shape[3] * grid.itemsize)
    for image, source, target in zip(*(part.flatten(1, 2) for part in (grid, coarse, result)), strict=True):
        for part in (slice(start, start + step) for start in range(0, len(pixels), step)):
            resized = F.embedding_bag(pixels[part], source, mode='sum', per_sample_weights=weights[part])
            torch.add(image[part], resized, out=target[part])
    return result
