"""Shifted-window attention. `ops.windows` defines the geometry.

A window is SIZE rows of PITCH slots. PITCH is a power of two, so that finding a slot's row takes no division, and the
slots past SIZE in a row are unused. The others hold a token of the (B, H, W) grid, or padding. A program owns TILE
slots of one head in each of WINDOWS windows, and visits a whole window STEP slots at a time. DEPTH is the width of a
head, and LANES is the power of two that holds it.

`qkv` comes without its bias, so padding is zero. The keys' bias adds the same to every logit of a softmax and drops
out, and the values' bias adds itself to the output. Logits are in bits, because a GPU's exponential is `exp2`.

With weights p = softmax(logits), the gradient of the logits is p * (dp - delta), where dp = d_mixed @ value.T and
delta = sum(p * dp) = sum(mixed * d_mixed). `log_sums` and `deltas` are (windows, heads, tiles * TILE).
"""

import math

import triton
import triton.language as tl

from swin_dense.fast.cuda.kernels.dot import dot
from swin_dense.ops import windows

BITS = tl.constexpr(math.log2(math.e))
MASKED = tl.constexpr(windows.MASKED * math.log2(math.e))
# Triton would otherwise compile again whenever one of these became 1 or a multiple of 16.
_VARYING = ['heads', 'count', 'height', 'width', 'shift']


@triton.jit
def _spread(number, like):
    """Triton 3.9's interpreter cannot use the comparison of two single numbers as a mask."""
    return like * 0 + number


@triton.jit
def _assignment(heads, TILES: tl.constexpr, TILE: tl.constexpr):
    """This program's group of windows, head and first slot. Neighbouring programs read neighbouring memory."""
    program = tl.program_id(0)
    return program // TILES // heads, program // TILES % heads, program % TILES * TILE


@triton.jit
def _slots(first, COUNT: tl.constexpr, PITCH: tl.constexpr):
    """The rows and columns of the slots from `first` on, which begins a row."""
    return first // PITCH + tl.arange(0, COUNT) // PITCH, tl.arange(0, COUNT) % PITCH


