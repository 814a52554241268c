"""mmdet's neck and heads with fast paths. Removing `Fast` from a config's type gives the stock one, same weights."""

from collections.abc import Sequence

import torch
from mmdet import models
from mmdet.registry import MODELS
from torch import Tensor

from swin_dense.compat.operators import is_compiled_mmcv
from swin_dense.det.roi_extractor import FastSingleRoIExtractor
from swin_dense.fast_layers import FastLayers


@MODELS.register_module()
class FastFPN(FastLayers, models.FPN):
    def forward(self, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        levels = super().forward(inputs)
        # Compiled mmcv's operators misread channels-last maps, and a stock head may pass these to them.
        return tuple(level.contiguous() for level in levels) if is_compiled_mmcv() else levels


@MODELS.register_module()
class FastATSSHead(FastLayers, models.ATSSHead):
    pass


@MODELS.register_module()
class FastRetinaHead(FastLayers, models.RetinaHead):
    pass


@MODELS.register_module()
class FastFusedSemanticHead(FastLayers, models.FusedSemanticHead):
    pass


@MODELS.register_module()
class FastHybridTaskCascadeRoIHead(models.HybridTaskCascadeRoIHead):
    def _bbox_forward(self, stage: int, x: Sequence[Tensor], rois: Tensor, semantic_feat: Tensor | None = None) -> dict:
        """Pool the semantic features straight to the box head's size, not to twice that and then by averaging."""
        extractor = self.bbox_roi_extractor[stage]
        context = self.semantic_roi_extractor if self.with_semantic and 'bbox' in self.semantic_fusion else None
        doubled = torch.Size(2 * side for side in extractor.roi_layers[0].output_size)
        if not (isinstance(context, FastSingleRoIExtractor) and context.roi_layers[0].output_size == doubled):
            return super()._bbox_forward(stage, x, rois, semantic_feat)
        features = extractor(x[: extractor.num_inputs], rois).add_(context([semantic_feat], rois, merge=2))
        cls_score, bbox_pred = self.bbox_head[stage](features)
        return dict(cls_score=cls_score, bbox_pred=bbox_pred)
