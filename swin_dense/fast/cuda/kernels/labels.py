"""The most probable class at each pixel, from coarse logits."""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=['coarse_width', 'width'])
def argmax(
    logits, rows, row_weights, columns, column_weights, labels, coarse_width, width,
    CLASSES: tl.constexpr, TAPS: tl.constexpr, PIXELS: tl.constexpr, LANES: tl.constexpr,
):  # fmt: skip
    """Each row and column mixes TAPS coarse ones. A program takes PIXELS of a row, and LANES classes at a time."""
    parts = (width + PIXELS - 1) // PIXELS
    y, x = tl.program_id(0) // parts, tl.program_id(0) % parts * PIXELS + tl.arange(0, PIXELS)[:, None]
    best, winners = tl.full([PIXELS, LANES], float('-inf'), tl.float32), tl.full([PIXELS, LANES], 0, tl.int32)
    for first in range(0, CLASSES, LANES):
        classes, scores = first + tl.arange(0, LANES)[None, :], tl.full([PIXELS, LANES], 0, tl.float32)
        for down in tl.static_range(TAPS):
            row, share = tl.load(rows + y * TAPS + down), tl.load(row_weights + y * TAPS + down)
            for across in tl.static_range(TAPS):
                column = tl.load(columns + x * TAPS + across, x < width, 0)
                weight = share * tl.load(column_weights + x * TAPS + across, x < width, 0.0)
                place = (row * coarse_width + column) * CLASSES + classes
                scores += weight * tl.load(logits + place, (weight != 0) & (classes < CLASSES), 0.0)
        better = (scores > best) & (classes < CLASSES)
        best, winners = tl.where(better, scores, best), tl.where(better, classes, winners)
    winners = tl.where(best == tl.max(best, 1)[:, None], winners, CLASSES)
    tl.store(labels + y.to(tl.int64) * width + x, tl.min(winners, 1)[:, None], x < width)
