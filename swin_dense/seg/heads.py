"""mmseg's heads with fast paths. Removing `Fast` from a config's type gives the stock one, with the same weights."""

from collections.abc import Sequence
from typing import Any

import torch
from mmseg import models
from mmseg.registry import MODELS
from torch import Tensor
from torch.nn import functional as F

from swin_dense.fast_layers import FastConvModule, FastLayers, has_fast_path
from swin_dense.ops.conv import convolve_pyramid
from swin_dense.ops.logits import CoarseLogits, summed_cross_entropy
from swin_dense.ops.resample import resize_matrix


class _TiledLoss(FastLayers):
    def loss_by_feat(self: Any, seg_logits: Tensor, batch_data_samples: list) -> dict[str, Tensor]:
        loss = self.loss_decode
        plain = type(loss) is models.CrossEntropyLoss and not (loss.use_sigmoid or loss.use_mask)
        plain = plain and loss.class_weight is None
        if not (plain and loss.reduction == 'mean' and self.sampler is None and has_fast_path(seg_logits)):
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
    def _forward_feature(self, inputs: Sequence[Tensor]) -> Tensor:
        fusion = self.fpn_bottleneck
        if not (has_fast_path(inputs[0]) and isinstance(fusion, FastConvModule)):
            return super()._forward_feature(inputs)
        inputs = self._transform_inputs(inputs)
        top_down = self.psp_forward(inputs)
        levels = [top_down]
        for level in reversed(range(len(inputs) - 1)):
            lateral = self.lateral_convs[level](inputs[level])
            with torch.autocast(lateral.device.type, enabled=False):  # which would resize in float32
                resized = F.interpolate(top_down, lateral.shape[2:], mode='bilinear', align_corners=self.align_corners)
            top_down = resized.contiguous(memory_format=torch.channels_last).add_(lateral)
            levels.insert(0, self.fpn_convs[level](top_down))

        if folded := fusion.folded():
            fused = convolve_pyramid(levels, *folded, self.align_corners)
        else:
            fused = fusion.norm(convolve_pyramid(levels, fusion.conv.weight, fusion.conv.bias, self.align_corners))
        return self.handed_on(fusion.activate(fused) if fusion.with_activation else fused)
