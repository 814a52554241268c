"""Fused attention as a PyTorch operator, which `torch.compile` can place in its graphs."""

from typing import Any

import torch
from torch import Tensor

from swin_dense.errors import UserError
from swin_dense.fast.choose import attention_obstacle
from swin_dense.fast.cuda.attention import attend, attend_backward, empty_outputs
from swin_dense.ops.modes import computing_dtype


def window_attention(qkv: Tensor, bias: Tensor, table: Tensor, window_size: int, shift: int) -> Tensor:
    """`attend(partition(qkv) + bias)` and `unpartition` in one pass over the grid.

    Args:
        qkv: (B, H, W, 3C), from a linear layer without its bias.
        bias: (3C,), that layer's bias. It is all that a padded token holds.
        table: ((2 * window_size - 1)^2, heads), the relative position bias.

    Returns:
        (B, H, W, C).
    """
    return _forward(qkv, bias, table, window_size, shift)[0]


@torch.library.custom_op('swin_dense::window_attention', mutates_args=())
def _forward(qkv: Tensor, bias: Tensor, table: Tensor, size: int, shift: int) -> tuple[Tensor, Tensor]:
    _check(qkv, bias, table, size, shift)
    return attend(qkv.contiguous(), bias.contiguous(), table.T.contiguous(), size, shift)


@torch.library.custom_op('swin_dense::window_attention_backward', mutates_args=())
def _backward(
    qkv: Tensor, bias: Tensor, table: Tensor, output: Tensor, log_sums: Tensor, d_output: Tensor, size: int, shift: int
) -> tuple[Tensor, Tensor, Tensor]:
    qkv, bias, rows, d_output = (x.contiguous() for x in (qkv, bias, table.T, d_output))
    d_qkv, d_bias, d_table = attend_backward(qkv, bias, rows, output, log_sums, d_output, size, shift)
    return d_qkv, d_bias.to(bias.dtype), table.new_empty(table.shape).copy_(d_table)


def _check(qkv: Tensor, bias: Tensor, table: Tensor, size: int, shift: int) -> None:
    """A kernel has no bounds checks of its own."""
    fits = qkv.ndim == 4 and table.ndim == 2 and bias.shape == qkv.shape[3:] and 0 <= shift < size
    if not fits or len(table) != (2 * size - 1) ** 2 or len(bias) % (3 * table.shape[1]):
        shapes = ', '.join(str(tuple(x.shape)) for x in (qkv, bias, table))
        raise UserError(f'qkv, bias and table of shapes {shapes} do not fit window {size}, shift {shift}.')
    if not qkv.device == bias.device == table.device:
        raise UserError(f'qkv is on {qkv.device}, bias on {bias.device} and table on {table.device}.')
    if reason := attention_obstacle(qkv.device, qkv.dtype, size, len(bias) // (3 * table.shape[1])):
        raise UserError(f'Cannot run fused window attention: {reason}.')


@_forward.register_fake
def _empty_outputs(qkv: Tensor, bias: Tensor, table: Tensor, size: int, shift: int) -> tuple[Tensor, Tensor]:
    return empty_outputs(qkv, table.shape[1], int(size))


@_backward.register_fake
def _empty_gradients(qkv: Tensor, bias: Tensor, table: Tensor, *others: Any) -> tuple[Tensor, ...]:
    return tuple(x.new_empty(x.shape) for x in (qkv, bias, table))


def _save(ctx: Any, inputs: tuple, output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:3], *output)
    ctx.mark_non_differentiable(output[1])
    ctx.geometry = inputs[3:]


def _differentiate(ctx: Any, d_output: Tensor, d_log_sums: Tensor) -> tuple:
    return *_backward(*ctx.saved_tensors, d_output, *ctx.geometry), None, None


def _autocast(qkv: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    """`register_autocast` would fix one 16-bit type for good, and round the table and its gradient to it."""
    qkv = qkv.to(computing_dtype(qkv))
    with torch.autocast(qkv.device.type, enabled=False):
        return _forward(qkv, *others)


_forward.register_autograd(_differentiate, setup_context=_save)
_LIBRARY = torch.library.Library('swin_dense', 'FRAGMENT')
_LIBRARY.impl('window_attention', _autocast, 'AutocastCPU')
_LIBRARY.impl('window_attention', _autocast, 'AutocastCUDA')
