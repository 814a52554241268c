"""RoIAlign over a pyramid, as sparse sums of channels-last pixels."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from swin_dense.fast.cpu.buffers import empty
from swin_dense.fast.cpu.sums import Sums
from swin_dense.ops.roi_align import adaptive_samples, bin_weights

# The bins pooled at a time, which bounds the lists of weights and keeps the result in the processor's cache.
_CHUNK_BINS = 16384


def roi_align(
    pyramid: Sequence[Tensor],
    scales: Sequence[float],
    rois: Tensor,
    levels: Tensor,
    size: tuple[int, int],
    sampling_ratio: int,
    merge: int = 1,
) -> Tensor:
    """Pool each of (R, 5) RoIs from its level of (B, C, H, W) maps, to channels-last (R, C, rows, columns).

    `merge` gives the result of pooling to `merge` times `size` and then averaging, without that larger result.
    """
    parts = []
    for level, (maps, scale) in enumerate(zip(pyramid, scales, strict=False)):
        for members in (levels == level).nonzero()[:, 0].split(_CHUNK_BINS // (size[0] * size[1]) + 1):
            if len(members):
                parts.append((level, members, _bins(rois[members], maps.shape[2:], size, scale, sampling_ratio, merge)))
    return _Pool.apply(parts, (len(rois), *size), *pyramid)


class _Pool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, parts: list[tuple[int, Tensor, Sums]], shape: tuple[int, ...], *pyramid: Tensor) -> Tensor:
        grids = [maps.permute(0, 2, 3, 1) for maps in pyramid]
        ctx.parts, ctx.shapes = parts, [grid.shape for grid in grids]
        tables = [grid.flatten(0, 2).contiguous() for grid in grids]
        pooled = empty((*shape, tables[0].shape[1]), tables[0].dtype)
        for level, members, sums in parts:
            pooled.index_copy_(0, members, sums(tables[level]).view(*shape[1:], len(members), -1).permute(2, 0, 1, 3))
        # Detached, because autograd would forbid adding in place to a view that is made in here.
        return pooled.permute(0, 3, 1, 2).detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        # A level that no RoI chose gets zeros, because DistributedDataParallel waits for its layers' gradients.
        totals = [gradient.new_zeros(shape) for shape in ctx.shapes]
        for level, members, sums in ctx.parts:
            pixels, back = sums.transposed()
            grads = gradient.permute(2, 3, 0, 1).index_select(2, members).flatten(0, 2)
            totals[level].flatten(0, 2).index_add_(0, pixels, back(grads))
        return None, None, *(total.permute(0, 3, 1, 2) for total in totals)


def _bins(
    rois: Tensor, shape: Sequence[int], size: tuple[int, int], scale: float, sampling_ratio: int, merge: int
) -> Sums:
    """The (rows, columns, R) bins as sums of the pixels of (B, H, W) maps."""
    height, width = shape
    # A diverged model proposes boxes that are not finite. Its loss is not either, so any pixels will do.
    x1, y1, x2, y2 = (rois[:, 1:] * scale).nan_to_num(0, 0, 0).unbind(1)
    axes = []
    for start, end, bins, length in ((y1, y2, size[0], height), (x1, x2, size[1], width)):
        samples = adaptive_samples(start, end, bins * merge)
        samples = torch.full_like(samples, sampling_ratio) if sampling_ratio > 0 else samples
        first, weights = bin_weights(start, end, bins, length, samples * merge)
        taps = ((weights != 0).any(1) * torch.arange(1, weights.shape[2] + 1)).amax(1)
        axes.append((first, weights, taps))
    (top, row_weights, row_taps), (left, column_weights, column_taps) = axes

    # List each RoI's own taps end to end, so that one long box does not set the cost of all.
    taps = row_taps * column_taps
    roi = torch.repeat_interleave(taps)
    starts = taps.cumsum(0) - taps
    tap = torch.arange(len(roi)) - starts[roi]
    down, across = tap // column_taps[roi], tap % column_taps[roi]
    rows = (top[roi] + down[:, None]).clamp(max=height - 1) + rois[roi, :1].long() * height
    columns = (left[roi] + across[:, None]).clamp(max=width - 1)
    pixels = (rows.T * width).int().contiguous()[:, None] + columns.T.int().contiguous()
    weights = row_weights[roi, :, down].T.contiguous()[:, None] * column_weights[roi, :, across].T.contiguous()
    offsets = (torch.arange(size[0] * size[1])[:, None] * len(roi) + starts).flatten().int()
    return Sums(pixels.flatten(), offsets, weights.flatten())
