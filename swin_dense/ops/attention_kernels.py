"""Triton kernels for shifted-window attention. `attention_triton` launches them, and `windows` defines the geometry.

A window has SIZE x SIZE slots. A slot holds a token of the (B, H, W) grid, or padding. A program owns TILE slots of one
window and one head, and visits the whole window STEP slots at a time. DEPTH is the width of a head, and LANES is the
power of two that holds it. With weights p = softmax(logits), the gradient of the logits is p * (dp - delta), where
dp = d_output @ value.T and delta = sum(p * dp) = sum(output * d_output).
"""

# Triton reads the annotations of a kernel as its own types.
# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl

from swin_dense.ops import windows

MASKED = tl.constexpr(windows.MASKED)
# Triton would otherwise compile again whenever one of these became 1 or a multiple of 16.
_VARYING = ['height', 'width', 'shift', 'count', 'groups']


@triton.jit
def _locate(slots, window, height, width, shift, SIZE: tl.constexpr):
    """For each slot: its token's index in the flattened grid, whether there is such a token, and its region."""
    down, across = (height + SIZE - 1) // SIZE, (width + SIZE - 1) // SIZE
    row = window // across % down * SIZE + shift + slots // SIZE
    column = window % across * SIZE + shift + slots % SIZE
    row_wraps, column_wraps = (row >= down * SIZE).to(tl.int32), (column >= across * SIZE).to(tl.int32)
    row, column = row - row_wraps * down * SIZE, column - column_wraps * across * SIZE
    tokens = ((window // (across * down)).to(tl.int64) * height + row) * width + column
    return tokens, (slots < SIZE * SIZE) & (row < height) & (column < width), 2 * row_wraps + column_wraps


@triton.jit
def _read(start, offsets, real, padding, DEPTH: tl.constexpr, LANES: tl.constexpr):
    """One head's (slots, LANES) values. Slots without a token hold the vector at `padding`, or zeros if it is None."""
    lanes = tl.arange(0, LANES)[None, :]
    tile = tl.load(start + offsets[:, None] + lanes, real[:, None] & (lanes < DEPTH), 0.0)
    if padding is not None:
        tile = tl.where(real[:, None], tile, tl.load(padding + lanes, lanes < DEPTH, 0.0).to(tile.dtype))
    return tile


@triton.jit
def _write(start, offsets, real, tile, DEPTH: tl.constexpr, LANES: tl.constexpr):
    lanes = tl.arange(0, LANES)[None, :]
    tl.store(start + offsets[:, None] + lanes, tile.to(start.dtype.element_ty), real[:, None] & (lanes < DEPTH))


@triton.jit
def _dot(left, right):
    # Triton's default for float32 is TF32, which keeps only 10 bits of the mantissa.
    return tl.dot(left.to(right.dtype), right, input_precision='ieee')


@triton.jit
def _bias(table, queries, keys, SIZE: tl.constexpr):
    """For a row and a column of slots, in either order. Keys past the end of the window are shut out."""
    query, key = tl.minimum(queries, SIZE * SIZE - 1), tl.minimum(keys, SIZE * SIZE - 1)
    index = (query + query // SIZE * (SIZE - 1) + 2 * SIZE * (SIZE - 1)) - (key + key // SIZE * (SIZE - 1))
    return tl.where(keys < SIZE * SIZE, tl.load(table + index), float('-inf'))


@triton.jit
def _logits(rows, columns, bias, row_regions, column_regions, DEPTH: tl.constexpr):
    mask = tl.where(row_regions[:, None] != column_regions[None, :], MASKED, 0.0)
    return _dot(rows, tl.trans(columns)) * DEPTH**-0.5 + bias + mask


@triton.jit
def _assignment(HEADS: tl.constexpr, SIZE: tl.constexpr, TILE: tl.constexpr):
    """This program's window (or group of windows), head and tile. Neighbouring programs read neighbouring memory."""
    program, tiles = tl.program_id(0), (SIZE * SIZE + TILE - 1) // TILE
    return program // tiles // HEADS, program // tiles % HEADS, program % tiles


@triton.jit(do_not_specialize=_VARYING)
def forward(
    qkv, padding, table, output, log_sums, height, width, shift,
    HEADS: tl.constexpr, DEPTH: tl.constexpr, LANES: tl.constexpr,
    SIZE: tl.constexpr, TILE: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """The output, by a running softmax, and the logarithm of each softmax's denominator."""
    C: tl.constexpr = HEADS * DEPTH
    window, head, tile = _assignment(HEADS, SIZE, TILE)
    qkv, padding, table = qkv + head * DEPTH, padding + head * DEPTH, table + head * (2 * SIZE - 1) * (2 * SIZE - 1)
    queries = tile * TILE + tl.arange(0, TILE)
    tokens, real, regions = _locate(queries, window, height, width, shift, SIZE)
    query = _read(qkv, tokens * (3 * C), real, None, DEPTH, LANES)

    peak, total = tl.full([TILE], float('-inf'), tl.float32), tl.full([TILE], 0, tl.float32)
    mixed = tl.full([TILE, LANES], 0, tl.float32)
    for first in range(0, SIZE * SIZE, STEP):
        keys = first + tl.arange(0, STEP)
        key_tokens, key_real, key_regions = _locate(keys, window, height, width, shift, SIZE)
        key = _read(qkv + C, key_tokens * (3 * C), key_real, padding + C, DEPTH, LANES)
        value = _read(qkv + 2 * C, key_tokens * (3 * C), key_real, padding + 2 * C, DEPTH, LANES)
        bias = _bias(table, queries[:, None], keys[None, :], SIZE)
        logits = _logits(query, key, bias, regions, key_regions, DEPTH)
        new_peak = tl.maximum(peak, tl.max(logits, 1))
        weights, decay = tl.exp(logits - new_peak[:, None]), tl.exp(peak - new_peak)
        peak, total = new_peak, total * decay + tl.sum(weights, 1)
        mixed = mixed * decay[:, None] + _dot(weights, value)
    _write(output + head * DEPTH, tokens * C, real, mixed / total[:, None], DEPTH, LANES)
    tl.store(log_sums + tokens * HEADS + head, peak + tl.log(total), real)


@triton.jit(do_not_specialize=_VARYING)
def backward_queries(
    qkv, padding, table, output, log_sums, d_output, deltas, d_qkv, height, width, shift,
    HEADS: tl.constexpr, DEPTH: tl.constexpr, LANES: tl.constexpr,
    SIZE: tl.constexpr, TILE: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """The deltas and the gradient of the queries, for windows of more than one tile."""
    C: tl.constexpr = HEADS * DEPTH
    window, head, tile = _assignment(HEADS, SIZE, TILE)
    qkv, padding, table = qkv + head * DEPTH, padding + head * DEPTH, table + head * (2 * SIZE - 1) * (2 * SIZE - 1)
    queries = tile * TILE + tl.arange(0, TILE)
    tokens, real, regions = _locate(queries, window, height, width, shift, SIZE)
    query = _read(qkv, tokens * (3 * C), real, None, DEPTH, LANES)
    mixed = _read(output + head * DEPTH, tokens * C, real, None, DEPTH, LANES)
    d_mixed = _read(d_output + head * DEPTH, tokens * C, real, None, DEPTH, LANES)
    log_sum = tl.load(log_sums + tokens * HEADS + head, real, float('inf'))
    delta = tl.sum(mixed.to(tl.float32) * d_mixed.to(tl.float32), 1)
    tl.store(deltas + tokens * HEADS + head, delta, real)

    d_query = tl.full([TILE, LANES], 0, tl.float32)
    for first in range(0, SIZE * SIZE, STEP):
        keys = first + tl.arange(0, STEP)
        key_tokens, key_real, key_regions = _locate(keys, window, height, width, shift, SIZE)
        key = _read(qkv + C, key_tokens * (3 * C), key_real, padding + C, DEPTH, LANES)
        value = _read(qkv + 2 * C, key_tokens * (3 * C), key_real, padding + 2 * C, DEPTH, LANES)
        bias = _bias(table, queries[:, None], keys[None, :], SIZE)
        logits = _logits(query, key, bias, regions, key_regions, DEPTH)
        d_query += _dot(tl.exp(logits - log_sum[:, None]) * (_dot(d_mixed, tl.trans(value)) - delta[:, None]), key)
    _write(d_qkv + head * DEPTH, tokens * (3 * C), real, d_query * DEPTH**-0.5, DEPTH, LANES)


@triton.jit(do_not_specialize=_VARYING)
def backward_keys(
    qkv, padding, table, log_sums, d_output, deltas, d_qkv, d_padding, d_bias, count, groups, height, width, shift,
    HEADS: tl.constexpr, DEPTH: tl.constexpr, LANES: tl.constexpr,
    SIZE: tl.constexpr, TILE: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """The gradients of keys, values, padding and bias, and those of the queries if a window is one tile.

    All windows share the padding and the bias, so atomic adds to their gradients would queue at a few hundred
    addresses. Instead a program takes every `groups`-th of the `count` windows, and sums them into its own part of
    `d_padding` (groups, tiles, 3C) and `d_bias` (groups, heads, keys, queries). Matrices here are keys x queries.
    """
    C: tl.constexpr = HEADS * DEPTH
    N: tl.constexpr = SIZE * SIZE
    window, head, tile = _assignment(HEADS, SIZE, TILE)
    qkv, padding, table = qkv + head * DEPTH, padding + head * DEPTH, table + head * (2 * SIZE - 1) * (2 * SIZE - 1)
    d_qkv, d_output = d_qkv + head * DEPTH, d_output + head * DEPTH
    keys, lanes = tile * TILE + tl.arange(0, TILE), tl.arange(0, LANES)
    d_padding += (window * ((N + TILE - 1) // TILE) + tile) * (3 * C) + head * DEPTH
    d_bias += (window * HEADS + head) * (N * N)
    d_padded_key, d_padded_value = tl.full([LANES], 0, tl.float32), tl.full([LANES], 0, tl.float32)
    if N <= TILE:
        bias, d_logits_sum = _bias(table, keys[None, :], keys[:, None], SIZE), tl.full([TILE, TILE], 0, tl.float32)

    while window < count:
        key_tokens, key_real, key_regions = _locate(keys, window, height, width, shift, SIZE)
        key = _read(qkv + C, key_tokens * (3 * C), key_real, padding + C, DEPTH, LANES)
        value = _read(qkv + 2 * C, key_tokens * (3 * C), key_real, padding + 2 * C, DEPTH, LANES)
        d_key, d_value = tl.full([TILE, LANES], 0, tl.float32), tl.full([TILE, LANES], 0, tl.float32)
        for first in range(0, N, STEP):
            queries = first + tl.arange(0, STEP)
            tokens, real, regions = _locate(queries, window, height, width, shift, SIZE)
            query = _read(qkv, tokens * (3 * C), real, None, DEPTH, LANES)
            d_mixed = _read(d_output, tokens * C, real, None, DEPTH, LANES)
            if N > TILE:
                bias = _bias(table, queries[None, :], keys[:, None], SIZE)
            logits = _logits(key, query, bias, key_regions, regions, DEPTH)
            # Padded queries have no output. An infinite denominator gives them no weights either.
            weights = tl.exp(logits - tl.load(log_sums + tokens * HEADS + head, real, float('inf'))[None, :])
            d_value += _dot(weights, d_mixed)
            d_weights = _dot(value, tl.trans(d_mixed))
            if N <= TILE:
                d_logits = weights * (d_weights - tl.sum(weights * d_weights, 0)[None, :])
                d_logits_sum += d_logits
                d_query = _dot(tl.trans(d_logits.to(key.dtype)), key) * DEPTH**-0.5
                _write(d_qkv, tokens * (3 * C), real, d_query, DEPTH, LANES)
            else:
                d_logits = weights * (d_weights - tl.load(deltas + tokens * HEADS + head, real, 0.0)[None, :])
                # Too many sums for registers. No other program adds here: an atomic just saves waiting for a load.
                inside = (keys[:, None] < N) & (queries[None, :] < N)
                tl.atomic_add(d_bias + keys[:, None] * N + queries[None, :], d_logits, inside, sem='relaxed')
            d_key += _dot(d_logits, query)
        d_key *= DEPTH**-0.5
        _write(d_qkv + C, key_tokens * (3 * C), key_real, d_key, DEPTH, LANES)
        _write(d_qkv + 2 * C, key_tokens * (3 * C), key_real, d_value, DEPTH, LANES)
        d_padded_key += tl.sum(tl.where(key_real[:, None], 0.0, d_key), 0)
        d_padded_value += tl.sum(tl.where(key_real[:, None], 0.0, d_value), 0)
        window += groups

    tl.store(d_padding + C + lanes, d_padded_key, lanes < DEPTH)
    tl.store(d_padding + 2 * C + lanes, d_padded_value, lanes < DEPTH)
    if N <= TILE:
        tl.store(d_bias + keys[:, None] * N + keys[None, :], d_logits_sum, (keys[:, None] < N) & (keys[None, :] < N))
