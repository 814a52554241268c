"""A residual sum, stochastic depth, LayerNorm and the cast for the next matrix product, in one pass over memory."""

from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from swin_dense.fast.cuda.launch import launch, power_of_two

# Four for each multiprocessor of an H100. More would only lengthen the partial sums.
_BACKWARD_PROGRAMS = 528


class Residual(NamedTuple):
    """`grid + keep_scale * (branch + offset)`, not yet added up. The grids are (B, H, W, C)."""

    grid: Tensor
    branch: Tensor | None = None
    offset: Tensor | None = None  # (C,)
    keep_scale: Tensor | None = None  # one for each image

    def total(self) -> Tensor:
        return self.grid if self.branch is None else _AddNorm.apply(*self, None, None, 0.0, None)[0]

    def normalised(self, norm: nn.LayerNorm, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """The total, and its norm as `dtype`."""
        return _AddNorm.apply(*self, norm.weight, norm.bias, norm.eps, dtype)


class _AddNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, grid: Tensor, *others: Any) -> tuple[Tensor, Tensor | None]:
        branch, offset, keep_scale, gain, bias, eps, dtype = others
        batch, height, width, channels = grid.shape
        grid, constants = grid.contiguous(), _constants(channels)
        total = grid if branch is None else torch.empty_like(grid)
        normed = None if gain is None else torch.empty_like(grid, dtype=dtype)
        tiles = batch * -(-height * width // constants['ROWS'])
        ctx.numbers = tiles, height * width, eps
        ctx.dtype, ctx.branch_dtype = grid.dtype, None if branch is None else branch.dtype
        tensors = (grid, branch, offset, keep_scale, gain, bias, total, normed)
        launch('norm.forward', tiles, *tensors, *ctx.numbers, **constants)
        ctx.save_for_backward(None if gain is None else total, keep_scale, gain)
        ctx.set_materialize_grads(False)
        return total, normed

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        d_total, d_normed = (x if x is None else x.contiguous() for x in gradients)
        like: Any = d_normed if d_total is None else d_total
        channels, programs = like.shape[3], min(-(-ctx.numbers[0] // 4), _BACKWARD_PROGRAMS)
        sums = like.new_empty(programs, 3, channels, dtype=torch.float32)
        d_grid = torch.empty_like(like, dtype=ctx.dtype)
        d_branch = ctx.branch_dtype and torch.empty_like(like, dtype=ctx.branch_dtype)
        tensors = (d_grid, d_branch, sums, *ctx.saved_tensors, d_total, d_normed)
        launch('norm.backward', programs, *tensors, *ctx.numbers, **_constants(channels))
        d_offset, d_gain, d_bias = sums.sum(0).unbind()
        results = (d_grid, d_branch, d_offset, None, d_gain, d_bias, None, None)
        return tuple(x if needed else None for x, needed in zip(results, ctx.needs_input_grad, strict=True))


@cache
def _constants(channels: int) -> dict[str, int]:
    lanes = power_of_two(channels)
    return dict(C=channels, LANES=lanes, ROWS=max(2048 // lanes, 1), num_warps=min(max(lanes // 512, 4), 16))
