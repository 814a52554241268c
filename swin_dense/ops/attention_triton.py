"""Fused shifted-window attention as a PyTorch operator. Triton is imported when it first runs."""

import os
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from swin_dense.errors import UserError

LARGEST_WINDOW = 12
WIDEST_HEAD = 64
_HAS_TRITON = find_spec('triton') is not None
# Eight for each multiprocessor of an H100. More would only lengthen the partial sums of the bias's gradient.
_BACKWARD_PROGRAMS = 1056


def obstacle(device: torch.device, dtype: torch.dtype, window_size: int, head_width: int) -> str | None:
    """Why the kernel cannot run, or None if it can."""
    if window_size > LARGEST_WINDOW:
        return f'the kernel covers windows up to {LARGEST_WINDOW}, not {window_size}'
    if head_width > WIDEST_HEAD:
        return f'the kernel covers heads up to {WIDEST_HEAD} wide, not {head_width}'
    if dtype not in (torch.float32, torch.float16, torch.bfloat16):
        return f'the kernel covers float32, float16 and bfloat16, not {dtype}'
    if not _HAS_TRITON:
        return 'Triton is not installed (pip install triton)'
    if os.environ.get('TRITON_INTERPRET') == '1' and device.type in ('cpu', 'cuda'):
        return "Triton's interpreter cannot compute in bfloat16" if dtype == torch.bfloat16 else None
    if device.type != 'cuda' or torch.version.hip:
        return 'the kernel needs an NVIDIA GPU, or TRITON_INTERPRET=1 set before Python starts'
    if torch.cuda.get_device_capability(device)[0] < 8:
        return 'the kernel needs a GPU of compute capability 8.0 or later'
    return None


def computing_dtype(x: Tensor) -> torch.dtype:
    """The type that a matrix product of `x` would have."""
    device = x.device.type
    narrowed = device in ('cpu', 'cuda') and torch.is_autocast_enabled(device) and x.dtype != torch.float64
    return torch.get_autocast_dtype(device) if narrowed else x.dtype


def window_attention(qkv: Tensor, padding: Tensor, table: Tensor, window_size: int, shift: int) -> Tensor:
    """`partition`, `attend` and `unpartition` in one pass over the grid.

    Args:
        qkv: (B, H, W, 3C).
        padding: (3C,), what a padded token holds: the bias of the layer that made `qkv`.
        table: ((2 * window_size - 1)^2, heads), the relative position bias.

    Returns:
        (B, H, W, C).
    """
    return _forward(qkv, padding, table, window_size, shift)[0]


@torch.library.custom_op('swin_dense::window_attention', mutates_args=())
def _forward(qkv: Tensor, padding: Tensor, table: Tensor, window_size: int, shift: int) -> tuple[Tensor, Tensor]:
    _check(qkv, padding, table, window_size, shift)
    output, log_sums = _empty_outputs(qkv, padding, table, window_size, shift)
    arguments = (*_packed(qkv, padding, table), output, log_sums, *qkv.shape[1:3], shift)
    _launch('forward', _count_windows(qkv, window_size), arguments, _constants(qkv, table, window_size))
    return output, log_sums


