"""A block's MLP with its bias, GELU and their gradients in one kernel each way.

In the narrow stages memory is the limit, so the kernels also multiply, and the backward pass computes the wide layer
again. In the wide ones arithmetic is the limit, and the products are left to cuBLAS.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

from swin_dense.fast.cuda.launch import launch

_WIDEST_FUSED = 384


def weight_gradient(gradient: Tensor, x: Tensor) -> Tensor:
    """That of a linear layer, written in float32 straight from the sums."""
    left, right = gradient.flatten(0, -2).T, x.flatten(0, -2)
    return torch.mm(left, right, out_dtype=torch.float32) if x.is_cuda and x.itemsize == 2 else left @ right


class MlpBranch(torch.autograd.Function):
    """Two linear layers with GELU between them, without the second one's bias."""

    @staticmethod
    def forward(ctx: Any, grid: Tensor, first: Tensor, bias: Tensor, second: Tensor) -> Tensor:
        first, second = first.to(grid.dtype).contiguous(), second.to(grid.dtype).contiguous()
        hidden = grid.new_empty(*grid.shape[:3], first.shape[0])
        count, _, programs, constants = _plan('forward', grid, first)
        x = grid if constants['STEP'] else F.linear(grid, first)
        ctx.save_for_backward(grid, x, first, bias, second)
        launch('mlp.forward', programs, x, first, bias, hidden, count, **constants)
        return F.linear(hidden, second)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        grid, x, first, bias, second = ctx.saved_tensors
        count, bands, programs, constants = _plan('backward', grid, first)
        hidden = grid.new_empty(*grid.shape[:3], first.shape[0])
        if constants['STEP']:
            d_output, d_sums = gradient.contiguous(), torch.empty_like(hidden)
        else:
            d_output = d_sums = gradient @ second
        d_bias = bias.new_empty(bands, first.shape[0], dtype=torch.float32)
        tensors = (x, first, bias, hidden, second, d_output, d_sums, d_bias)
        launch('mlp.backward', programs, *tensors, count, **constants)
        return d_sums @ first, weight_gradient(d_sums, grid), d_bias.sum(0), weight_gradient(gradient, hidden)


def _plan(name: str, grid: Tensor, first: Tensor) -> tuple[int, int, int, dict[str, int]]:
    """The numbers of tokens, of their bands and of programs, and the kernel's constants."""
    wide, channels = first.shape
    constants, count = _constants(name, grid.dtype, channels, wide), grid.numel() // channels
    bands = -(-count // constants['ROWS'])
    return count, bands, bands * -(-wide // constants['COLUMNS']), constants


@cache
def _constants(name: str, dtype: torch.dtype, channels: int, wide: int) -> dict[str, int]:
    if dtype.itemsize > 2 or channels > _WIDEST_FUSED:
        rows, columns, step = 8 if name == 'forward' else 32, 256 if name == 'forward' else 128, 0
    else:
        rows, columns, step = 128 if name == 'forward' else 64, 64, 32 if channels % 64 else 64
    return dict(C=channels, WIDE=wide, ROWS=rows, COLUMNS=columns, STEP=step, num_warps=4, num_stages=3)
