"""mmdet's neck and heads with fast paths."""

from collections.abc import Sequence

from mmdet import models
from mmdet.registry import MODELS
from torch import Tensor

from swin_dense.compat.operators import is_compiled_mmcv
from swin_dense.fast.choose import Choice, choose
from swin_dense.fast.det.roi_extractor import FastSingleRoIExtractor
from swin_dense.fast.layers import FastLayers, Twin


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
class FastHybridTaskCascadeRoIHead(Twin, models.HybridTaskCascadeRoIHead):
    def choices(self, x: Tensor) -> list[Choice]:
        return [self._choose_pooling(0, x)]

    def _bbox_forward(self, stage: int, x: Sequence[Tensor], rois: Tensor, semantic_feat: Tensor | None = None) -> dict:
        """Pool the semantic features straight to the box head's size, not to twice that and then by averaging."""
        if not self._choose_pooling(stage, x[0]).fast:
            return super()._bbox_forward(stage, x, rois, semantic_feat)
        extractor, context = self.bbox_roi_extractor[stage], self.semantic_roi_extractor
        features = extractor(x[: extractor.num_inputs], rois).add_(context([semantic_feat], rois, merge=2))
        cls_score, bbox_pred = self.bbox_head[stage](features)
        return dict(cls_score=cls_score, bbox_pred=bbox_pred)

    def _choose_pooling(self, stage: int, x: Tensor) -> Choice:
        fused = self.with_semantic and 'bbox' in self.semantic_fusion
        extractors = [self.bbox_roi_extractor[stage], self.semantic_roi_extractor] if fused else []
        sizes = [part.roi_layers[0].output_size for part in extractors if isinstance(part, FastSingleRoIExtractor)]
        covered = len(sizes) == 2 and tuple(sizes[1]) == tuple(2 * side for side in sizes[0])
        return choose('semantic RoI pooling', x, covered, extractors)
