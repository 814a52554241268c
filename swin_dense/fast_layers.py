"""Layers that mmdet's and mmseg's heads use, with fast paths for a GPU and for float32 on a CPU.

They add no parameters and keep nothing that is derived from the weights, so they cannot go stale. Everywhere else,
and for settings that the fast path does not cover, each is the stock layer.
"""

from typing import Any

import torch
from mmcv.cnn import ConvModule
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from swin_dense.gpu.fold import fold
from swin_dense.gpu.launch import runs_kernels
from swin_dense.ops.conv import convolve
from swin_dense.ops.linear import computing_dtype, is_cpu_float32, linear


def has_fast_path(x: Tensor) -> bool:
    return is_cpu_float32(x) or (x.is_cuda and runs_kernels(x))


class Twin:
    """A stock class with fast paths. `twins.set_output_forms` sets these two where other code relies on them."""

    contiguous_outputs = False  # otherwise maps may be channels-last
    full_outputs = False  # otherwise masks are run-length encoded, and there are no `seg_logits`

    def handed_on(self, maps: Tensor) -> Tensor:
        return maps.contiguous() if self.contiguous_outputs else maps


class FastLinear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias) if x.ndim > 1 and x.numel() else super().forward(x)


class FastConv2d(Twin, nn.Conv2d):
    def forward(self, maps: Tensor) -> Tensor:
        return self.handed_on(convolve(maps, self.weight, self.bias)) if has_fast_path(maps) else super().forward(maps)


class FastConvModule(Twin, ConvModule):
    """Convolution, optional batch norm and optional ReLU in one pass, when the norm's statistics are fixed."""

    def forward(self, maps: Tensor, activate: bool = True, norm: bool = True) -> Tensor:
        if activate and norm and has_fast_path(maps) and (folded := self.folded()):
            return self.handed_on(convolve(maps, *folded, relu=self.with_activation))
        return super().forward(maps, activate, norm)

    def folded(self) -> tuple[Tensor, Tensor | None] | None:
        """The weight and bias of the convolution and the norm together, if they can be written as one."""
        if not isinstance(self.conv, FastConv2d):  # an adapter has taken its place
            return None
        weight, bias, norm = self.conv.weight, self.conv.bias, self.norm
        if norm is None:
            return weight, bias
        if not isinstance(norm, _BatchNorm) or norm.training or not norm.affine:
            return None
        if norm.running_var is None or norm.running_mean is None:
            return None
        if runs_kernels(weight) and not torch.is_grad_enabled():
            return fold(weight, bias, norm, computing_dtype(weight))
        scale = norm.weight * torch.rsqrt(norm.running_var + norm.eps)
        offset = -norm.running_mean if bias is None else bias - norm.running_mean
        return weight * scale[:, None, None, None], norm.bias + offset * scale


class FastLayers(Twin):
    """Mixed in before a stock head or neck: turns the layers that it builds into the ones above."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        for layer in self.modules():  # type: ignore[attr-defined]
            if type(layer) is ConvModule and _is_plain_block(layer):
                layer.__class__ = FastConvModule
            elif _is_plain_convolution(layer):
                layer.__class__ = FastConv2d
            elif type(layer) is nn.Linear:
                layer.__class__ = FastLinear


def _is_plain_convolution(layer: Any) -> bool:
    return (
        type(layer) is nn.Conv2d
        and (layer.kernel_size, layer.padding) in (((1, 1), (0, 0)), ((3, 3), (1, 1)))
        and (layer.stride, layer.dilation, layer.groups, layer.padding_mode) == ((1, 1), (1, 1), 1, 'zeros')
    )


def _is_plain_block(block: Any) -> bool:
    return (
        _is_plain_convolution(block.conv)
        and block.order == ('conv', 'norm', 'act')
        and not (block.with_spectral_norm or block.with_explicit_padding)
        and (not block.with_activation or type(block.activate) is nn.ReLU)
    )
