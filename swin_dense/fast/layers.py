"""What all twins share, and the layers that mmdet's and mmseg's heads use, with fast paths.

They add no parameters and keep nothing on themselves that is derived from the weights.
"""

from typing import Any

import torch
from mmcv.cnn import ConvModule
from mmengine.model.utils import _BatchNormXd
from torch import Tensor, nn

from swin_dense.fast.choose import Choice, choose, is_cpu_tuned
from swin_dense.fast.conv import convolve, predicts_on_cpu
from swin_dense.fast.cpu.linear import linear
from swin_dense.fast.cpu.prepared import constant, forget, prepared
from swin_dense.fast.cuda.fold import fold
from swin_dense.ops.modes import computing_dtype

BATCH_NORMS = (nn.BatchNorm2d, nn.SyncBatchNorm, _BatchNormXd)


class Twin:
    """A stock class with fast paths. `twins.set_output_forms` sets these two where other code relies on them."""

    contiguous_outputs = False  # otherwise maps may be channels-last
    full_outputs = False  # otherwise masks are run-length encoded, and there are no `seg_logits`

    def choices(self, x: Tensor) -> list[Choice]:
        """The paths that this module's own operations take for tensors like `x`."""
        return []

    def handed_on(self, maps: Tensor) -> Tensor:
        return maps.contiguous() if self.contiguous_outputs else maps


class FastLinear(Twin, nn.Linear):
    def choices(self, x: Tensor) -> list[Choice]:
        return [choose('linear layers', x)]

    def forward(self, x: Tensor) -> Tensor:
        fast = x.ndim > 1 and x.numel() and choose('linear layers', x).fast
        return linear(x, self.weight, self.bias) if fast else super().forward(x)


class FastConv2d(Twin, nn.Conv2d):
    def choices(self, x: Tensor) -> list[Choice]:
        return [choose('convolutions', x)]

    def forward(self, maps: Tensor) -> Tensor:
        if choose('convolutions', maps).fast:
            return self.handed_on(convolve(maps, self.weight, self.bias))
        return super().forward(maps)


class PortableAdaptiveAvgPool2d(nn.AdaptiveAvgPool2d):
    def forward(self, maps: Tensor) -> Tensor:
        """Apple's kernel refuses sizes that the bins do not divide, which UperNet's 3 and 6 seldom do."""
        return super().forward(maps.cpu()).to(maps.device) if maps.is_mps else super().forward(maps)


class FastConvModule(Twin, ConvModule):
    """Convolution, optional batch norm and optional ReLU in one pass, when the norm's statistics are fixed."""

    def forward(self, maps: Tensor, activate: bool = True, norm: bool = True) -> Tensor:
        choice = choose('convolutions', maps, activate and norm and self.can_fold(), self.children(), BLOCK_KINDS)
        if choice.fast:
            return self.handed_on(convolve(maps, *self.folded(), relu=self.with_activation))
        if activate and norm and type(self.norm) is nn.GroupNorm and _norms_slowly(maps):
            maps = self.norm(self.conv(maps).contiguous()).contiguous(memory_format=torch.channels_last)
            return self.handed_on(self.activate(maps) if self.with_activation else maps)
        return super().forward(maps, activate, norm)

    def can_fold(self) -> bool:
        norm = self.norm
        fixed = type(norm) in BATCH_NORMS and norm.affine and norm.track_running_stats and not norm.training
        return norm is None or fixed

    def folded(self) -> tuple[Tensor, Tensor | None]:
        """The weight and bias of the convolution and the norm together."""
        weight, bias, norm = self.conv.weight, self.conv.bias, self.norm
        if norm is None:
            return weight, bias
        if choose('batch norm folding', weight, not torch.is_grad_enabled()).fast:
            return fold(weight, bias, norm, computing_dtype(weight))
        scale = norm.weight * torch.rsqrt(norm.running_var + norm.eps)
        offset = norm.bias + scale * (-norm.running_mean if bias is None else bias - norm.running_mean)
        if predicts_on_cpu(weight):
            return prepared('folded', lambda: constant(weight * scale[:, None, None, None]), weight, scale), offset
        return weight * scale[:, None, None, None], offset


def _norms_slowly(maps: Tensor) -> bool:
    """On a CPU, channels-last group norm in bfloat16 takes five times as long, except forwards on a large map."""
    narrow = is_cpu_tuned(maps) and computing_dtype(maps) == torch.bfloat16
    return narrow and (torch.is_grad_enabled() or maps.shape[2] * maps.shape[3] < 1024)


BLOCK_KINDS = {FastConvModule, FastConv2d, nn.ReLU, *BATCH_NORMS}


class FastLayers(Twin):
    """Mixed in before a stock head or neck: replaces the layers that it builds by the ones above."""

    def __init__(self: Any, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        for parent in reversed(list(self.modules())):
            for name, layer in list(parent.named_children()):
                setattr(parent, name, _twin_of(layer))

    def train(self: Any, mode: bool = True) -> Any:
        if mode and not self.training:
            forget(self)  # Training needs the memory that a validation has prepared weights in.
        return super().train(mode)  # type: ignore[misc]


def _twin_of(layer: Any) -> nn.Module:
    """A fast layer with the very parameters and children of `layer`, or `layer` itself if there is none."""
    twin: nn.Module
    with torch.device('meta'):
        if type(layer) is nn.Linear:
            twin = FastLinear(layer.in_features, layer.out_features, layer.bias is not None)
        elif type(layer) is nn.Conv2d and _keeps_the_size(layer):
            twin = FastConv2d(*_shape(layer), bias=layer.bias is not None)
        elif type(layer) is ConvModule and _is_plain_block(layer):
            twin = FastConvModule(*_shape(layer), bias=layer.with_bias, norm_cfg=layer.norm_cfg, act_cfg=layer.act_cfg)
        elif type(layer) is nn.AdaptiveAvgPool2d:
            twin = PortableAdaptiveAvgPool2d(layer.output_size)
        else:
            return layer
    for name, part in (*layer.named_parameters(recurse=False), *layer.named_children()):
        setattr(twin, name, part)
    return twin


def _shape(layer: Any) -> tuple[int, int, Any, Any, Any]:
    return layer.in_channels, layer.out_channels, layer.kernel_size, layer.stride, layer.padding


def _keeps_the_size(layer: nn.Conv2d) -> bool:
    return (
        (layer.kernel_size, layer.padding) in (((1, 1), (0, 0)), ((3, 3), (1, 1)))
        and (layer.stride, layer.dilation, layer.groups, layer.padding_mode) == ((1, 1), (1, 1), 1, 'zeros')
        and not layer._forward_pre_hooks  # spectral norm
    )


def _is_plain_block(block: Any) -> bool:
    return (
        type(block.conv) is FastConv2d
        and block.order == ('conv', 'norm', 'act')
        and not block.with_explicit_padding
        and (not block.with_activation or type(block.activate) is nn.ReLU)
    )
