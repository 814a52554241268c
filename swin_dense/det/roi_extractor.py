"""RoIAlign over a feature pyramid."""

from collections.abc import Sequence

import torch
from mmcv.ops import RoIAlign
from mmdet.models import SingleRoIExtractor
from mmdet.registry import MODELS
from torch import Tensor
from torch.nn import functional as F

from swin_dense.fast_layers import Twin
from swin_dense.gpu.launch import runs_kernels
from swin_dense.gpu.roi_align import MOST_LEVELS, Pooling, pool_pyramid
from swin_dense.ops.linear import computing_dtype, is_cpu_float32
from swin_dense.ops.roi_align import roi_align


@MODELS.register_module()
class FastSingleRoIExtractor(Twin, SingleRoIExtractor):
    keeps_boxes_exact = True  # for `predict_in_float32`

    def forward(
        self, feats: Sequence[Tensor], rois: Tensor, roi_scale_factor: float | None = None, merge: int = 1
    ) -> Tensor:
        """(R, C, rows, columns). `merge` also averages each square of that many bins on a side."""
        layer = self.roi_layers[0]
        usual = type(layer) is RoIAlign and layer.aligned and layer.pool_mode == 'avg' and roi_scale_factor is None
        on_gpu = runs_kernels(feats[0]) and len(feats) <= MOST_LEVELS
        if not (usual and len(rois) and (on_gpu or is_cpu_float32(feats[0]))):
            # mmdet rounds the boxes to the type of the maps, and compiled mmcv misreads channels-last ones.
            dtype = torch.promote_types(feats[0].dtype, rois.dtype)
            pooled = super().forward([level.to(dtype).contiguous() for level in feats], rois, roi_scale_factor)
            return F.avg_pool2d(pooled, merge) if merge > 1 else pooled
        size = (layer.output_size[0] // merge, layer.output_size[1] // merge)
        scales = tuple(layer.spatial_scale for layer in self.roi_layers)[: len(feats)]
        if on_gpu:
            pyramid = [level.to(computing_dtype(feats[0])) for level in feats]
            pooling = Pooling(scales, self.finest_scale, size, layer.sampling_ratio, merge)
            return self.handed_on(pool_pyramid(pyramid, rois, pooling))
        levels = self.map_roi_levels(rois, len(feats)).clamp(0, len(feats) - 1)
        return self.handed_on(roi_align(feats, scales, rois, levels, size, layer.sampling_ratio, merge))