@torch.library.custom_op('swin_dense::window_attention_backward', mutates_args=())
def _backward(
    qkv: Tensor,
    padding: Tensor,
    table: Tensor,
    output: Tensor,
    log_sums: Tensor,
    d_output: Tensor,
    size: int,
    shift: int,
) -> tuple[Tensor, Tensor, Tensor]:
    constants, count, heads = _constants(qkv, table, size), _count_windows(qkv, size), table.shape[1]
    tiles = -(-(size**2) // constants['TILE'])
    groups = min(count, max(_BACKWARD_PROGRAMS // (heads * tiles), 1))
    inputs, geometry = _packed(qkv, padding, table), (*qkv.shape[1:3], shift)
    d_qkv, deltas = qkv.new_empty(qkv.shape), torch.empty_like(log_sums)
    d_padding = log_sums.new_zeros(groups * tiles, len(padding))
    d_bias = log_sums.new_zeros(groups, heads * size**2, size**2)
    common = (log_sums, d_output.contiguous(), deltas, d_qkv)
    if tiles > 1:
        _launch('backward_queries', count, (*inputs, output, *common, *geometry), constants)
    _launch('backward_keys', groups, (*inputs, *common, d_padding, d_bias, count, groups, *geometry), constants)
    # With the keys in reverse order, the pairs that share a row of the table are those that `fold` adds up.
    d_table = F.fold(d_bias.sum(0).view(heads, size**2, -1).flip(1).flatten(0, 1), 2 * size - 1, size).flatten(1).T
    return d_qkv, d_padding.sum(0).to(padding.dtype), table.new_empty(table.shape).copy_(d_table)


def _check(qkv: Tensor, padding: Tensor, table: Tensor, window_size: int, shift: int) -> None:
    """A kernel has no bounds checks of its own."""
    fits = qkv.ndim == 4 and table.ndim == 2 and padding.shape == qkv.shape[3:] and 0 <= shift < window_size
    if not fits or len(table) != (2 * window_size - 1) ** 2 or len(padding) % (3 * table.shape[1]):
        shapes = ', '.join(str(tuple(x.shape)) for x in (qkv, padding, table))
        raise UserError(f'qkv, padding and table of shapes {shapes} do not fit window {window_size}, shift {shift}.')
    if not qkv.device == padding.device == table.device:
        raise UserError(f'qkv is on {qkv.device}, padding on {padding.device} and table on {table.device}.')
    if reason := obstacle(qkv.device, qkv.dtype, window_size, len(padding) // (3 * table.shape[1])):
        raise UserError(f'Cannot run fused window attention: {reason}.')


def _packed(qkv: Tensor, padding: Tensor, table: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Transposed, one head's table takes a few cache lines instead of one for each entry."""
    return qkv.contiguous(), padding.contiguous(), table.T.contiguous().float()


def _count_windows(qkv: Tensor, window_size: int) -> int:
    batch, height, width, _ = qkv.shape
    return batch * -(-height // window_size) * -(-width // window_size)


def _constants(qkv: Tensor, table: Tensor, window_size: int) -> dict[str, int]:
    """All that a kernel is compiled for. The image's size has no part in it."""
    heads = table.shape[1]
    depth = qkv.shape[3] // (3 * heads)
    lanes, slots = (max(1 << (n - 1).bit_length(), 16) for n in (depth, window_size**2))
    # True float32 products do not run on the tensor cores, and hold their operands in registers.
    largest, warps = (32, 8) if qkv.dtype == torch.float32 else (64, 4)
    tile, step = (slots, slots) if slots <= largest else (largest, 16 if lanes == 64 else 32)
    shapes = dict(HEADS=heads, DEPTH=depth, LANES=lanes, SIZE=window_size, TILE=tile, STEP=step)
    return shapes | dict(num_warps=warps, num_stages=1)


def _launch(name: str, windows: int, arguments: tuple, constants: dict[str, int]) -> None:
    from swin_dense.ops import attention_kernels

    programs = windows * constants['HEADS'] * -(-(constants['SIZE'] ** 2) // constants['TILE'])
    with torch.cuda.device_of(arguments[0]):  # Triton launches on the current device, wherever the tensors are.
        getattr(attention_kernels, name)[programs,](*arguments, **constants)


@_forward.register_fake
def _empty_outputs(qkv: Tensor, padding: Tensor, table: Tensor, window_size: int, shift: int) -> tuple[Tensor, Tensor]:
    grid = qkv.shape[:3]
    return qkv.new_empty(*grid, qkv.shape[3] // 3), qkv.new_empty(*grid, table.shape[1], dtype=torch.float32)


@_backward.register_fake
def _empty_gradients(qkv: Tensor, padding: Tensor, table: Tensor, *others: Any) -> tuple[Tensor, ...]:
    return tuple(x.new_empty(x.shape) for x in (qkv, padding, table))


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
