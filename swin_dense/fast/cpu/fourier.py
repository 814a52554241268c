"""3x3 convolution of 7x7 maps, which RoI features are, as a product of spectra.

With one line of zeros, the convolution of a 7x7 map is a cyclic one of 8x8, which takes 94 multiplications instead of
441. Unlike Winograd's transforms, Fourier's do not magnify rounding, so this is accurate in bfloat16. They are dense
matrices, which only small maps can afford.
"""

import math
from functools import cache
from itertools import product

import torch
from torch import Tensor

from swin_dense.fast.cpu.buffers import in_pieces
from swin_dense.fast.cpu.winograd import Mixing

SIDE = 7


@cache
def _transforms() -> tuple[Tensor, Tensor, Tensor]:
    """(points, pixels), (points, 9) and (pixels, points) matrices. Point 0 is the constant wave.

    A complex frequency and its conjugate take three real points, a third of a turn apart: for any x, w and y,
    2 Re(x w y) is 8/3 of the sum of Re(x t) Re(w t) Re(y t) over the three cube roots t of 1.
    """
    period, points = SIDE + 1, []
    for down, across in product(range(period), repeat=2):
        conjugate = (-down % period, -across % period)
        if (down, across) <= conjugate:
            turns, scale = ([0], 1) if (down, across) == conjugate else ([0, 1 / 3, 2 / 3], 8 / 3)
            points += [(down / period, across / period, turn, scale / period**2) for turn in turns]
    table = torch.tensor(points, dtype=torch.float64, device='cpu')

    def waves(lines: range, sign: int) -> Tensor:
        places = table.new_tensor(list(product(lines, repeat=2)))
        return torch.cos(2 * math.pi * (sign * table[:, :2] @ places.T + table[:, 2:3]))

    return waves(range(SIDE), -1), (waves(range(-1, 2), 1) * table[:, 3:]).float(), waves(range(SIDE), 1).T.contiguous()


class Fourier:
    """The convolution with one weight and bias, for (B, 7, 7, C) grids."""

    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> None:
        to_points, kernel_to_points, from_points = _transforms()
        self.to_points, self.from_points = to_points.to(dtype), from_points.to(dtype)
        self.mixing = Mixing(kernel_to_points, weight, bias, dtype)

    def __call__(self, grid: Tensor, relu: bool = False) -> Tensor:
        def convolve(pixels: Tensor) -> Tensor:
            points = torch.bmm(self.to_points.expand(len(pixels), -1, -1), pixels.to(self.to_points.dtype))
            pixels = torch.bmm(self.from_points.expand(len(pixels), -1, -1), self.mixing(points))
            return pixels.relu_() if relu else pixels

        row_bytes = len(self.to_points) * grid.shape[3] * self.to_points.itemsize
        return in_pieces(convolve, row_bytes, grid.flatten(1, 2)).unflatten(1, grid.shape[1:3])
