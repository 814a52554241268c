"""mmdet's box heads with fast paths."""

from functools import partial
from typing import Any

import torch
from mmdet import models
from mmdet.registry import MODELS
from torch import Tensor
from torch.nn import functional as F
from torch.nn.modules.batchnorm import _BatchNorm

from swin_dense.fast.choose import Choice, choose, is_cpu_float32
from swin_dense.fast.conv import suits_winograd
from swin_dense.fast.cpu.linear import linear
from swin_dense.fast.cpu.recompute import unchanged
from swin_dense.fast.cpu.winograd import winograd
from swin_dense.fast.det.coder import FastDecoding, FastDeltaXYWHBBoxCoder
from swin_dense.fast.det.cpu_heads import BoxLayers
from swin_dense.fast.layers import BATCH_NORMS, BLOCK_KINDS, FastLinear

# Below this many RoI features, the memory saved is not worth computing anything twice.
_FEWEST_VALUES = 2**22


class BatchedBoxes(BoxLayers, FastDecoding):
    def has_plain_outputs(self: Any) -> bool:
        custom = self.custom_cls_channels or self.custom_activation or self.custom_accuracy
        return isinstance(self.bbox_coder, FastDeltaXYWHBBoxCoder) and self.with_cls and self.with_reg and not custom


@MODELS.register_module()
class FastConvFCBBoxHead(BatchedBoxes, models.ConvFCBBoxHead):
    def choices(self, x: Tensor) -> list[Choice]:
        return [self._choose_training(x)]

    def forward(self, maps: Tensor) -> tuple[Tensor, Tensor]:
        """In training, keep one map for each convolution instead of two, by normalising again in the backward pass."""
        large = torch.is_grad_enabled() and maps.numel() >= _FEWEST_VALUES
        if not (large and self._choose_training(maps).fast and self._suit_winograd(maps)):
            return super().forward(maps)
        grid = maps.permute(0, 2, 3, 1)
        before: list[Any] = [unchanged]
        for block in self.shared_convs:
            grid = winograd(grid, block.conv.weight, block.conv.bias, *before)
            before = [partial(_norm_and_relu, block.norm), block.norm.weight, block.norm.bias]
        (layer,), (activate, *parameters) = self.shared_fcs, before
        x = linear(grid, layer.weight, layer.bias, lambda *x: activate(*x).permute(0, 3, 1, 2).flatten(1), *parameters)
        return self.fc_cls(x.relu_()), self.fc_reg(x)

    def _choose_training(self, x: Tensor) -> Choice:
        branches = self.num_cls_convs or self.num_cls_fcs or self.num_reg_convs or self.num_reg_fcs
        chain = self.num_shared_convs and self.num_shared_fcs == 1 and not (branches or self.with_avg_pool)
        norms = [getattr(block, 'norm', None) for block in self.shared_convs]
        covered = all(isinstance(norm, BATCH_NORMS) and norm.training and norm.affine for norm in norms)
        covered = covered and is_cpu_float32(x)
        skipped, kinds = [*self.shared_convs, *self.shared_fcs, self.relu], {*BLOCK_KINDS, FastLinear}
        return choose('box head training', x, covered and chain and self.with_cls and self.with_reg, skipped, kinds)

    def _suit_winograd(self, maps: Tensor) -> bool:
        return all(suits_winograd(maps, block.conv.weight) for block in self.shared_convs)


def _norm_and_relu(norm: _BatchNorm, grid: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    maps = grid.permute(0, 3, 1, 2)
    # Only the backward pass calls this with gradients on, and it must not move the running statistics again.
    maps = F.batch_norm(maps, None, None, weight, bias, True, 0, norm.eps) if torch.is_grad_enabled() else norm(maps)
    return maps.relu_().permute(0, 2, 3, 1)


@MODELS.register_module()
class FastShared4Conv1FCBBoxHead(FastConvFCBBoxHead, models.Shared4Conv1FCBBoxHead):
    pass


@MODELS.register_module()
class FastShared2FCBBoxHead(BatchedBoxes, models.Shared2FCBBoxHead):
    pass
