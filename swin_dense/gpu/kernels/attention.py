"""Shifted-window attention. `ops.windows` defines the geometry.

A window has SIZE x SIZE slots. A slot holds a token of the (B, H, W) grid, or padding. A program owns TILE slots of one
head in each of WINDOWS windows, and visits a whole window STEP slots at a time. DEPTH is the width of a head, and LANES
is the power of two that holds it.

`qkv` comes without its bias, so padding is zero. The keys' bias adds the same to every logit of a softmax and drops
out, and the values' bias adds itself to the output. Logits are in bits, because a GPU's exponential is `exp2`.

With weights p = softmax(logits), the gradient of the logits is p * (dp - delta), where dp = d_mixed @ value.T and
delta = sum(p * dp) = sum(mixed * d_mixed).
"""

import math

import triton
import triton.language as tl

from swin_dense.gpu.kernels.dot import dot
from swin_dense.ops import windows

BITS = tl.constexpr(math.log2(math.e))
MASKED = tl.constexpr(windows.MASKED * math.log2(math.e))
# Triton would otherwise compile again whenever one of these became 1 or a multiple of 16.
_VARYING = ['heads', 'count', 'height', 'width', 'shift']


@triton.jit
def _assignment(heads, SIZE: tl.constexpr, TILE: tl.constexpr):
    """This program's group of windows, head and slots. Neighbouring programs read neighbouring memory."""
    program, tiles = tl.program_id(0), (SIZE * SIZE + TILE - 1) // TILE
    return program // tiles // heads, program // tiles % heads, program % tiles * TILE + tl.arange(0, TILE)


