"""mmdet's box coder without its uploads, and with decoding in one kernel."""

import math
from typing import Any

import torch
from mmdet.models.task_modules import DeltaXYWHBBoxCoder
from torch import Tensor, float32

from swin_dense.fast.accelerator.transfer import constant
from swin_dense.fast.choose import choose
from swin_dense.fast.cuda.boxes import decode
from swin_dense.fast.layers import FastLayers


class FastDeltaXYWHBBoxCoder(DeltaXYWHBBoxCoder):
    def encode(self, bboxes: Any, gt_bboxes: Any) -> Tensor:
        if not (_are_paired(bboxes, gt_bboxes) and choose('box coding', bboxes).fast):
            return super().encode(bboxes, gt_bboxes)
        (centres, sides), (new_centres, new_sides) = _centres_and_sides(bboxes), _centres_and_sides(gt_bboxes)
        means, stds = self._statistics(bboxes.device)
        return (torch.cat([(new_centres - centres) / sides, (new_sides / sides).log()], 1) - means) / stds

    def decode(self, bboxes: Any, pred_bboxes: Tensor, max_shape: Any = None, wh_ratio_clip: float = 16 / 1000) -> Any:
        choice = choose('box coding', pred_bboxes, _are_paired(bboxes, pred_bboxes))
        if choice.path == 'triton' and not (bboxes.requires_grad or pred_bboxes.requires_grad):
            return decode(bboxes, pred_bboxes, self.means, self.stds, wh_ratio_clip, max_shape)
        if not choice.fast or max_shape is not None:
            return super().decode(bboxes, pred_bboxes, max_shape, wh_ratio_clip)
        (centres, sides), (means, stds) = _centres_and_sides(bboxes), self._statistics(bboxes.device)
        (moves, growth), limit = torch.addcmul(means, pred_bboxes, stds).chunk(2, 1), abs(math.log(wh_ratio_clip))
        centres, halves = torch.addcmul(centres, sides, moves), sides * 0.5 * growth.clamp(-limit, limit).exp()
        return torch.cat([centres - halves, centres + halves], 1)

    def _statistics(self, device: torch.device) -> tuple[Tensor, Tensor]:
        return constant(tuple(self.means), device), constant(tuple(self.stds), device)


def _are_paired(first: Any, second: Any) -> bool:
    plain = all(isinstance(x, Tensor) and x.dtype == float32 for x in (first, second))
    return plain and first.ndim == 2 and first.shape == second.shape and first.shape[1] == 4


def _centres_and_sides(boxes: Tensor) -> tuple[Tensor, Tensor]:
    low, high = boxes.chunk(2, 1)
    return (low + high) * 0.5, high - low


class FastDecoding(FastLayers):
    """Mixed in before a stock head: also replaces its coder by the one above, where that covers its settings."""

    bbox_coder: Any

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        coder = self.bbox_coder
        if type(coder) is DeltaXYWHBBoxCoder and coder.clip_border and not (coder.add_ctr_clamp or coder.use_box_type):
            self.bbox_coder = FastDeltaXYWHBBoxCoder(coder.means, coder.stds)
