"""Operations that the tracer cannot record at a free size, written as standard ONNX operators."""

from typing import Any, cast

import torch
import torchvision
from torch import Tensor, nn


def top(scores: Tensor, count: int) -> Tensor:
    """Positions of the `count` highest scores, or of all if there are fewer, highest first. For tracing only."""
    length = cast(Tensor, scores.shape[0])  # The tracer hands out sizes as tensors.
    return scores.topk(cast(int, length.clamp(max=count) if count > 0 else length)).indices


def suppress(boxes: Tensor, scores: Tensor, count: int, overlap: float, floor: Tensor) -> tuple[Tensor, Tensor]:
    """NMS in each group of (groups, N, 4) boxes with (groups, N) scores above the (1,) `floor`.

    Returns the group and the position of each kept box, with at most `count` to a group.
    """
    # Groups take the batch axis, because the operator's classes would all share one set of boxes.
    limit = torch.tensor([count if count > 0 else 2**31 - 1])
    kept = _Suppress.apply(boxes, scores[:, None], limit, torch.tensor([float(overlap)]), floor)
    return kept[:, 0], kept[:, 2]


class _Suppress(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, boxes: Tensor, scores: Tensor, count: Tensor, overlap: Tensor, floor: Tensor) -> Tensor:
        """Only the type matters: the graph gets the operator below, and no value of the trace is kept."""
        return torch.zeros(2, 3, dtype=torch.long)

    @staticmethod
    def symbolic(graph: Any, *inputs: Any) -> Any:
        return graph.op('NonMaxSuppression', *inputs)


class RoiAlign(torch.autograd.Function):
    """mmcv's aligned, averaging RoIAlign of (R, 4) boxes in the only image of a batch."""

    @staticmethod
    def forward(ctx: Any, maps: Tensor, boxes: Tensor, images: Tensor, size: Any, scale: float, ratio: int) -> Tensor:
        return torchvision.ops.roi_align(maps, [boxes], size, scale, ratio, aligned=True)

    @staticmethod
    def symbolic(graph: Any, maps: Any, boxes: Any, images: Any, size: Any, scale: float, ratio: int) -> Any:
        # 'half_pixel' is aligned=True, and a ratio of 0 takes more samples from a larger box, as in mmcv.
        options = {'output_height_i': size[0], 'output_width_i': size[1], 'sampling_ratio_i': ratio}
        return graph.op(
            'RoiAlign',
            *(maps, boxes, images),
            coordinate_transformation_mode_s='half_pixel',
            mode_s='avg',
            spatial_scale_f=scale,
            **options,
        )


class AdaptivePool(nn.Module):
    """`nn.AdaptiveAvgPool2d` as two matrix products. ONNX pools with kernels of a fixed size only."""

    def __init__(self, bins: int) -> None:
        super().__init__()
        self.bins = bins

    def forward(self, maps: Tensor) -> Tensor:
        return self._averages(maps.shape[2]) @ maps @ self._averages(maps.shape[3]).transpose(0, 1)

    def _averages(self, length: int) -> Tensor:
        """(bins, length). A bin averages every line that it overlaps."""
        starts, lines = torch.arange(self.bins)[:, None] * length, torch.arange(length) * self.bins
        inside = ((lines + self.bins > starts) & (lines < starts + length)).float()
        return inside / inside.sum(1, keepdim=True)