@triton.jit
def _corner(window, count, height, width, shift, SIZE: tl.constexpr):
    """Where a window starts and where it would wrap around, the grid's size, and its image's first token."""
    down, across = (height + SIZE - 1) // SIZE, (width + SIZE - 1) // SIZE
    top, left = window // across % down * SIZE + shift, window % across * SIZE + shift
    first = (window // (across * down)).to(tl.int64) * height * width
    # The last group may reach past the last window. Those get a grid without rows.
    return top, left, down * SIZE, across * SIZE, tl.where(window < count, height, 0), width, first


@triton.jit
def _locate(slots, corner, SIZE: tl.constexpr):
    """For each slot: its token's index in the flattened grid, and whether there is such a token."""
    top, left, bottom, right, height, width, first = corner
    row, column = top + slots[0], left + slots[1]
    row, column = tl.where(row >= bottom, row - bottom, row), tl.where(column >= right, column - right, column)
    return first + (row * width + column), (slots[0] < SIZE) & (slots[1] < SIZE) & (row < height) & (column < width)


@triton.jit
def _read(start, stride, place, DEPTH: tl.constexpr, LANES: tl.constexpr):
    lanes = tl.arange(0, LANES)[None, :]
    return tl.load(start + place[0][:, None] * stride + lanes, place[1][:, None] & (lanes < DEPTH), 0.0)


@triton.jit
def _write(start, stride, place, tile, DEPTH: tl.constexpr, LANES: tl.constexpr):
    lanes, tile = tl.arange(0, LANES)[None, :], tile.to(start.dtype.element_ty)
    tl.store(start + place[0][:, None] * stride + lanes, tile, place[1][:, None] & (lanes < DEPTH))


@triton.jit
def _vector(start, DEPTH: tl.constexpr, LANES: tl.constexpr):
    lanes = tl.arange(0, LANES)
    return tl.load(start + lanes, lanes < DEPTH, 0.0).to(tl.float32)[None, :]


@triton.jit
def _scaled(query, bias, DEPTH: tl.constexpr):
    return ((query + bias) * (DEPTH**-0.5 * BITS)).to(query.dtype)


@triton.jit
def _down(slots):
    return slots[0][:, None], slots[1][:, None]


@triton.jit
def _across(slots):
    return slots[0][None, :], slots[1][None, :]


@triton.jit
def _position(table, head, queries, keys, SIZE: tl.constexpr):
    """The position bias, for slots that go `_down` and `_across` in either order. Unused keys are shut out."""
    SIDE: tl.constexpr = 2 * SIZE - 1
    table += head * SIDE * SIDE + SIDE * SIDE // 2
    table += tl.minimum(queries[0], SIZE - 1) * SIDE + tl.minimum(queries[1], SIZE - 1)
    used = (keys[0] < SIZE) & (keys[1] < SIZE)
    return tl.load(table - keys[0] * SIDE - keys[1], used, float('-inf')).to(tl.float32) * BITS


@triton.jit
def _logits(left, right, position, left_slots, right_slots, corner, SIZE: tl.constexpr):
    logits, rows, columns = dot(left, tl.trans(right)) + position, corner[2] - corner[0], corner[3] - corner[1]
    if (rows < SIZE) | (columns < SIZE):  # Only these windows wrap around, after that many rows and columns.
        down, across = _down(left_slots), _across(right_slots)
        apart = ((down[0] < rows) != (across[0] < rows)) | ((down[1] < columns) != (across[1] < columns))
        logits += tl.where(apart, MASKED, 0.0)
    return logits


@triton.jit(do_not_specialize=_VARYING)
def forward(
    qkv, bias, table, output, log_sums, heads, count, height, width, shift,
    DEPTH: tl.constexpr, LANES: tl.constexpr, SIZE: tl.constexpr, PITCH: tl.constexpr,
    TILES: tl.constexpr, TILE: tl.constexpr, STEP: tl.constexpr, WINDOWS: tl.constexpr,
):  # fmt: skip
    """The output, by a running softmax, and the logarithm of each softmax's denominator."""
    group, head, start = _assignment(heads, TILES, TILE)
    C, qkv, bias, queries = heads * DEPTH, qkv + head * DEPTH, bias + head * DEPTH, _slots(start, TILE, PITCH)
    query_bias, value_bias = _vector(bias, DEPTH, LANES), _vector(bias + 2 * C, DEPTH, LANES)
    if TILES == 1:
        position = _position(table, head, _down(queries), _across(queries), SIZE)

    for index in range(WINDOWS):
        window = group * WINDOWS + index
        corner = _corner(window, count, height, width, shift, SIZE)
        place = _locate(queries, corner, SIZE)
        query = _scaled(_read(qkv, 3 * C, place, DEPTH, LANES), query_bias, DEPTH)
        peak, total = tl.full([TILE], float('-inf'), tl.float32), tl.full([TILE], 0, tl.float32)
        mixed = tl.full([TILE, LANES], 0, tl.float32)
        for first in range(0, SIZE * PITCH, STEP):
            keys = _slots(first, STEP, PITCH)
            key_place = _locate(keys, corner, SIZE)
            key = _read(qkv + C, 3 * C, key_place, DEPTH, LANES)
            value = _read(qkv + 2 * C, 3 * C, key_place, DEPTH, LANES)
            if TILES > 1:
                position = _position(table, head, _down(queries), _across(keys), SIZE)
            logits = _logits(query, key, position, queries, keys, corner, SIZE)
            new_peak = tl.maximum(peak, tl.max(logits, 1))
            weights, decay = tl.exp2(logits - new_peak[:, None]), tl.exp2(peak - new_peak)
            peak, total = new_peak, total * decay + tl.sum(weights, 1)
            mixed = dot(weights, value, mixed * decay[:, None] if TILES > 1 else None)
        _write(output + head * DEPTH, C, place, mixed * (1 / total)[:, None] + value_bias, DEPTH, LANES)
        # A slot without a token has no output. An infinite denominator gives it no weights in the backward pass.
        own = (window.to(tl.int64) * heads + head) * (TILES * TILE) + start + tl.arange(0, TILE)
        tl.store(log_sums + own, tl.where(place[1], peak + tl.log2(total), float('inf')), _spread(window, own) < count)


@triton.jit
def _sums(sums, group, head, heads, DEPTH: tl.constexpr, SIZE: tl.constexpr, TILES: tl.constexpr):
    """Its places in its group's sums: (heads, keys, queries) for the logits, then (tiles, 3C) for the bias."""
    PAIRS: tl.constexpr = SIZE * SIZE * SIZE * SIZE
    sums += group.to(tl.int64) * heads * (PAIRS + TILES * 3 * DEPTH)
    return sums + head * PAIRS, sums + heads * PAIRS + (tl.program_id(0) % TILES * 3 * heads + head) * DEPTH


@triton.jit
def _write_vector(start, vector, DEPTH: tl.constexpr, LANES: tl.constexpr):
    tl.store(start + tl.arange(0, LANES), vector, tl.arange(0, LANES) < DEPTH)


@triton.jit(do_not_specialize=_VARYING)
def backward_queries(
    qkv, bias, table, output, log_sums, d_output, deltas, d_qkv, sums, heads, count, height, width, shift,
    DEPTH: tl.constexpr, LANES: tl.constexpr, SIZE: tl.constexpr, PITCH: tl.constexpr,
    TILES: tl.constexpr, TILE: tl.constexpr, STEP: tl.constexpr, WINDOWS: tl.constexpr,
):  # fmt: skip
    """The deltas, and the gradients of the queries and their bias, for windows of more than one tile."""
    group, head, start = _assignment(heads, TILES, TILE)
    C, qkv, bias, queries = heads * DEPTH, qkv + head * DEPTH, bias + head * DEPTH, _slots(start, TILE, PITCH)
    query_bias, value_bias = _vector(bias, DEPTH, LANES), _vector(bias + 2 * C, DEPTH, LANES)
    d_query_bias = tl.full([LANES], 0, tl.float32)

    for index in range(WINDOWS):
        window = group * WINDOWS + index
        corner = _corner(window, count, height, width, shift, SIZE)
        place = _locate(queries, corner, SIZE)
        query = _scaled(_read(qkv, 3 * C, place, DEPTH, LANES), query_bias, DEPTH)
        d_mixed = _read(d_output + head * DEPTH, C, place, DEPTH, LANES)
        delta = tl.sum((_read(output + head * DEPTH, C, place, DEPTH, LANES) - value_bias) * d_mixed, 1)
        own = (window.to(tl.int64) * heads + head) * (TILES * TILE) + start + tl.arange(0, TILE)
        tl.store(deltas + own, delta, _spread(window, own) < count)
        log_sum = tl.load(log_sums + own, _spread(window, own) < count, float('inf'))
        d_query = tl.full([TILE, LANES], 0, tl.float32)
        for first in range(0, SIZE * PITCH, STEP):
            keys = _slots(first, STEP, PITCH)
            key_place = _locate(keys, corner, SIZE)
            key = _read(qkv + C, 3 * C, key_place, DEPTH, LANES)
            value = _read(qkv + 2 * C, 3 * C, key_place, DEPTH, LANES)
            position = _position(table, head, _down(queries), _across(keys), SIZE)
            weights = tl.exp2(_logits(query, key, position, queries, keys, corner, SIZE) - log_sum[:, None])
            d_query = dot(weights * (dot(d_mixed, tl.trans(value)) - delta[:, None]), key, d_query)
        d_query *= DEPTH**-0.5
        _write(d_qkv + head * DEPTH, 3 * C, place, d_query, DEPTH, LANES)
        d_query_bias += tl.sum(d_query, 0)
    _write_vector(_sums(sums, group, head, heads, DEPTH, SIZE, TILES)[1], d_query_bias, DEPTH, LANES)


@triton.jit
def _pairs(keys, queries, SIZE: tl.constexpr):
    """Places in a head's sums. With the keys reversed, those that share a row of the table are what `F.fold` adds."""
    keys, queries = _down(keys), _across(queries)
    used = (keys[0] < SIZE) & (keys[1] < SIZE) & (queries[0] < SIZE) & (queries[1] < SIZE)
    return (SIZE * SIZE - 1 - keys[0] * SIZE - keys[1]) * (SIZE * SIZE) + queries[0] * SIZE + queries[1], used


@triton.jit(do_not_specialize=_VARYING)
def backward_keys(
    qkv, bias, table, output, log_sums, d_output, deltas, d_qkv, sums, heads, count, height, width, shift,
    DEPTH: tl.constexpr, LANES: tl.constexpr, SIZE: tl.constexpr, PITCH: tl.constexpr,
    TILES: tl.constexpr, TILE: tl.constexpr, STEP: tl.constexpr, WINDOWS: tl.constexpr,
):  # fmt: skip
    """The gradients of keys, values and logits, and those of the queries if a window is one tile.

    All windows share the biases, so atomic adds to their gradients would queue at a few hundred addresses, in an order
    that changes from run to run. Instead each group of windows has its own row of `sums`. Matrices are keys x queries.
    """
    group, head, start = _assignment(heads, TILES, TILE)
    C, qkv, d_qkv, keys = heads * DEPTH, qkv + head * DEPTH, d_qkv + head * DEPTH, _slots(start, TILE, PITCH)
    d_position, d_bias = _sums(sums, group, head, heads, DEPTH, SIZE, TILES)
    query_bias = _vector(bias + head * DEPTH, DEPTH, LANES)
    d_query_bias, d_value_bias = tl.full([LANES], 0, tl.float32), tl.full([LANES], 0, tl.float32)
    if TILES == 1:
        position = _position(table, head, _across(keys), _down(keys), SIZE)
        d_logits_sum = tl.full([TILE, TILE], 0, tl.float32)

    for index in range(WINDOWS):
        window = group * WINDOWS + index
        corner = _corner(window, count, height, width, shift, SIZE)
        key_place = _locate(keys, corner, SIZE)
        key, value = _read(qkv + C, 3 * C, key_place, DEPTH, LANES), _read(qkv + 2 * C, 3 * C, key_place, DEPTH, LANES)
        d_key, d_value = tl.full([TILE, LANES], 0, tl.float32), tl.full([TILE, LANES], 0, tl.float32)
        for first in range(0, SIZE * PITCH, STEP):
            queries = _slots(first, STEP, PITCH)
            place = _locate(queries, corner, SIZE)
            query = _scaled(_read(qkv, 3 * C, place, DEPTH, LANES), query_bias, DEPTH)
            d_mixed = _read(d_output + head * DEPTH, C, place, DEPTH, LANES)
            if TILES > 1:
                position = _position(table, head, _across(queries), _down(keys), SIZE)
            own = (window.to(tl.int64) * heads + head) * (TILES * TILE) + first + tl.arange(0, STEP)
            log_sum = tl.load(log_sums + own, _spread(window, own) < count, float('inf'))
            weights = tl.exp2(_logits(key, query, position, keys, queries, corner, SIZE) - log_sum[None, :])
            d_value = dot(weights, d_mixed, d_value)
            d_weights = dot(value, tl.trans(d_mixed))
            delta = (
                tl.sum(weights * d_weights, 0)
                if TILES == 1
                else tl.load(deltas + own, _spread(window, own) < count, 0.0)
            )
            d_logits = weights * (d_weights - delta[None, :])
            d_key = dot(d_logits, query, d_key)
            if TILES == 1:
                d_logits_sum += d_logits
                d_query = dot(tl.trans(d_logits.to(key.dtype)), key) * DEPTH**-0.5
                _write(d_qkv, 3 * C, place, d_query, DEPTH, LANES)
                d_query_bias += tl.sum(d_query, 0)
            else:
                # Too many sums for registers. No other program adds here: an atomic just saves waiting for a load.
                pairs, used = _pairs(keys, queries, SIZE)
                tl.atomic_add(d_position + pairs, d_logits, used, sem='relaxed')
        _write(d_qkv + C, 3 * C, key_place, d_key * (1 / BITS), DEPTH, LANES)
        _write(d_qkv + 2 * C, 3 * C, key_place, d_value, DEPTH, LANES)
        d_value_bias += tl.sum(d_value, 0)

    _write_vector(d_bias + 2 * C, d_value_bias, DEPTH, LANES)
    if TILES == 1:
        _write_vector(d_bias, d_query_bias, DEPTH, LANES)
        pairs, used = _pairs(keys, keys, SIZE)
        tl.store(d_position + pairs, d_logits_sum, used)
