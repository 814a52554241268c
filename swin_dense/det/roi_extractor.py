"""RoIAlign over a feature pyramid."""

from collections.abc import Sequence

from mmcv.ops import RoIAlign
from mmdet.models import SingleRoIExtractor
from mmdet.registry import MODELS
from torch import Tensor
from torch.nn import functional as F

from swin_dense.ops.linear import is_cpu_float32
from swin_dense.ops.roi_align import roi_align


@MODELS.register_module()
class FastSingleRoIExtractor(SingleRoIExtractor):
    def forward(
        self, feats: Sequence[Tensor], rois: Tensor, roi_scale_factor: float | None = None, merge: int = 1
    ) -> Tensor:
        """(R, C, rows, columns). `merge` also averages each square of that many bins on a side."""
        layer = self.roi_layers[0]
        usual = type(layer) is RoIAlign and layer.aligned and layer.pool_mode == 'avg' and roi_scale_factor is None
        if not (usual and len(rois) and is_cpu_float32(feats[0])):
            # Contiguous, because compiled mmcv misreads channels-last maps.
            pooled = super().forward([level.contiguous() for level in feats], rois, roi_scale_factor)
            return F.avg_pool2d(pooled, merge) if merge > 1 else pooled
        size = (layer.output_size[0] // merge, layer.output_size[1] // merge)
        scales = [layer.spatial_scale for layer in self.roi_layers]
        levels = self.map_roi_levels(rois, len(feats)).clamp(0, len(feats) - 1)
        return roi_align(feats, scales, rois, levels, size, layer.sampling_ratio, merge)
