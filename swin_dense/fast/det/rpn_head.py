"""The region proposal network, whose loss reads only a few hundred of its positions."""

from collections.abc import Sequence
from functools import partial
from typing import Any, cast

import torch
from mmdet.models import CrossEntropyLoss, L1Loss, RPNHead, SmoothL1Loss
from mmdet.models.task_modules import AnchorGenerator
from mmdet.registry import MODELS
from mmengine import ConfigDict
from mmengine.structures import InstanceData
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

from swin_dense.fast.choose import Choice, choose
from swin_dense.fast.conv import convolve
from swin_dense.fast.cpu.linear import multiply, sum_of_outer_products
from swin_dense.fast.det.assignment import is_covered
from swin_dense.fast.det.coder import FastDecoding, FastDeltaXYWHBBoxCoder
from swin_dense.fast.det.nms import covers_nms
from swin_dense.fast.det.proposals import limits_of, proposal_losses, propose
from swin_dense.fast.layers import FastConv2d
from swin_dense.ops.modes import computing_dtype

# Patches are gathered for this many positions at a time, in case a sampler takes them all.
_CHUNK_POSITIONS = 2048


@MODELS.register_module()
class FastRPNHead(FastDecoding, RPNHead):
    def choices(self, x: Tensor) -> list[Choice]:
        return [self._choose_layers(x), self.choose_loss(x), self._choose_proposals(x, self.test_cfg)]

    def forward(self, pyramid: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """The two 1x1 convolutions are one product, and all levels share its weights and their casts."""
        choice, conv = self._choose_layers(pyramid[0]), self.rpn_conv
        if not choice.fast:
            return super().forward(pyramid)
        weight = torch.cat([self.rpn_cls.weight, self.rpn_reg.weight]).flatten(1)
        bias = torch.cat([self.rpn_cls.bias, self.rpn_reg.bias])
        middle, end = self.rpn_cls.out_channels, len(bias)
        if choice.path == 'accelerator':
            # Tensor cores want a multiple of 8 channels.
            dtype, spare = computing_dtype(pyramid[0]), -end % 8
            weight, bias = F.pad(weight, (0, 0, 0, spare)).to(dtype), F.pad(bias, (0, spare)).to(dtype)
            kernel, offset = conv.weight.to(dtype, memory_format=torch.channels_last), cast(Tensor, conv.bias).to(dtype)
            hidden = (convolve(maps, kernel, offset, relu=True).permute(0, 2, 3, 1) for maps in pyramid)
            grids = [F.linear(grid, weight, bias).float() for grid in hidden]
        else:
            layers: Any = _TwoLayers.apply if torch.is_grad_enabled() else partial(_two_layers, fused=True)
            grids = [layers(maps, conv.weight, conv.bias, weight, bias) for maps in pyramid]
        parts = [grid.permute(0, 3, 1, 2).split([middle, end - middle, len(bias) - end], 1) for grid in grids]
        return [part[0] for part in parts], [part[1] for part in parts]

    def loss_by_feat(
        self,
        cls_scores: list[Tensor],
        bbox_preds: list[Tensor],
        batch_gt_instances: list[InstanceData],
        batch_img_metas: list[dict],
        batch_gt_instances_ignore: Any = None,
    ) -> dict:
        inputs = (cls_scores, bbox_preds, batch_gt_instances, batch_img_metas)
        if self.choose_loss(cls_scores[0]).fast and all(torch.is_tensor(image.bboxes) for image in batch_gt_instances):
            return proposal_losses(self, *inputs)
        return super().loss_by_feat(*inputs, batch_gt_instances_ignore)

    def predict_by_feat(
        self,
        cls_scores: list[Tensor],
        bbox_preds: list[Tensor],
        score_factors: Any = None,
        batch_img_metas: Any = None,
        cfg: ConfigDict | None = None,
        rescale: bool = False,
        with_nms: bool = True,
    ) -> list[InstanceData]:
        cfg = cfg or self.test_cfg
        if self._choose_proposals(cls_scores[0], cfg).fast and with_nms and not rescale:
            found = propose(self, cls_scores, bbox_preds, limits_of(batch_img_metas, cls_scores[0].device), cfg)
            images = zip(found.boxes, found.scores, found.groups * 0, (found.scores >= 0).sum(1).tolist(), strict=True)
            return [InstanceData(bboxes=a[:count], scores=b[:count], labels=c[:count]) for a, b, c, count in images]
        return super().predict_by_feat(cls_scores, bbox_preds, score_factors, batch_img_metas, cfg, rescale, with_nms)

    def _choose_layers(self, x: Tensor) -> Choice:
        return choose('RPN layers', x, self.num_convs == 1, [self.rpn_conv, self.rpn_cls, self.rpn_reg], {FastConv2d})

    def can_propose(self, cfg: ConfigDict | None) -> bool:
        """Whether `propose` follows these settings."""
        if not (cfg and self._has_plain_outputs() and covers_nms(cfg.get('nms'))):
            return False
        return min(cfg.get('nms_pre', -1), cfg.get('max_per_img', -1)) > 0

    def _choose_proposals(self, scores: Tensor, cfg: ConfigDict | None) -> Choice:
        return choose('RPN proposals', scores, self.can_propose(cfg) and scores.dtype != torch.float64)

    def choose_loss(self, scores: Tensor) -> Choice:
        covered = (
            self.train_cfg
            and self._has_plain_outputs()
            and scores.dtype == torch.float32
            and is_covered(self.assigner, self.sampler)
            and type(self.loss_cls) is CrossEntropyLoss
            and type(self.loss_bbox) in (L1Loss, SmoothL1Loss)
            and self.loss_bbox.reduction == 'mean'
            and not (self.reg_decoded_bbox or self.sampler.add_gt_as_proposals or self.train_cfg['pos_weight'] > 0)
        )
        return choose('RPN loss', scores, covered, [self.loss_cls, self.loss_bbox])

    def _has_plain_outputs(self) -> bool:
        anchors = type(self.prior_generator) is AnchorGenerator and not self.prior_generator.use_box_type
        return anchors and isinstance(self.bbox_coder, FastDeltaXYWHBBoxCoder) and self.use_sigmoid_cls


def _two_layers(maps: Tensor, kernel: Tensor, offset: Any, weight: Tensor, bias: Tensor, fused: bool) -> Tensor:
    """oneDNN's `fused` ReLU turns NaN into zero, which in training would hide a bad step's cause."""
    hidden = convolve(maps, kernel, offset, relu=True) if fused else convolve(maps, kernel, offset).relu_()
    return multiply(hidden.permute(0, 2, 3, 1), weight, bias).to(weight.dtype)


class _TwoLayers(torch.autograd.Function):
    """A 3x3 convolution, ReLU and a 1x1 convolution, to (B, H, W, C). Backward skips positions with no gradient."""

    @staticmethod
    def forward(ctx: Any, maps: Tensor, kernel: Tensor, offset: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        ctx.save_for_backward(maps, kernel, offset, weight)
        return _two_layers(maps, kernel, offset, weight, bias, fused=False)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        maps, kernel, offset, weight = ctx.saved_tensors
        grid, taps = maps.permute(0, 2, 3, 1), kernel.permute(0, 2, 3, 1).flatten(1)
        grid_sum, taps_sum, offset_sum, weight_sum = (x.new_zeros(x.shape) for x in (grid, taps, offset, weight))
        steps = torch.arange(-1, 2)
        for positions in gradient.any(3).nonzero().split(_CHUNK_POSITIONS):
            image, y, x = positions[:, :, None, None].unbind(1)
            rows, columns = y + steps[:, None], x + steps
            where = (image, rows.clamp(0, grid.shape[1] - 1), columns.clamp(0, grid.shape[2] - 1))
            inside = ((where[1] == rows) & (where[2] == columns))[..., None]  # (K, 3, 3, 1)
            patches, grads = grid[where].to(taps.dtype) * inside, gradient[positions.unbind(1)]
            hidden = multiply(patches.flatten(1), taps, offset, 'relu')
            hidden_grads = (grads @ weight) * (hidden > 0)
            weight_sum += grads.T @ hidden
            offset_sum += hidden_grads.sum(0)
            taps_sum += sum_of_outer_products(hidden_grads, patches.flatten(1))
            # index_add_ adds in a fixed order, which index_put_ does not.
            pixels = ((where[0] * grid.shape[1] + where[1]) * grid.shape[2] + where[2]).flatten()
            patch_grads = multiply(hidden_grads, taps.T).view(patches.shape) * inside
            grid_sum.view(-1, grid.shape[3]).index_add_(0, pixels, patch_grads.flatten(0, 2).to(grid.dtype))
        kernel_sum = taps_sum.view(len(kernel), 3, 3, -1).permute(0, 3, 1, 2)
        return grid_sum.permute(0, 3, 1, 2), kernel_sum, offset_sum, weight_sum, gradient.sum((0, 1, 2))
