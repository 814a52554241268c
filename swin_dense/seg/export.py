"""A segmenter as a graph from images to its head's coarse logits."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from mmseg import models
from mmseg.models.decode_heads.decode_head import BaseDecodeHead
from mmseg.models.utils import Upsample
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils import fuse_conv_bn_weights

from swin_dense.inference.export.graph import Graph, Normalise, as_batch, compare_maps, refuse, require, stock_class
from swin_dense.inference.export.layers import recordable
from swin_dense.inference.export.operators import add_coarse_levels


def segmenter_graph(network: Any) -> Graph:
    _check_supported(network)
    copy = recordable(network, {Upsample: _upsample})
    head = _FusedUPerHead(copy.decode_head) if _can_fuse(copy.decode_head) else copy.decode_head
    neck = [copy.neck] if copy.with_neck else []

    def reference(images: np.ndarray) -> dict[str, Tensor]:
        inputs = network.data_preprocessor(as_batch(images))['inputs']
        return {'logits': network.decode_head(network.extract_feat(inputs))}

    module = nn.Sequential(Normalise(network.data_preprocessor), copy.backbone, *neck, head)
    outputs = {'logits': {0: 'batch', 2: 'rows', 3: 'columns'}}
    return Graph(module, outputs, reference, compare_maps, settings={'align_corners': bool(network.align_corners)})


def _check_supported(network: Any) -> None:
    require(network, models.EncoderDecoder)
    head = stock_class(network.decode_head)
    if any(getattr(head, name, None) is not getattr(BaseDecodeHead, name) for name in ('predict', 'predict_by_feat')):
        refuse(f'{head.__name__}, which does more than resize its logits')
    if network.test_cfg.get('mode', 'whole') != 'whole':
        refuse("sliding-window testing (set model.test_cfg.mode=whole, and use predict's --tile)")
    if network.data_preprocessor.test_cfg:
        refuse('padding at test time (model.data_preprocessor.test_cfg)')
    if network.out_channels == 1:
        refuse('a single output channel')


def _upsample(layer: Any) -> nn.Module:
    """mmseg's own turns the size into an int, which would fix it."""
    return nn.Upsample(layer.size, None if layer.size else layer.scale_factor, layer.mode, layer.align_corners)


def _can_fuse(head: Any) -> bool:
    if stock_class(head) is not models.UPerHead or len(head.in_channels) < 2:
        return False
    return stock_class(head.fpn_bottleneck.conv) is nn.Conv2d


class _FusedUPerHead(nn.Module):
    """UperNet's head, whose last 3x3 convolution meets each level at its own size, as in `FastUPerHead`."""

    def __init__(self, head: Any) -> None:
        super().__init__()
        self.head, fusion = head, head.fpn_bottleneck
        weight, bias, norm = fusion.conv.weight, fusion.conv.bias, fusion.norm
        if getattr(norm, 'running_mean', None) is not None:
            statistics = norm.running_mean, norm.running_var, norm.eps
            weight, bias, norm = *fuse_conv_bn_weights(weight, bias, *statistics, norm.weight, norm.bias), None
        finest, *coarser = weight.split(head.channels, dim=1)
        self.weight, self.bias = nn.Parameter(finest.contiguous()), bias
        self.taps = nn.ParameterList([row.flatten(1) for kernel in coarser for row in kernel.permute(2, 1, 3, 0)])
        self.finish = nn.Sequential(*filter(None, [norm, getattr(fusion, 'activate', None)]))

    def forward(self, inputs: Sequence[Tensor]) -> Tensor:
        head = self.head
        inputs = head._transform_inputs(inputs)
        levels = [top_down := head.psp_forward(inputs)]
        for maps, lateral, smooth in reversed(list(zip(inputs, head.lateral_convs, head.fpn_convs, strict=False))):
            resized = F.interpolate(top_down, maps.shape[2:], mode='bilinear', align_corners=head.align_corners)
            levels.insert(0, smooth(top_down := lateral(maps) + resized))
        finest = F.conv2d(levels[0], self.weight, self.bias, padding=1)
        return head.cls_seg(self.finish(add_coarse_levels(finest, levels[1:], list(self.taps), head.align_corners)))
