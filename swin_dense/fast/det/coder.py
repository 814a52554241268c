"""mmdet's box coder with decoding in one kernel."""

from typing import Any

from mmdet.models.task_modules import DeltaXYWHBBoxCoder
from torch import Tensor, float32

from swin_dense.fast.choose import choose
from swin_dense.fast.cuda.boxes import decode
from swin_dense.fast.layers import FastLayers


class FastDeltaXYWHBBoxCoder(DeltaXYWHBBoxCoder):
    def decode(self, bboxes: Any, pred_bboxes: Tensor, max_shape: Any = None, wh_ratio_clip: float = 16 / 1000) -> Any:
        plain = isinstance(bboxes, Tensor) and bboxes.dtype == pred_bboxes.dtype == float32
        paired = plain and bboxes.shape == pred_bboxes.shape == (len(bboxes), 4)
        if choose('box decoding', pred_bboxes, paired and not (bboxes.requires_grad or pred_bboxes.requires_grad)).fast:
            return decode(bboxes, pred_bboxes, self.means, self.stds, wh_ratio_clip, max_shape)
        return super().decode(bboxes, pred_bboxes, max_shape, wh_ratio_clip)


class FastDecoding(FastLayers):
    """Mixed in before a stock head: also replaces its coder by the one above, where that covers its settings."""

    bbox_coder: Any

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        coder = self.bbox_coder
        if type(coder) is DeltaXYWHBBoxCoder and coder.clip_border and not (coder.add_ctr_clamp or coder.use_box_type):
            self.bbox_coder = FastDeltaXYWHBBoxCoder(coder.means, coder.stds)
