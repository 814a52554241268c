"""RoIAlign over a channels-last pyramid, as `ops.roi_align` defines it. A program pools one row of a RoI's bins."""

import triton
import triton.language as tl


@triton.jit
def _edge(place, scale):
    """A diverged model proposes boxes that are not finite. Its loss is not either, so any pixels will do."""
    edge = tl.load(place)
    return tl.where(tl.abs(edge) < 1e6, edge, 0.0) * scale


@triton.jit
def _sample(start, size, index, samples, length):
    """Where a bin's sample lies, and its share of the bin."""
    position = start + (index + 0.5) * size / tl.maximum(samples, 1)
    counts = (position >= -1) & (position <= length)
    return tl.minimum(tl.maximum(position, 0.0), length - 1.0), tl.where(counts, 1 / tl.maximum(samples, 1), 0.0)


@triton.jit
def _axis(low, high, index, length, BINS: tl.constexpr, RATIO: tl.constexpr, MERGE: tl.constexpr):
    """The bins `index` along one axis: start, size, samples and length, then the first and last pixel they read."""
    size = tl.div_rn(high - low, BINS * 1.0)
    samples = MERGE * (tl.where(RATIO > 0, RATIO, tl.ceil(size / MERGE).to(tl.int32)))
    start = low - 0.5 + index * size
    one, other = _sample(start, size, 0, samples, length)[0], _sample(start, size, samples - 1, samples, length)[0]
    last = tl.minimum(tl.maximum(one, other).to(tl.int32) + 1, length - 1)
    return (start, size, samples, length), tl.minimum(one, other).to(tl.int32), last


@triton.jit
def _weight(pixel, axis):
    start, size, samples, length = axis
    weight, index = start * 0, 0
    while index < samples:
        position, share = _sample(start, size, index, samples, length)
        weight += share * tl.maximum(1 - tl.abs(position - pixel), 0.0)
        index += 1
    return weight


_SIDES = [f'{side}{level}' for level in range(4) for side in ('height', 'width')]


@triton.jit(do_not_specialize=_SIDES)
def pool(
    bins, rois, maps0, maps1, maps2, maps3, height0, width0, height1, width1, height2, width2, height3, width3, finest,
    SCALES: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, RATIO: tl.constexpr, MERGE: tl.constexpr,
    C: tl.constexpr, LANES: tl.constexpr, SLOTS: tl.constexpr, BACKWARD: tl.constexpr,
):  # fmt: skip
    """Fill (R, ROWS, COLUMNS, C) `bins` from the maps or, going BACKWARD, add their gradient to that of the maps.

    SLOTS is the power of two that holds COLUMNS, and a program takes LANES of the channels.
    """
    parts: tl.constexpr = (C + LANES - 1) // LANES
    line = tl.program_id(0) // parts
    lanes, slots = tl.program_id(0) % parts * LANES + tl.arange(0, LANES)[None, :], tl.arange(0, SLOTS)
    roi = rois + line // ROWS * 5
    side = tl.sqrt_rn((tl.load(roi + 3) - tl.load(roi + 1)) * (tl.load(roi + 4) - tl.load(roi + 2)))
    pyramid = ((maps0, height0, width0), (maps1, height1, width1), (maps2, height2, width2), (maps3, height3, width3))
    maps, height, width, scale = maps0, height0, width0, SCALES[0]
    for level in tl.static_range(1, len(SCALES)):
        chosen = tl.div_rn(side, finest) + 1e-6 >= 2**level
        maps, scale = tl.where(chosen, pyramid[level][0], maps), tl.where(chosen, SCALES[level], scale)
        height, width = tl.where(chosen, pyramid[level][1], height), tl.where(chosen, pyramid[level][2], width)
    maps = tl.multiple_of(maps, 16) + tl.load(roi).to(tl.int64) * height * width * C

    down, top, bottom = _axis(_edge(roi + 2, scale), _edge(roi + 4, scale), line % ROWS, height, ROWS, RATIO, MERGE)
    across, left, right = _axis(_edge(roi + 1, scale), _edge(roi + 3, scale), slots, width, COLUMNS, RATIO, MERGE)
    inside = (slots < COLUMNS)[:, None] & (lanes < C)
    bins += (line.to(tl.int64) * COLUMNS + slots[:, None]) * C + lanes
    values = tl.load(bins, inside, 0.0).to(tl.float32) if BACKWARD else tl.full([SLOTS, LANES], 0, tl.float32)
    tap, taps = 0, tl.max(right - left, 0)
    while tap <= taps:
        row, column_weights = top, _weight(left + tap, across)
        used = inside & ((left + tap <= right) & (column_weights != 0))[:, None]
        while row <= bottom:
            weights = (_weight(row, down) * column_weights)[:, None]
            pixels = maps + (row * width + left + tap).to(tl.int64)[:, None] * C + lanes
            if BACKWARD:
                tl.atomic_add(pixels, weights * values, used, sem='relaxed')
            else:
                values += weights * tl.load(pixels, used, 0.0)
            row += 1
        tap += 1
    if not BACKWARD:
        tl.store(bins, values, inside)
