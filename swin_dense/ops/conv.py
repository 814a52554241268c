"""Convolutions of stride 1 that keep the map's size, by the quickest method for float32 on a CPU."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from swin_dense.ops.linear import linear
from swin_dense.ops.resample import resample, resize_matrix
from swin_dense.ops.winograd import winograd

# On fewer pixels, or with fewer channels, Winograd's transforms cost more than it saves.
_FEWEST_PIXELS, _FEWEST_CHANNELS = 3000, 64


def suits_winograd(maps: Tensor, weight: Tensor) -> bool:
    large = maps.numel() >= _FEWEST_PIXELS * maps.shape[1] and min(weight.shape[:2]) >= _FEWEST_CHANNELS
    return weight.shape[2:] == (3, 3) and large and torch.backends.mkldnn.is_available()


def convolve(maps: Tensor, weight: Tensor, bias: Tensor | None = None, relu: bool = False) -> Tensor:
    """`F.conv2d(maps, weight, bias, padding='same')`, then ReLU if asked. The result is channels-last."""
    maps = maps.contiguous(memory_format=torch.channels_last)
    if suits_winograd(maps, weight):
        return winograd(maps.permute(0, 2, 3, 1), weight, bias, relu=relu).permute(0, 3, 1, 2)
    maps = F.conv2d(maps, weight, bias, padding=(weight.shape[2] // 2, weight.shape[3] // 2))
    return maps.relu_() if relu else maps


def convolve_pyramid(levels: Sequence[Tensor], weight: Tensor, bias: Tensor | None, align_corners: bool) -> Tensor:
    """A 3x3 convolution of all `levels`, resized bilinearly to the first and concatenated, without doing either.

    Mixing channels commutes with resizing. So each of the nine taps is applied to a coarse level as it is, and the
    resize that follows is shifted by the tap's offset.
    """
    batch, _, height, width = levels[0].shape
    finest, *coarser = weight.split([level.shape[1] for level in levels], dim=1)
    widened, row_matrices = [], []
    for level, kernel in zip(levels[1:], coarser, strict=True):
        grid = level.permute(0, 2, 3, 1).contiguous()
        rows, columns = (
            F.pad(resize_matrix(source, target, align_corners), (0, 0, 1, 1)).unfold(0, 3, 1)  # (target, source, tap)
            for source, target in zip(level.shape[2:], (height, width), strict=True)
        )
        for row, taps in enumerate(kernel.permute(2, 3, 0, 1).contiguous()):
            mixed = linear(grid, taps.flatten(0, 1)).view(-1, 3 * grid.shape[2], len(weight))
            widened.append(resample(mixed, columns.flatten(1)).view(batch, grid.shape[1], -1))
            row_matrices.append(rows[..., row])
    coarse = resample(torch.cat(widened, dim=1), torch.cat(row_matrices, dim=1))
    return convolve(levels[0], finest, bias).add_(coarse.view(batch, height, width, -1).permute(0, 3, 1, 2))
