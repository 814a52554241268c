"""3x3 convolution of small maps, such as RoI features, as a product of spectra.

With one line of zeros, the convolution of a 7x7 map is a cyclic one of 8x8, which takes 94 multiplications instead of
441. Unlike Winograd's transforms, Fourier's do not magnify rounding, so this is accurate in bfloat16. They are dense
matrices, which only small maps can afford.
"""

import math
from functools import lru_cache
from itertools import product

import torch
from torch import Tensor

from swin_dense.fast.cpu.buffers import in_pieces
from swin_dense.fast.cpu.winograd import Mixing


@lru_cache(maxsize=8)
def _transforms(height: int, width: int) -> tuple[Tensor, Tensor, Tensor]:
    """(points, pixels), (points, 9) and (pixels, points) matrices. Point 0 is the constant wave.

    A complex frequency and its conjugate take three real points, a third of a turn apart: for any x, w and y,
    2 Re(x w y) is 8/3 of the sum of Re(x t) Re(w t) Re(y t) over the three cube roots t of 1.
    """
    rows, columns, points = height + 1, width + 1, []
    for down, across in product(range(rows), range(columns)):
        conjugate = (-down % rows, -across % columns)
        if (down, across) <= conjugate:
            turns, scale = ([0], 1) if (down, across) == conjugate else ([0, 1 / 3, 2 / 3], 8 / 3)
            points += [(down / rows, across / columns, turn, scale / (rows * columns)) for turn in turns]
    table = torch.tensor(points, dtype=torch.float64, device='cpu')

    def waves(lines: range, others: range, sign: int) -> Tensor:
        places = table.new_tensor(list(product(lines, others)))
        return torch.cos(2 * math.pi * (sign * table[:, :2] @ places.T + table[:, 2:3]))

    pixels, taps = (range(height), range(width)), (range(-1, 2), range(-1, 2))
    return waves(*pixels, -1).float(), (waves(*taps, 1) * table[:, 3:]).float(), waves(*pixels, 1).T.float()


class Fourier:
    """The convolution with one weight and bias, for (B, height, width, C) grids."""

    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, height: int, width: int) -> None:
        to_points, kernel_to_points, from_points = _transforms(height, width)
        self.to_points, self.from_points = to_points.to(dtype), from_points.to(dtype).contiguous()
        self.mixing = Mixing(kernel_to_points, weight, bias, dtype)

    def __call__(self, grid: Tensor, relu: bool = False) -> Tensor:
        def convolve(pixels: Tensor) -> Tensor:
            points = torch.bmm(self.to_points.expand(len(pixels), -1, -1), pixels.to(self.to_points.dtype))
            pixels = torch.bmm(self.from_points.expand(len(pixels), -1, -1), self.mixing(points))
            return pixels.relu_() if relu else pixels

        row_bytes = len(self.to_points) * grid.shape[3] * self.to_points.itemsize
        return in_pieces(convolve, row_bytes, grid.flatten(1, 2)).unflatten(1, grid.shape[1:3])
