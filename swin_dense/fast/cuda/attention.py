"""Fused shifted-window attention, from a (B, H, W, 3C) grid to a (B, H, W, C) one."""

from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

from swin_dense.fast.cuda.launch import launch, power_of_two
from swin_dense.fast.cuda.mlp import weight_gradient


def attend(qkv: Tensor, bias: Tensor, table: Tensor, size: int, shift: int) -> tuple[Tensor, Tensor]:
    """The output and the softmaxes' denominators. All are contiguous, and `table` has a row for each head."""
    output, log_sums = empty_outputs(qkv, table.shape[0], size)
    _launch('forward', (qkv, bias, table, output, log_sums), size, shift)
    return output, log_sums


def empty_outputs(qkv: Tensor, heads: int, size: int) -> tuple[Tensor, Tensor]:
    *grid, channels = qkv.shape
    count, _, tiles, constants = _plan('forward', qkv, heads, size)
    log_sums = qkv.new_empty(count, heads, tiles * constants['TILE'], dtype=torch.float32)
    return qkv.new_empty(*grid, channels // 3), log_sums


def attend_backward(
    qkv: Tensor, bias: Tensor, table: Tensor, output: Tensor, log_sums: Tensor, d_output: Tensor, size: int, shift: int
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of `qkv`, `bias` and `table.T`. The last two are float32."""
    heads, channels = table.shape[0], qkv.shape[3]
    _, groups, tiles, _ = _plan('backward_keys', qkv, heads, size)
    d_qkv, deltas = torch.empty_like(qkv), torch.empty_like(log_sums) if tiles > 1 else None
    sums = log_sums.new_zeros(groups, heads * size**4 + tiles * channels)
    for name in ['backward_queries'] * (tiles > 1) + ['backward_keys']:
        _launch(name, (qkv, bias, table, output, log_sums, d_output, deltas, d_qkv, sums), size, shift)
    d_logits, d_bias = sums.sum(0).split([heads * size**4, tiles * channels])
    d_table = F.fold(d_logits.view(-1, size**2), 2 * size - 1, size).view(heads, -1).T
    return d_qkv, d_bias.view(tiles, -1).sum(0) if tiles > 1 else d_bias.clone(), d_table


class AttentionBranch(torch.autograd.Function):
    """Attention between its two linear layers, without the second one's bias."""

    @staticmethod
    def forward(
        ctx: Any, grid: Tensor, first: Tensor, bias: Tensor, table: Tensor, second: Tensor, size: int, shift: int
    ) -> Tensor:
        first, second, table = first.to(grid.dtype), second.to(grid.dtype), table.T.contiguous()
        qkv = F.linear(grid, first)
        mixed, log_sums = attend(qkv, bias, table, size, shift)
        ctx.save_for_backward(grid, first, second, qkv, bias, table, mixed, log_sums)
        ctx.geometry = size, shift
        return F.linear(mixed, second)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        grid, first, second, qkv, bias, table, mixed, log_sums = ctx.saved_tensors
        d_qkv, d_bias, d_table = attend_backward(qkv, bias, table, mixed, log_sums, gradient @ second, *ctx.geometry)
        d_first, d_second = weight_gradient(d_qkv, grid), weight_gradient(gradient, mixed)
        return d_qkv @ first, d_first, d_bias, d_table, d_second, None, None


def _launch(name: str, tensors: tuple[Any, ...], size: int, shift: int) -> None:
    qkv, heads = tensors[0], tensors[2].shape[0]
    count, groups, tiles, constants = _plan(name, qkv, heads, size)
    launch(f'attention.{name}', groups * heads * tiles, *tensors, heads, count, *qkv.shape[1:3], shift, **constants)


def _plan(name: str, qkv: Tensor, heads: int, size: int) -> tuple[int, int, int, dict[str, int]]:
    """The numbers of windows, of their groups and of tiles in each, and the kernel's constants."""
    batch, height, width, channels = qkv.shape
    constants = _constants(name, qkv.dtype, int(channels) // (3 * int(heads)), size)
    count = batch * ((height + size - 1) // size) * ((width + size - 1) // size)
    return count, -(-count // constants['WINDOWS']), constants['TILES'], constants


@cache
def _constants(name: str, dtype: torch.dtype, depth: int, size: int) -> dict[str, int]:
    """All that a kernel is compiled for. The three must agree in TILE, and the two backward ones in WINDOWS."""
    lanes, pitch = max(power_of_two(depth), 16), power_of_two(size)
    slots, roomy = max(pitch**2, 16), lanes * dtype.itemsize <= 64
    if slots <= (64 if roomy else 16):
        tile, step, windows = slots, slots, 4 if name == 'forward' else 8
    else:
        tile, step, windows = min(slots // 2, 64), 32 if roomy else 16, 1 if name == 'forward' else 4
    shapes = dict(DEPTH=depth, LANES=lanes, SIZE=size, PITCH=pitch, TILES=-(-size * pitch // tile), TILE=tile)
    return shapes | dict(STEP=step, WINDOWS=windows, num_warps=4, num_stages=2 if roomy else 1)
