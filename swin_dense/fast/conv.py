"""Convolutions of stride 1 that keep the map's size, channels-last and by the quickest method."""

from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor
from torch.nn import functional as F

from swin_dense.fast.choose import is_cpu_float32, is_cpu_tuned
from swin_dense.fast.cpu import onednn
from swin_dense.fast.cpu.conv import convolve_grid, convolve_levels
from swin_dense.fast.cpu.linear import linear
from swin_dense.fast.cpu.winograd import winograd
from swin_dense.fast.resample import resample, resize_matrix
from swin_dense.ops.modes import computing_dtype

# In training on fewer pixels, or with fewer channels, Winograd's transforms cost more than it saves.
_FEWEST_PIXELS, _FEWEST_CHANNELS = 3000, 64


def suits_winograd(maps: Tensor, weight: Tensor) -> bool:
    large = maps.numel() >= _FEWEST_PIXELS * maps.shape[1] and min(weight.shape[:2]) >= _FEWEST_CHANNELS
    return weight.shape[2:] == (3, 3) and large and is_cpu_float32(maps) and onednn.computes_in(maps.dtype)


def predicts_on_cpu(maps: Tensor) -> bool:
    """Whether the convolutions from prepared weights apply."""
    fixed = not torch.is_grad_enabled() and is_cpu_tuned(maps)
    return fixed and maps.numel() > 0 and onednn.computes_in(computing_dtype(maps))


def convolve(maps: Tensor, weight: Tensor, bias: Tensor | None = None, relu: bool = False) -> Tensor:
    """`F.conv2d(maps, weight, bias, padding='same')`, then ReLU if asked. The result is channels-last."""
    if not maps.is_cpu:
        # One copy for both the type and the layout, where autocast and cuDNN would make one each.
        dtype = computing_dtype(maps)
        maps, weight = (x.to(dtype, memory_format=torch.channels_last) for x in (maps, weight))
        bias = bias if bias is None else bias.to(dtype)
    if predicts_on_cpu(maps):
        return convolve_grid(maps.permute(0, 2, 3, 1), weight, bias, relu).permute(0, 3, 1, 2)
    maps = maps.contiguous(memory_format=torch.channels_last)
    if suits_winograd(maps, weight):
        maps = winograd(maps.permute(0, 2, 3, 1), weight, bias).permute(0, 3, 1, 2)
        return maps.relu_() if relu else maps
    padding = (weight.shape[2] // 2, weight.shape[3] // 2)
    maps = F.conv2d(maps, weight, bias, padding=padding)
    return maps.relu_() if relu else maps


def convolve_pyramid(levels: Sequence[Tensor], weight: Tensor, bias: Tensor | None, align_corners: bool) -> Tensor:
    """A 3x3 convolution of all `levels`, resized bilinearly to the first and concatenated, without doing either.

    Mixing channels commutes with resizing. So each of the nine taps is applied to a coarse level as it is, and the
    resize that follows is shifted by the tap's offset.
    """
    batch, _, height, width = levels[0].shape
    finest, *coarser = weight.split([level.shape[1] for level in levels], dim=1)
    rows, columns = _tap_matrices(tuple(level.shape[2:] for level in levels), align_corners, weight.device)
    if predicts_on_cpu(levels[0]):
        grids = [level.permute(0, 2, 3, 1).contiguous() for level in levels]
        return convolve_levels(grids, weight, bias, rows, columns).permute(0, 3, 1, 2)
    widened = []
    for level, kernel, matrix in zip(levels[1:], coarser, columns, strict=True):
        grid = level.permute(0, 2, 3, 1).contiguous()
        for taps in kernel.permute(2, 3, 0, 1).contiguous():
            mixed = linear(grid, taps.flatten(0, 1)).view(-1, 3 * grid.shape[2], len(weight))
            widened.append(resample(mixed, matrix).view(batch, grid.shape[1], -1))
    coarse = resample(torch.cat(widened, dim=1), rows)
    return convolve(levels[0], finest, bias).add_(coarse.view(batch, height, width, -1).permute(0, 3, 1, 2))


@lru_cache(maxsize=64)
@torch.inference_mode(False)
def _tap_matrices(sizes: tuple[torch.Size, ...], align_corners: bool, device: torch.device) -> tuple[Tensor, list]:
    """The resizes to the first size, shifted for each tap: those of all rows side by side, and those of the columns."""
    rows, columns = (
        [  # (target, source, tap)
            F.pad(resize_matrix(size[axis], sizes[0][axis], align_corners, device), (0, 0, 1, 1)).unfold(0, 3, 1)
            for size in sizes[1:]
        ]
        for axis in (0, 1)
    )
    return torch.cat([matrix.mT.flatten(1) for matrix in rows], dim=1), [matrix.flatten(1) for matrix in columns]