@triton.jit
def _corner(window, count, height, width, shift, SIZE: tl.constexpr):
    """A window's first row and column, and its image's first token. Past the last window there are no rows."""
    down, across = (height + SIZE - 1) // SIZE, (width + SIZE - 1) // SIZE
    top, left = window // across % down * SIZE + shift, window % across * SIZE + shift
    first = (window // (across * down)).to(tl.int64) * height * width
    return top, left, down * SIZE, across * SIZE, tl.where(window < count, height, 0), width, first


@triton.jit
def _locate(slots, corner, SIZE: tl.constexpr):
    """For each slot: its token's index in the flattened grid, whether there is such a token, and its region."""
    top, left, bottom, right, height, width, first = corner
    row, column = top + slots // SIZE, left + slots % SIZE
    regions = 2 * (row >= bottom).to(tl.int32) + (column >= right).to(tl.int32)
    row, column = tl.where(row >= bottom, row - bottom, row), tl.where(column >= right, column - right, column)
    return first + (row * width + column), (slots < SIZE * SIZE) & (row < height) & (column < width), regions


@triton.jit
def _read(start, offsets, real, DEPTH: tl.constexpr, LANES: tl.constexpr):
    lanes = tl.arange(0, LANES)[None, :]
    return tl.load(start + offsets[:, None] + lanes, real[:, None] & (lanes < DEPTH), 0.0)


@triton.jit
def _write(start, offsets, real, tile, DEPTH: tl.constexpr, LANES: tl.constexpr):
    lanes = tl.arange(0, LANES)[None, :]
    tl.store(start + offsets[:, None] + lanes, tile.to(start.dtype.element_ty), real[:, None] & (lanes < DEPTH))


@triton.jit
def _vector(start, DEPTH: tl.constexpr, LANES: tl.constexpr):
    lanes = tl.arange(0, LANES)[None, :]
    return tl.load(start + lanes, lanes < DEPTH, 0.0).to(tl.float32)


@triton.jit
def _scaled(query, bias, DEPTH: tl.constexpr):
    return ((query + bias) * (DEPTH**-0.5 * BITS)).to(query.dtype)


@triton.jit
def _position(table, head, queries, keys, SIZE: tl.constexpr):
    """The position bias for a row and a column of slots, in either order. Keys past the window's end are shut out."""
    query, key = tl.minimum(queries, SIZE * SIZE - 1), tl.minimum(keys, SIZE * SIZE - 1)
    index = (query + query // SIZE * (SIZE - 1) + 2 * SIZE * (SIZE - 1)) - (key + key // SIZE * (SIZE - 1))
    bias = tl.load(table + head * (2 * SIZE - 1) * (2 * SIZE - 1) + index).to(tl.float32)
    return tl.where(keys < SIZE * SIZE, bias * BITS, float('-inf'))


@triton.jit
def _logits(rows, columns, position, row_regions, column_regions, corner, SIZE: tl.constexpr):
    logits = dot(rows, tl.trans(columns)) + position
    if (corner[0] + SIZE > corner[2]) | (corner[1] + SIZE > corner[3]):  # Only these windows wrap around.
        logits += tl.where(row_regions[:, None] != column_regions[None, :], MASKED, 0.0)
    return logits


@triton.jit(do_not_specialize=_VARYING)
def forward(
    qkv, bias, table, output, log_sums, heads, count, height, width, shift,
    DEPTH: tl.constexpr, LANES: tl.constexpr, SIZE: tl.constexpr,
    TILE: tl.constexpr, STEP: tl.constexpr, WINDOWS: tl.constexpr,
):  # fmt: skip
    """The output, by a running softmax, and the logarithm of each softmax's denominator."""
    N: tl.constexpr = SIZE * SIZE
    group, head, queries = _assignment(heads, SIZE, TILE)
    C, qkv, bias = heads * DEPTH, qkv + head * DEPTH, bias + head * DEPTH
    query_bias, value_bias = _vector(bias, DEPTH, LANES), _vector(bias + 2 * C, DEPTH, LANES)
    if N <= STEP:
        position = _position(table, head, queries[:, None], tl.arange(0, STEP)[None, :], SIZE)

    for index in range(WINDOWS):
        corner = _corner(group * WINDOWS + index, count, height, width, shift, SIZE)
        tokens, real, regions = _locate(queries, corner, SIZE)
        query = _scaled(_read(qkv, tokens * (3 * C), real, DEPTH, LANES), query_bias, DEPTH)
        peak, total = tl.full([TILE], float('-inf'), tl.float32), tl.full([TILE], 0, tl.float32)
        mixed = tl.full([TILE, LANES], 0, tl.float32)
        for first in range(0, N, STEP):
            keys = first + tl.arange(0, STEP)
            key_tokens, key_real, key_regions = _locate(keys, corner, SIZE)
            key = _read(qkv + C, key_tokens * (3 * C), key_real, DEPTH, LANES)
            value = _read(qkv + 2 * C, key_tokens * (3 * C), key_real, DEPTH, LANES)
            if N > STEP:
                position = _position(table, head, queries[:, None], keys[None, :], SIZE)
            logits = _logits(query, key, position, regions, key_regions, corner, SIZE)
            new_peak = tl.maximum(peak, tl.max(logits, 1))
            weights, decay = tl.exp2(logits - new_peak[:, None]), tl.exp2(peak - new_peak)
            peak, total = new_peak, total * decay + tl.sum(weights, 1)
            mixed = dot(weights, value, mixed * decay[:, None] if N > STEP else None)
        _write(output + head * DEPTH, tokens * C, real, mixed * (1 / total)[:, None] + value_bias, DEPTH, LANES)
        tl.store(log_sums + tokens * heads + head, peak + tl.log2(total), real)


@triton.jit(do_not_specialize=_VARYING)
def backward_queries(
    qkv, bias, table, output, log_sums, d_output, deltas, d_qkv, sums, heads, count, height, width, shift,
    DEPTH: tl.constexpr, LANES: tl.constexpr, SIZE: tl.constexpr,
    TILE: tl.constexpr, STEP: tl.constexpr, WINDOWS: tl.constexpr,
):  # fmt: skip
    """The deltas, and the gradients of the queries and their bias, for windows of more than one tile."""
    group, head, queries = _assignment(heads, SIZE, TILE)
    C, qkv, bias = heads * DEPTH, qkv + head * DEPTH, bias + head * DEPTH
    query_bias, value_bias = _vector(bias, DEPTH, LANES), _vector(bias + 2 * C, DEPTH, LANES)
    d_query_bias = tl.full([LANES], 0, tl.float32)

    for index in range(WINDOWS):
        corner = _corner(group * WINDOWS + index, count, height, width, shift, SIZE)
        tokens, real, regions = _locate(queries, corner, SIZE)
        query = _scaled(_read(qkv, tokens * (3 * C), real, DEPTH, LANES), query_bias, DEPTH)
        d_mixed = _read(d_output + head * DEPTH, tokens * C, real, DEPTH, LANES)
        delta = tl.sum((_read(output + head * DEPTH, tokens * C, real, DEPTH, LANES) - value_bias) * d_mixed, 1)
        tl.store(deltas + tokens * heads + head, delta, real)
        log_sum = tl.load(log_sums + tokens * heads + head, real, float('inf'))
        d_query = tl.full([TILE, LANES], 0, tl.float32)
        for first in range(0, SIZE * SIZE, STEP):
            keys = first + tl.arange(0, STEP)
            key_tokens, key_real, key_regions = _locate(keys, corner, SIZE)
            key = _read(qkv + C, key_tokens * (3 * C), key_real, DEPTH, LANES)
            value = _read(qkv + 2 * C, key_tokens * (3 * C), key_real, DEPTH, LANES)
            position = _position(table, head, queries[:, None], keys[None, :], SIZE)
            weights = tl.exp2(_logits(query, key, position, regions, key_regions, corner, SIZE) - log_sum[:, None])
            d_query = dot(weights * (dot(d_mixed, tl.trans(value)) - delta[:, None]), key, d_query)
        d_query *= DEPTH**-0.5
        _write(d_qkv + head * DEPTH, tokens * (3 * C), real, d_query, DEPTH, LANES)
        d_query_bias += tl.sum(d_query, 0)
    _add_to_bias(sums, 0, d_query_bias, group, head, heads, DEPTH, LANES, SIZE, TILE)


@triton.jit
def _sums_of(sums, group, heads, DEPTH: tl.constexpr, SIZE: tl.constexpr, TILE: tl.constexpr):
    """Where a group keeps its (heads, keys, queries) gradient of the logits, and its (tiles, 3C) one of the bias."""
    logits, tiles = heads * SIZE * SIZE * SIZE * SIZE, (SIZE * SIZE + TILE - 1) // TILE
    sums += group.to(tl.int64) * (logits + tiles * 3 * heads * DEPTH)
    return sums, sums + logits + tl.program_id(0) % tiles * 3 * heads * DEPTH


@triton.jit
def _add_to_bias(
    sums, part, gradient, group, head, heads,
    DEPTH: tl.constexpr, LANES: tl.constexpr, SIZE: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    lanes, start = tl.arange(0, LANES), _sums_of(sums, group, heads, DEPTH, SIZE, TILE)[1]
    tl.store(start + (part * heads + head) * DEPTH + lanes, gradient, lanes < DEPTH)


@triton.jit(do_not_specialize=_VARYING)
def backward_keys(
    qkv, bias, table, output, log_sums, d_output, deltas, d_qkv, sums, heads, count, height, width, shift,
    DEPTH: tl.constexpr, LANES: tl.constexpr, SIZE: tl.constexpr,
    TILE: tl.constexpr, STEP: tl.constexpr, WINDOWS: tl.constexpr,
):  # fmt: skip
    """The gradients of keys, values and logits, and those of the queries if a window is one tile.

    All windows share the biases, so atomic adds to their gradients would queue at a few hundred addresses, in an order
    that changes from run to run. Instead each group of windows has its own row of `sums`. Matrices are keys x queries.
    """
    N: tl.constexpr = SIZE * SIZE
    group, head, keys = _assignment(heads, SIZE, TILE)
    C, qkv, bias = heads * DEPTH, qkv + head * DEPTH, bias + head * DEPTH
    d_qkv, d_output = d_qkv + head * DEPTH, d_output + head * DEPTH
    # With the keys in reverse order, the pairs that share a row of the table are those that `F.fold` adds up.
    d_position = _sums_of(sums, group, heads, DEPTH, SIZE, TILE)[0] + (head * N + N - 1 - keys[:, None]) * N
    query_bias = _vector(bias, DEPTH, LANES)
    d_query_bias, d_value_bias = tl.full([LANES], 0, tl.float32), tl.full([LANES], 0, tl.float32)
    if N <= TILE:
        position = _position(table, head, keys[None, :], keys[:, None], SIZE)
        d_logits_sum = tl.full([TILE, TILE], 0, tl.float32)

    for index in range(WINDOWS):
        corner = _corner(group * WINDOWS + index, count, height, width, shift, SIZE)
        key_tokens, key_real, key_regions = _locate(keys, corner, SIZE)
        key = _read(qkv + C, key_tokens * (3 * C), key_real, DEPTH, LANES)
        value = _read(qkv + 2 * C, key_tokens * (3 * C), key_real, DEPTH, LANES)
        d_key, d_value = tl.full([TILE, LANES], 0, tl.float32), tl.full([TILE, LANES], 0, tl.float32)
        for first in range(0, N, STEP):
            queries = first + tl.arange(0, STEP)
            tokens, real, regions = _locate(queries, corner, SIZE)
            query = _scaled(_read(qkv, tokens * (3 * C), real, DEPTH, LANES), query_bias, DEPTH)
            d_mixed = _read(d_output, tokens * C, real, DEPTH, LANES)
            if N > TILE:
                position = _position(table, head, queries[None, :], keys[:, None], SIZE)
            # Padded queries have no output. An infinite denominator gives them no weights either.
            log_sum = tl.load(log_sums + tokens * heads + head, real, float('inf'))
            weights = tl.exp2(_logits(key, query, position, key_regions, regions, corner, SIZE) - log_sum[None, :])
            d_value = dot(weights, d_mixed, d_value)
            d_weights = dot(value, tl.trans(d_mixed))
            delta = tl.sum(weights * d_weights, 0) if N <= TILE else tl.load(deltas + tokens * heads + head, real, 0.0)
            d_logits = weights * (d_weights - delta[None, :])
            d_key = dot(d_logits, query, d_key)
            if N <= TILE:
                d_logits_sum += d_logits
                d_query = dot(tl.trans(d_logits.to(key.dtype)), key) * DEPTH**-0.5
                _write(d_qkv, tokens * (3 * C), real, d_query, DEPTH, LANES)
                d_query_bias += tl.sum(d_query, 0)
            else:
                # Too many sums for registers. No other program adds here: an atomic just saves waiting for a load.
                inside = (keys[:, None] < N) & (queries[None, :] < N)
                tl.atomic_add(d_position + queries[None, :], d_logits, inside, sem='relaxed')
        _write(d_qkv + C, key_tokens * (3 * C), key_real, d_key * (1 / BITS), DEPTH, LANES)
        _write(d_qkv + 2 * C, key_tokens * (3 * C), key_real, d_value, DEPTH, LANES)
        d_value_bias += tl.sum(d_value, 0)

    _add_to_bias(sums, 2, d_value_bias, group, head, heads, DEPTH, LANES, SIZE, TILE)
    if N <= TILE:
        _add_to_bias(sums, 0, d_query_bias, group, head, heads, DEPTH, LANES, SIZE, TILE)
        tl.store(d_position + keys[None, :], d_logits_sum, (keys[:, None] < N) & (keys[None, :] < N))
