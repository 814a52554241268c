"""RoIAlign over a whole pyramid in one launch, from 16-bit or 32-bit maps and float32 boxes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from swin_dense.fast.cuda.launch import launch, power_of_two

MOST_LEVELS = 4


class Pooling(NamedTuple):
    """As in `fast.cpu.roi_align.roi_align`. A RoI moves up a level each time its side doubles from `finest`."""

    scales: tuple[float, ...]
    finest: float
    size: tuple[int, int]
    sampling_ratio: int
    merge: int


def pool_pyramid(pyramid: Sequence[Tensor], rois: Tensor, pooling: Pooling) -> Tensor:
    """Pool (R, 5) RoIs from (B, C, H, W) maps of one type, to channels-last (R, C, rows, columns)."""
    return _Pool.apply(rois.float().contiguous(), pooling, *pyramid)


class _Pool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rois: Tensor, pooling: Pooling, *pyramid: Tensor) -> Tensor:
        pyramid = tuple(maps.contiguous(memory_format=torch.channels_last) for maps in pyramid)
        ctx.pooling, ctx.shapes = pooling, [maps.shape for maps in pyramid]
        ctx.save_for_backward(rois)
        shape = (len(rois), pyramid[0].shape[1], *pooling.size)
        bins = torch.empty(shape, dtype=pyramid[0].dtype, device=rois.device, memory_format=torch.channels_last)
        _launch(bins, rois, pyramid, ctx.shapes, pooling, backward=False)
        return bins

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (rois,), sizes = ctx.saved_tensors, [-(-shape.numel() // 8) * 8 for shape in ctx.shapes]  # keeps each aligned
        totals, gradient = rois.new_zeros(sum(sizes)), gradient.contiguous(memory_format=torch.channels_last)
        _launch(gradient, rois, totals.split(sizes), ctx.shapes, ctx.pooling, backward=True)
        levels = zip(totals.to(gradient.dtype).split(sizes), ctx.shapes, strict=True)
        return None, None, *(total.as_strided((b, c, h, w), (h * w * c, 1, w * c, c)) for total, (b, c, h, w) in levels)


def _launch(
    bins: Tensor, rois: Tensor, pyramid: Sequence[Tensor], shapes: list[torch.Size], pooling: Pooling, backward: bool
) -> None:
    count, channels, rows, columns = bins.shape
    levels = [min(level, len(pyramid) - 1) for level in range(MOST_LEVELS)]
    tensors, sides = [pyramid[level] for level in levels], [side for level in levels for side in shapes[level][2:]]
    lanes = min(power_of_two(channels), 256)
    constants = dict(
        SCALES=pooling.scales, ROWS=rows, COLUMNS=columns, RATIO=pooling.sampling_ratio, MERGE=pooling.merge
    )
    constants |= dict(C=channels, LANES=lanes, SLOTS=power_of_two(columns), BACKWARD=backward)
    programs = count * rows * -(-channels // lanes)
    launch('roi_align.pool', programs, bins, rois, *tensors, *sides, float(pooling.finest), **constants)
