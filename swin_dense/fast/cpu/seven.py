"""Winograd's method for 7x7 maps in float32, with 122 points where four whole tiles take 144.

The second tile of each axis has only three pixels, and the point at infinity adds only to a fourth. So 25 points serve
four tiles, ten serve two, and one serves one. They are mixed as 61 points that serve two tiles each.
"""

from functools import cache, lru_cache
from itertools import product

import torch
from torch import Tensor
from torch.nn import functional as F

from swin_dense.fast.cpu.buffers import in_pieces
from swin_dense.fast.cpu.sums import Sums
from swin_dense.fast.cpu.winograd import Mixing, scheme_of


@cache
def _transforms() -> tuple[Tensor, Tensor, Tensor]:
    """(122, 49), (61, 9) and (49, 122) matrices."""
    scheme = scheme_of(torch.float32)
    # For each of an axis's two tiles: (points, pixels)
    into = [F.pad(scheme.to_points, margins) for margins in ((-1, 2), (3, -2))]
    out_of = [F.pad(scheme.from_points.T, margins) for margins in ((0, 3), (4, -1))]
    points: list[int] = []
    halves: list[list] = [[], []]
    for p, q in product(range(6), repeat=2):
        tiles = [(y, x) for y, x in product(range(2), repeat=2) if out_of[y][p].any() and out_of[x][q].any()]
        tiles += [(1, 1)] * (len(tiles) % 2)  # It has no use for this point, and adds zeros.
        points += [6 * p + q] * (len(tiles) // 2)
        for index, (y, x) in enumerate(tiles):
            halves[index % 2].append([torch.outer(axis[y][p], axis[x][q]).flatten() for axis in (into, out_of)])
    to_points, from_points = map(torch.stack, zip(*halves[0], *halves[1], strict=True))
    return to_points, scheme.kernel_to_points[points], from_points.T


@lru_cache(maxsize=16)
def _sums(count: int) -> list[Sums]:
    matrices = _transforms()[::2]
    return [
        Sums.of(torch.arange(matrix.shape[1]).expand_as(matrix), matrix, count, matrix.shape[1]) for matrix in matrices
    ]


class Seven:
    """The convolution with one weight and bias, for (B, 7, 7, C) grids."""

    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> None:
        self.mixing = Mixing(_transforms()[1], weight, bias, dtype, level=2)

    def __call__(self, grid: Tensor, relu: bool = False) -> Tensor:
        def convolve(part: Tensor) -> Tensor:
            to_points, from_points = _sums(len(part))
            points = to_points(part.flatten(0, 2)).view(2 * len(part), -1, part.shape[3])
            pixels = from_points(self.mixing(points).flatten(0, 1)).view(*part.shape[:3], -1)
            return pixels.relu_() if relu else pixels

        # Pieces of twice the usual size, to pay for reading the kernel.
        return in_pieces(convolve, 61 * grid.shape[3] * grid.itemsize, grid)
