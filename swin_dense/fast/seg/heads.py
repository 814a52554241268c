"""mmseg's heads with fast paths."""

from collections.abc import Sequence
from typing import Any

import torch
from mmseg import models
from mmseg.registry import MODELS
from torch import Tensor, nn
from torch.nn import functional as F

from swin_dense.fast.choose import Choice, choose, interference
from swin_dense.fast.conv import convolve_pyramid, predicts_on_cpu
from swin_dense.fast.cpu.conv import add_resized
from swin_dense.fast.layers import BLOCK_KINDS, FastConvModule, FastLayers
from swin_dense.fast.logits import CoarseLogits, summed_cross_entropy
from swin_dense.fast.resample import resize_matrix


class _TiledLoss(FastLayers):
    def choices(self, x: Tensor) -> list[Choice]:
        return [self._choose_loss(x)]

    def _choose_loss(self: Any, x: Tensor) -> Choice:
        loss = self.loss_decode
        plain = type(loss) is models.CrossEntropyLoss and not (loss.use_sigmoid or loss.use_mask)
        covered = plain and loss.class_weight is None and loss.reduction == 'mean' and self.sampler is None
        return choose('segmentation loss', x, covered, [loss])

    def loss_by_feat(self: Any, seg_logits: Tensor, batch_data_samples: list) -> dict[str, Tensor]:
        loss = self.loss_decode
        if not self._choose_loss(seg_logits).fast:
            return super().loss_by_feat(seg_logits.contiguous(), batch_data_samples)  # type: ignore[misc]
        labels = self._stack_batch_gt(batch_data_samples)[:, 0]
        rows, columns = (
            resize_matrix(seg_logits.shape[2 + i], labels.shape[1 + i], self.align_corners, labels.device)
            for i in (0, 1)
        )
        with torch.autocast(labels.device.type, enabled=False):
            images = [
                summed_cross_entropy(CoarseLogits(grid, rows, columns), truth, self.ignore_index)
                for grid, truth in zip(seg_logits.float().permute(0, 2, 3, 1), labels, strict=True)
            ]
        total, correct = (torch.stack(values).sum() for values in zip(*images, strict=True))
        labelled = (labels != self.ignore_index).sum().clamp(min=1)
        mean = total / (labelled if loss.avg_non_ignore else labels.numel())
        return {loss.loss_name: loss.loss_weight * mean, 'acc_seg': 100 * correct / labelled}


@MODELS.register_module()
class FastFCNHead(_TiledLoss, models.FCNHead):
    pass


@MODELS.register_module()
class FastUPerHead(_TiledLoss, models.UPerHead):
    def choices(self, x: Tensor) -> list[Choice]:
        return [self._choose_fusion(x, self.fpn_bottleneck), *super().choices(x)]

    def _choose_fusion(self, x: Tensor, fusion: nn.Module, *skipped: nn.Module) -> Choice:
        covered = isinstance(fusion, FastConvModule) and not any(interference([part], None) for part in skipped)
        return choose('pyramid fusion', x, covered, [fusion], {*BLOCK_KINDS, nn.GroupNorm})

    def psp_forward(self, inputs: Sequence[Tensor]) -> Tensor:
        """The pooled maps are the coarse levels of a pyramid too."""
        if not self.psp_modules or self._choose_fusion(inputs[-1], self.bottleneck, self.psp_modules).path != 'cpu':
            return super().psp_forward(inputs)
        return self._fuse(self.bottleneck, [inputs[-1], *(pooling(inputs[-1]) for pooling in self.psp_modules)])

    def _forward_feature(self, inputs: Sequence[Tensor]) -> Tensor:
        if not self._choose_fusion(inputs[0], self.fpn_bottleneck).fast:
            return super()._forward_feature(inputs)
        inputs = self._transform_inputs(inputs)
        top_down = self.psp_forward(inputs)
        levels = [top_down]
        for level in reversed(range(len(inputs) - 1)):
            top_down = _add_coarser(self.lateral_convs[level](inputs[level]), top_down, self.align_corners)
            levels.insert(0, self.fpn_convs[level](top_down))
        return self._fuse(self.fpn_bottleneck, levels)

    def _fuse(self, fusion: FastConvModule, levels: list[Tensor]) -> Tensor:
        if fusion.can_fold():
            fused = convolve_pyramid(levels, *fusion.folded(), self.align_corners)
        else:
            fused = fusion.norm(convolve_pyramid(levels, fusion.conv.weight, fusion.conv.bias, self.align_corners))
        return self.handed_on(fusion.activate(fused) if fusion.with_activation else fused)


def _add_coarser(maps: Tensor, coarse: Tensor, align_corners: bool) -> Tensor:
    if predicts_on_cpu(maps):
        matrices = (resize_matrix(coarse.shape[axis], maps.shape[axis], align_corners) for axis in (2, 3))
        return add_resized(maps.permute(0, 2, 3, 1), coarse.permute(0, 2, 3, 1), *matrices).permute(0, 3, 1, 2)
    with torch.autocast(maps.device.type, enabled=False):  # which would resize in float32
        resized = F.interpolate(coarse, maps.shape[2:], mode='bilinear', align_corners=align_corners)
    return resized.contiguous(memory_format=torch.channels_last).add_(maps)
