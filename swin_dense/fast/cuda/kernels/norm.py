"""total = x + keep_scale * (branch + offset), and LayerNorm of the total. A part whose pointer is None is left out.

A tile is ROWS of the `area` tokens of one image. A token has C channels, and LANES is the power of two that holds them.
"""

import triton
import triton.language as tl


@triton.jit
def _tile(index, area, C: tl.constexpr, LANES: tl.constexpr, ROWS: tl.constexpr):
    """A tile's image, its places in the grid, and which of them exist."""
    tiles = (area + ROWS - 1) // ROWS
    image, first = index // tiles, index % tiles * ROWS
    rows, lanes = tl.arange(0, ROWS)[:, None], tl.arange(0, LANES)[None, :]
    return image, (image.to(tl.int64) * area + first) * C + (rows * C + lanes), (first + rows < area) & (lanes < C)


@triton.jit
def _vector(start, C: tl.constexpr, LANES: tl.constexpr, ROWS: tl.constexpr):
    """Read once for each row. A single row would get a layout of its own, and pass through shared memory."""
    lanes = tl.broadcast_to(tl.arange(0, LANES)[None, :], [ROWS, LANES])
    return tl.load(start + lanes, lanes < C, 0.0).to(tl.float32)


@triton.jit
def _standardise(values, inside, eps, C: tl.constexpr):
    centred = tl.where(inside, values - tl.sum(values, 1)[:, None] / C, 0.0)
    scale = tl.rsqrt(tl.sum(centred * centred, 1) / C + eps)[:, None]
    return centred * scale, scale


@triton.jit(do_not_specialize=['tiles', 'area'])
def forward(
    x, branch, offset, keep_scale, gain, bias, total, normed, tiles, area, eps,
    C: tl.constexpr, LANES: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    image, places, inside = _tile(tl.program_id(0), area, C, LANES, ROWS)
    values = tl.load(x + places, inside, 0.0)
    if branch is not None:
        added = tl.load(branch + places, inside, 0.0) + _vector(offset, C, LANES, ROWS)
        if keep_scale is not None:
            added *= tl.load(keep_scale + image)
        values = (values + added).to(total.dtype.element_ty)
        tl.store(total + places, values, inside)
    if normed is not None:
        unit, _ = _standardise(values.to(tl.float32), inside, eps, C)
        tl.store(normed + places, unit * _vector(gain, C, LANES, ROWS) + _vector(bias, C, LANES, ROWS), inside)


@triton.jit(do_not_specialize=['tiles', 'area'])
def backward(
    d_x, d_branch, sums, total, keep_scale, gain, d_total, d_normed, tiles, area, eps,
    C: tl.constexpr, LANES: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """Each program sums the gradients of offset, gain and bias over its own tiles, into (programs, 3, C) `sums`."""
    d_offset, d_gain = tl.full([ROWS, LANES], 0, tl.float32), tl.full([ROWS, LANES], 0, tl.float32)
    d_bias = tl.full([ROWS, LANES], 0, tl.float32)
    index = tl.program_id(0)
    while index < tiles:
        image, places, inside = _tile(index, area, C, LANES, ROWS)
        grads = tl.full([ROWS, LANES], 0, tl.float32)
        if d_total is not None:
            grads = tl.load(d_total + places, inside, 0.0).to(tl.float32)
        if d_normed is not None:
            outer = tl.load(d_normed + places, inside, 0.0).to(tl.float32)
            unit, scale = _standardise(tl.load(total + places, inside, 0.0).to(tl.float32), inside, eps, C)
            d_gain, d_bias, inner = d_gain + outer * unit, d_bias + outer, outer * _vector(gain, C, LANES, ROWS)
            grads += (inner - (tl.sum(inner, 1)[:, None] + unit * tl.sum(inner * unit, 1)[:, None]) / C) * scale
        tl.store(d_x + places, grads, inside)
        if d_branch is not None:
            if keep_scale is not None:
                grads *= tl.load(keep_scale + image)
            tl.store(d_branch + places, grads, inside)
            d_offset += grads
        index += tl.num_programs(0)
    lanes = tl.arange(0, LANES)
    sums += tl.program_id(0) * 3 * C + lanes
    tl.store(sums, tl.sum(d_offset, 0), lanes < C)
    tl.store(sums + C, tl.sum(d_gain, 0), lanes < C)
    tl.store(sums + 2 * C, tl.sum(d_bias, 0), lanes < C)
