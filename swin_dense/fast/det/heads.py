"""mmdet's neck and heads with fast paths."""

from collections.abc import Sequence

from mmdet import models
from mmdet.registry import MODELS
from torch import Tensor

from swin_dense.compat.operators import is_compiled_mmcv
from swin_dense.fast.det.cpu_heads import PyramidLayers
from swin_dense.fast.layers import FastLayers


@MODELS.register_module()
class FastFPN(PyramidLayers, FastLayers, models.FPN):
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
