"""Decoding boxes, and NMS. Boxes are x1, y1, x2, y2 in float32."""

import triton
import triton.language as tl


@triton.jit
def _corners(boxes, index, real):
    x1, y1 = tl.load(boxes + 4 * index, real, 0.0), tl.load(boxes + 4 * index + 1, real, 0.0)
    return x1, y1, tl.load(boxes + 4 * index + 2, real, 0.0), tl.load(boxes + 4 * index + 3, real, 0.0)


@triton.jit
def _clamp(x, low, high):
    return tl.where(x < low, low, tl.where(x > high, high, x))  # keeps a NaN


@triton.jit(do_not_specialize=['count', 'stride'])
def decode(
    priors, deltas, boxes, count, stride, least, height, width,
    MEANS: tl.constexpr, STDS: tl.constexpr, LIMIT: tl.constexpr, BOXES: tl.constexpr,
):  # fmt: skip
    """Move and scale each prior, whose rows are `stride` apart, then clip it. A side changes by exp(LIMIT) at most."""
    index = tl.program_id(0).to(tl.int64) * BOXES + tl.arange(0, BOXES)
    real = index < count
    for axis in tl.static_range(2):
        low, high = tl.load(priors + index * stride + axis, real), tl.load(priors + index * stride + axis + 2, real)
        move = tl.load(deltas + 4 * index + axis, real) * STDS[axis] + MEANS[axis]
        growth = tl.load(deltas + 4 * index + axis + 2, real) * STDS[axis + 2] + MEANS[axis + 2]
        centre = (low + high) * 0.5 + (high - low) * move
        half = (high - low) * tl.exp(_clamp(growth, -LIMIT, LIMIT)) * 0.5
        tl.store(boxes + 4 * index + axis, _clamp(centre - half, least, height if axis else width), real)
        tl.store(boxes + 4 * index + axis + 2, _clamp(centre + half, least, height if axis else width), real)


@triton.jit(do_not_specialize=['count', 'most'])
def suppress(
    boxes, scores, kept, count, most, threshold, sigma, least, METHOD: tl.constexpr, BOXES: tl.constexpr
):  # fmt: skip
    """Greedy NMS or soft-NMS in one group of `count` boxes, all of which stay in registers.

    `kept` gets the score that each of the first `most` picks had when it was picked, and -1 for every other box.
    """
    first, index = tl.program_id(0).to(tl.int64) * count, tl.arange(0, BOXES)
    boxes += 4 * first
    x1, y1, x2, y2 = _corners(boxes, index, index < count)
    areas, waiting = (x2 - x1) * (y2 - y1), tl.load(scores + first + index, index < count, -1.0)
    picked = tl.full([BOXES], -1, tl.float32)
    score, best = tl.max(waiting, 0, return_indices=True)
    while (score >= least) & (most > 0):
        left, top, right, bottom = _corners(boxes, best, best < count)
        width, height = tl.minimum(x2, right) - tl.maximum(x1, left), tl.minimum(y2, bottom) - tl.maximum(y1, top)
        shared = tl.maximum(width, 0.0) * tl.maximum(height, 0.0)
        iou = shared / tl.maximum(areas + (right - left) * (bottom - top) - shared, 1e-30)
        if METHOD == 'hard':
            waiting = tl.where(iou > threshold, -1.0, waiting)
        elif METHOD == 'linear':
            waiting = tl.where((iou >= threshold) & (waiting > 0), waiting * (1 - iou), waiting)
        else:
            waiting = tl.where(waiting > 0, waiting * tl.exp(-iou * iou / sigma), waiting)
        picked, waiting = tl.where(index == best, score, picked), tl.where(index == best, -1.0, waiting)
        score, best = tl.max(waiting, 0, return_indices=True)
        most -= 1
    tl.store(kept + first + index, picked, index < count)
