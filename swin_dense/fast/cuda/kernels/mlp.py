"""GELU(x @ first.T + bias), for `count` tokens of C channels and a layer that is WIDE.

A program makes ROWS x COLUMNS of the result, STEP channels at a time. With a STEP of 0 the caller has
multiplied already, and passes the products in place of `x` and `d_output`.
"""

import triton
import triton.language as tl

from swin_dense.fast.cuda.kernels.dot import dot


@triton.jit
def _assignment(WIDE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """Neighbouring programs read the same tokens."""
    across: tl.constexpr = (WIDE + COLUMNS - 1) // COLUMNS
    band = tl.program_id(0) // across
    rows = band.to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    return band, rows, tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)[None, :]


@triton.jit
def _product(
    left, right, rows, columns, count, DOWN: tl.constexpr, ACROSS: tl.constexpr,
    C: tl.constexpr, WIDE: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """A tile of (count, C) `left` times (C, WIDE) `right`, whose strides are DOWN and ACROSS."""
    if STEP == 0:
        total = tl.load(left + rows * WIDE + columns, (rows < count) & (columns < WIDE), 0.0).to(tl.float32)
    else:
        total, lanes = tl.full([rows.shape[0], columns.shape[1]], 0, tl.float32), tl.arange(0, STEP)
        left, right = left + rows * C + lanes[None, :], right + lanes[:, None] * DOWN + columns * ACROSS
        for first in range(0, C, STEP):
            tokens = tl.load(left + first, (rows < count) & (lanes[None, :] < C - first), 0.0)
            weights = tl.load(right + first * DOWN, (lanes[:, None] < C - first) & (columns < WIDE), 0.0)
            total = dot(tokens, weights, total)
    return total


@triton.jit
def _sums(x, first, bias, rows, columns, count, C: tl.constexpr, WIDE: tl.constexpr, STEP: tl.constexpr):
    lanes = tl.broadcast_to(columns, [rows.shape[0], columns.shape[1]]) if STEP == 0 else columns  # as in `norm`
    return _product(x, first, rows, columns, count, 1, C, C, WIDE, STEP) + tl.load(bias + lanes, lanes < WIDE, 0.0)


@triton.jit
def _normal(x):
    """The normal distribution and its density, to 1e-7: formula 26.2.17 of Abramowitz and Stegun.

    It takes half the instructions of `erf`, and the density comes with it.
    """
    density, t = 0.3989422804 * tl.exp2(-0.7213475204 * x * x), 1 / (1 + 0.2316419 * tl.abs(x))
    tail = density * t * (0.319381530 + t * (-0.356563782 + t * (1.781477937 + t * (-1.821255978 + t * 1.330274429))))
    return tl.where(x > 0, 1 - tail, tail), density


@triton.jit(do_not_specialize=['count'])
def forward(
    x, first, bias, hidden, count,
    C: tl.constexpr, WIDE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    _, rows, columns = _assignment(WIDE, ROWS, COLUMNS)
    sums = _sums(x, first, bias, rows, columns, count, C, WIDE, STEP)
    tl.store(hidden + rows * WIDE + columns, sums * _normal(sums)[0], (rows < count) & (columns < WIDE))


@triton.jit(do_not_specialize=['count'])
def backward(
    x, first, bias, hidden, second, d_output, d_sums, d_bias, count,
    C: tl.constexpr, WIDE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """`hidden` once more, the gradient before GELU, and that gradient's sum over each band of rows."""
    band, rows, columns = _assignment(WIDE, ROWS, COLUMNS)
    places, inside = rows * WIDE + columns, (rows < count) & (columns < WIDE)
    sums = _sums(x, first, bias, rows, columns, count, C, WIDE, STEP)
    share, density = _normal(sums)
    tl.store(hidden + places, sums * share, inside)
    grads = (share + sums * density) * _product(d_output, second, rows, columns, count, WIDE, 1, C, WIDE, STEP)
    tl.store(d_sums + places, grads, inside)
    tl.store(d_bias + band * WIDE + columns, tl.sum(grads, 0)[None, :], columns < WIDE)
