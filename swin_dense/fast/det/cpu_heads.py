"""The layers of the neck and the RoI heads for prediction on a CPU. Each class is mixed in before a stock one."""

from collections.abc import Sequence
from typing import Any

import torch
from mmcv.cnn import Conv2d, ConvTranspose2d
from torch import Tensor, nn
from torch.nn import functional as F

from swin_dense.fast.choose import Choice, choose
from swin_dense.fast.cpu.buffers import in_pieces
from swin_dense.fast.cpu.conv import add_resized
from swin_dense.fast.cpu.linear import Product, multiply
from swin_dense.fast.cpu.prepared import prepared
from swin_dense.fast.layers import FastLinear
from swin_dense.fast.resample import nearest_matrix
from swin_dense.ops.modes import computing_dtype

_KINDS = {FastLinear, Conv2d, ConvTranspose2d, nn.ReLU}


def _applies(x: Tensor, covered: object, skipped: Sequence[nn.Module] = ()) -> bool:
    return choose(
        'prediction layers', x, covered and not torch.is_grad_enabled() and x.shape[0] > 0, skipped, _KINDS
    ).fast


class PyramidLayers:
    def choices(self, x: Tensor) -> list[Choice]:
        return [choose('prediction layers', x, self._is_plain())]

    def _is_plain(self: Any) -> bool:
        return self.upsample_cfg == {'mode': 'nearest'} and not self.add_extra_convs

    def forward(self: Any, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """Add each coarser level without enlarging it first."""
        if not _applies(inputs[0], self._is_plain()):
            return super().forward(inputs)  # type: ignore[misc]
        levels: list[Tensor] = []
        above = None
        for index in reversed(range(len(self.lateral_convs))):
            grid = self.lateral_convs[index](inputs[self.start_level + index]).permute(0, 2, 3, 1)
            if above is not None:
                matrices = (nearest_matrix(above.shape[axis], grid.shape[axis]) for axis in (1, 2))
                grid = add_resized(grid, above, *matrices)
            levels.insert(0, self.fpn_convs[index]((above := grid).permute(0, 3, 1, 2)))
        while len(levels) < self.num_outs:
            levels.append(F.max_pool2d(levels[-1], 1, stride=2))
        return tuple(levels)


class BoxLayers:
    def forward(self: Any, maps: Tensor) -> tuple[Tensor, Tensor]:
        """Reorder the first linear layer's weights instead of every RoI, and give scores and boxes in float32."""
        branches = self.num_cls_convs or self.num_cls_fcs or self.num_reg_convs or self.num_reg_fcs
        covered = self.num_shared_fcs and self.with_cls and self.with_reg and not (branches or self.with_avg_pool)
        if not _applies(maps, covered, [*self.shared_fcs, self.relu]):
            return super().forward(maps)  # type: ignore[misc]
        for block in self.shared_convs:
            maps = block(maps)
        (first, *others), dtype = self.shared_fcs, computing_dtype(maps)

        def reordered() -> Product:
            return Product(first.weight.unflatten(1, (maps.shape[1], -1)).mT.flatten(1), first.bias, dtype)

        x = maps.permute(0, 2, 3, 1).flatten(1)
        x = prepared(('channels last', dtype), reordered, first.weight, first.bias)(x, 'relu')
        for layer in others:
            x = multiply(x, layer.weight, layer.bias, 'relu')
        with torch.autocast('cpu', enabled=False):
            x = x.to(first.weight.dtype)
            return self.fc_cls(x), self.fc_reg(x)


class MaskLayers:
    convs: Any
    upsample: Any
    conv_logits: Any
    scale_factor: int
    handed_on: Any

    def has_prediction_layers(self: Any, x: Tensor) -> bool:
        last = self.conv_logits
        covered = self.upsample_method == 'deconv' and type(last) is Conv2d and last.kernel_size == (1, 1)
        return _applies(x, covered, [self.upsample, self.relu, last])

    def forward(self: Any, maps: Tensor, labels: Tensor | None = None) -> Tensor:
        """A transposed convolution whose taps do not overlap is a linear layer, so only the logits change places.

        Where it `has_prediction_layers`, `labels` selects the one channel to compute for each RoI.
        """
        if not self.has_prediction_layers(maps):
            return super().forward(maps)  # type: ignore[misc]
        for block in self.convs:
            maps = block(maps)
        up, weight, bias = self.upsample, self.conv_logits.weight.flatten(1), self.conv_logits.bias
        dtype, factor = computing_dtype(maps), self.scale_factor

        def as_linear() -> Product:
            return Product(up.weight.permute(2, 3, 1, 0).flatten(0, 2), up.bias.repeat(factor**2), dtype)

        def logits_of(grid: Tensor, own: Tensor | None = None) -> Tensor:
            hidden = enlarge(grid, 'relu').view(len(grid), -1, up.out_channels)
            if own is None:
                logits = multiply(hidden, weight, bias).to(bias.dtype)
            else:
                logits = (weight[own, None].to(dtype) @ hidden.mT).mT + bias[own, None, None]
            return logits.reshape(*grid.shape[:3], factor, factor, -1).transpose(2, 3).flatten(3, 4).flatten(1, 2)

        enlarge = prepared(dtype, as_linear, up.weight, up.bias)
        inputs = [maps.permute(0, 2, 3, 1), *([] if labels is None else [labels % len(weight)])]  # There may be one.
        row_bytes = maps[0, 0].numel() * factor**2 * up.out_channels * dtype.itemsize
        return self.handed_on(in_pieces(logits_of, row_bytes, *inputs).permute(0, 3, 1, 2))
