"""RoIAlign over a feature pyramid."""

from collections.abc import Sequence

import torch
from mmcv.ops import RoIAlign
from mmdet.models import SingleRoIExtractor
from mmdet.registry import MODELS
from torch import Tensor
from torch.nn import functional as F

from swin_dense.fast.accelerator.roi_align import pool_all_levels
from swin_dense.fast.choose import Choice, choose
from swin_dense.fast.cpu.roi_align import roi_align
from swin_dense.fast.cuda.roi_align import MOST_LEVELS, Pooling, pool_pyramid
from swin_dense.fast.layers import Twin
from swin_dense.ops.modes import computing_dtype, is_exporting


@MODELS.register_module()
class FastSingleRoIExtractor(Twin, SingleRoIExtractor):
    keeps_boxes_exact = True  # for `predict_in_float32`

    def choices(self, x: Tensor) -> list[Choice]:
        return [self._choose(x)]

    def forward(
        self, feats: Sequence[Tensor], rois: Tensor, roi_scale_factor: float | None = None, merge: int = 1
    ) -> Tensor:
        """(R, C, rows, columns). `merge` also averages each square of that many bins on a side."""
        layer, choice = self.roi_layers[0], self._choose(feats[0])
        scales = tuple(layer.spatial_scale for layer in self.roi_layers)[: len(feats)]
        if is_exporting() and self.is_plain_roi_align() and roi_scale_factor is None and merge == 1:
            from swin_dense.inference.export import operators  # needs the export extra

            levels = self.map_roi_levels(rois, len(feats))
            return operators.pool_pyramid(list(feats), rois, levels, scales, layer.output_size, layer.sampling_ratio)
        if not (choice.fast and len(rois) and roi_scale_factor is None):
            # mmdet rounds the boxes to the type of the maps, and compiled mmcv misreads channels-last ones.
            dtype = torch.promote_types(feats[0].dtype, rois.dtype)
            pooled = super().forward([level.to(dtype).contiguous() for level in feats], rois, roi_scale_factor)
            return F.avg_pool2d(pooled, merge) if merge > 1 else pooled
        size = (layer.output_size[0] // merge, layer.output_size[1] // merge)
        if choice.path == 'triton' and len(feats) <= MOST_LEVELS:
            pyramid = [level.to(computing_dtype(feats[0])) for level in feats]
            pooling = Pooling(scales, self.finest_scale, size, layer.sampling_ratio, merge)
            return self.handed_on(pool_pyramid(pyramid, rois, pooling))
        levels = self.map_roi_levels(rois, len(feats)).clamp(0, len(feats) - 1)
        if choice.path in ('triton', 'accelerator'):
            pooled = pool_all_levels(feats, scales, rois, levels, layer.output_size, layer.sampling_ratio)
            return F.avg_pool2d(pooled, merge) if merge > 1 else pooled
        return self.handed_on(roi_align(feats, scales, rois, levels, size, layer.sampling_ratio, merge))

    def is_plain_roi_align(self) -> bool:
        layer = self.roi_layers[0]
        return type(layer) is RoIAlign and layer.aligned and layer.pool_mode == 'avg'

    def _choose(self, x: Tensor) -> Choice:
        return choose('RoIAlign', x, self.is_plain_roi_align(), self.roi_layers, {RoIAlign})
