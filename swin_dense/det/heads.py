"""mmdet's neck and heads with fast paths. Removing `Fast` from a config's type gives the stock one, same weights."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from mmdet import models
from mmdet.registry import MODELS
from torch import Tensor
from torch.nn import functional as F
from torch.nn.modules.batchnorm import _BatchNorm

from swin_dense.compat.operators import is_compiled_mmcv
from swin_dense.det.roi_extractor import FastSingleRoIExtractor
from swin_dense.fast_layers import FastConvModule, FastLayers
from swin_dense.ops.conv import suits_winograd
from swin_dense.ops.linear import is_cpu_float32, linear
from swin_dense.ops.recompute import unchanged
from swin_dense.ops.winograd import winograd

# Below this many RoI features, the memory saved is not worth computing anything twice.
_FEWEST_VALUES = 2**22


@MODELS.register_module()
class FastFPN(FastLayers, models.FPN):
    def forward(self, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        levels = super().forward(inputs)
        # Compiled mmcv's operators misread channels-last maps, and a stock head may pass these to them.
        return tuple(level.contiguous() for level in levels) if is_compiled_mmcv() else levels


@MODELS.register_module()
class FastConvFCBBoxHead(FastLayers, models.ConvFCBBoxHead):
    def forward(self, maps: Tensor) -> tuple[Tensor, Tensor]:
        """In training, keep one map for each convolution instead of two, by normalising again in the backward pass."""
        if not (torch.is_grad_enabled() and is_cpu_float32(maps) and self._is_chain_of_batch_norms(maps)):
            return super().forward(maps)
        grid = maps.permute(0, 2, 3, 1)
        before: list[Any] = [unchanged]
        for block in self.shared_convs:
            grid = winograd(grid, block.conv.weight, block.conv.bias, *before)
            before = [partial(_norm_and_relu, block.norm), block.norm.weight, block.norm.bias]
        (layer,), (activate, *parameters) = self.shared_fcs, before
        x = linear(grid, layer.weight, layer.bias, lambda *x: activate(*x).permute(0, 3, 1, 2).flatten(1), *parameters)
        return self.fc_cls(x.relu_()), self.fc_reg(x)

    def _is_chain_of_batch_norms(self, maps: Tensor) -> bool:
        branches = self.num_cls_convs or self.num_cls_fcs or self.num_reg_convs or self.num_reg_fcs
        if branches or self.with_avg_pool or self.num_shared_fcs != 1 or not (self.with_cls and self.with_reg):
            return False
        return (
            maps.numel() >= _FEWEST_VALUES
            and self.num_shared_convs > 0
            and all(
                isinstance(block, FastConvModule)
                and isinstance(block.norm, _BatchNorm)
                and block.norm.training
                and block.norm.affine
                and suits_winograd(maps, block.conv.weight)
                for block in self.shared_convs
            )
        )


def _norm_and_relu(norm: _BatchNorm, grid: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    maps = grid.permute(0, 3, 1, 2)
    # Only the backward pass calls this with gradients on, and it must not move the running statistics again.
    maps = F.batch_norm(maps, None, None, weight, bias, True, 0, norm.eps) if torch.is_grad_enabled() else norm(maps)
    return maps.relu_().permute(0, 2, 3, 1)


@MODELS.register_module()
class FastShared2FCBBoxHead(FastLayers, models.Shared2FCBBoxHead):
    pass


@MODELS.register_module()
class FastATSSHead(FastLayers, models.ATSSHead):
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
