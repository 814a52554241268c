"""The region proposal network, whose loss reads only a few hundred of its positions."""

from typing import Any

import torch
from mmdet.models import RPNHead
from mmdet.registry import MODELS
from mmengine import ConfigDict
from mmengine.structures import InstanceData
from torch import Tensor
from torch.autograd.function import once_differentiable

from swin_dense.fast_layers import FastConv2d, FastLayers
from swin_dense.ops.conv import convolve
from swin_dense.ops.linear import is_cpu_float32, multiply, sum_of_outer_products

# Patches are gathered for this many positions at a time, in case a sampler takes them all.
_CHUNK_POSITIONS = 2048


@MODELS.register_module()
class FastRPNHead(FastLayers, RPNHead):
    def forward_single(self, maps: Tensor) -> tuple[Tensor, Tensor]:
        if not (is_cpu_float32(maps) and isinstance(self.rpn_conv, FastConv2d)):
            return super().forward_single(maps)
        weight = torch.cat([self.rpn_cls.weight, self.rpn_reg.weight]).flatten(1)
        bias = torch.cat([self.rpn_cls.bias, self.rpn_reg.bias])
        outputs = _TwoLayers.apply(maps, self.rpn_conv.weight, self.rpn_conv.bias, weight, bias).permute(0, 3, 1, 2)
        return outputs[:, : self.rpn_cls.out_channels], outputs[:, self.rpn_cls.out_channels :]

    def _bbox_post_process(self, results: InstanceData, cfg: ConfigDict, **options: Any) -> InstanceData:
        if is_cpu_float32(results.scores):
            # Level by level. A CPU would spend most of a joint NMS on comparing boxes that cannot suppress each other.
            cfg = ConfigDict(cfg, nms={**cfg.nms, 'split_thr': 0})
        return super()._bbox_post_process(results, cfg, **options)


class _TwoLayers(torch.autograd.Function):
    """A 3x3 convolution, ReLU and a 1x1 convolution, to (B, H, W, C). Backward skips positions with no gradient."""

    @staticmethod
    def forward(ctx: Any, maps: Tensor, kernel: Tensor, offset: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        ctx.save_for_backward(maps, kernel, offset, weight)
        return multiply(convolve(maps, kernel, offset, relu=True).permute(0, 2, 3, 1), weight, bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        maps, kernel, offset, weight = ctx.saved_tensors
        grid, taps = maps.permute(0, 2, 3, 1), kernel.permute(0, 2, 3, 1).flatten(1)
        grid_sum, taps_sum, offset_sum, weight_sum = (maps.new_zeros(x.shape) for x in (grid, taps, offset, weight))
        steps = torch.arange(-1, 2)
        for positions in gradient.any(3).nonzero().split(_CHUNK_POSITIONS):
            image, y, x = positions[:, :, None, None].unbind(1)
            rows, columns = y + steps[:, None], x + steps
            where = (image, rows.clamp(0, grid.shape[1] - 1), columns.clamp(0, grid.shape[2] - 1))
            inside = ((where[1] == rows) & (where[2] == columns))[..., None]  # (K, 3, 3, 1)
            patches, slopes = grid[where] * inside, gradient[positions.unbind(1)]
            hidden = multiply(patches.flatten(1), taps, offset, 'relu')
            hidden_slopes = (slopes @ weight) * (hidden > 0)
            weight_sum += slopes.T @ hidden
            offset_sum += hidden_slopes.sum(0)
            taps_sum += sum_of_outer_products(hidden_slopes, patches.flatten(1))
            # index_add_ adds in a fixed order, which index_put_ does not.
            pixels = ((where[0] * grid.shape[1] + where[1]) * grid.shape[2] + where[2]).flatten()
            patch_slopes = multiply(hidden_slopes, taps.T).view(patches.shape) * inside
            grid_sum.view(-1, grid.shape[3]).index_add_(0, pixels, patch_slopes.flatten(0, 2))
        kernel_sum = taps_sum.view(len(kernel), 3, 3, -1).permute(0, 3, 1, 2)
        return grid_sum.permute(0, 3, 1, 2), kernel_sum, offset_sum, weight_sum, gradient.sum((0, 1, 2))
