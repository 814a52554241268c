"""Folding a batch norm into a convolution in one launch, so that it can be done afresh for every image."""

from typing import Any

import torch
from torch import Tensor

from swin_dense.fast.cuda.launch import launch, power_of_two

_LANES = 256


def fold(weight: Tensor, bias: Tensor | None, norm: Any, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The channels-last weight and the bias, without gradients."""
    outputs, channels, height, width = weight.shape
    results = (
        torch.empty_like(weight, dtype=dtype, memory_format=torch.channels_last),
        weight.new_empty(outputs, dtype=dtype),
    )
    tensors = (weight.contiguous(), bias, norm.weight, norm.bias, norm.running_mean, norm.running_var, *results)
    constants = dict(TAPS=height * width, SLOTS=power_of_two(height * width), LANES=_LANES)
    launch('fold.fold', outputs * -(-channels // _LANES), *tensors, channels, norm.eps, **constants)
    return results
