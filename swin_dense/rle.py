"""COCO's run-length masks, converted to and from the part of the image that an object covers.

pycocotools only converts whole images, which costs the image's area for every object. Here the cost is the box's.
Runs go down the columns, and alternate between background and object, starting with background.
"""

from typing import Any

import numpy as np

Rle = dict[str, Any]  # {'size': [height, width], 'counts': text}


def encode_crop(mask: np.ndarray, x: int, y: int, height: int, width: int) -> Rle:
    """Encode a `height` x `width` image that is empty but for `mask`, whose top left pixel is at (x, y).

    Parts of the mask that fall outside the image are dropped.
    """
    x, y, height, width = int(x), int(y), int(height), int(width)
    mask = mask[max(-y, 0) : max(height - y, 0), max(-x, 0) : max(width - x, 0)]
    columns = np.zeros((mask.shape[1], mask.shape[0] + 2), bool)
    columns[:, 1:-1] = mask.T
    column, row = np.divmod(np.flatnonzero(columns[:, 1:] != columns[:, :-1]), mask.shape[0] + 1)
    edges = (column + max(x, 0)) * height + row + max(y, 0)
    # A run that reaches the bottom of the image and goes on at the top of the next column is one run.
    joins = np.flatnonzero(edges[1:] == edges[:-1])
    edges = np.delete(edges, np.concatenate([joins, joins + 1]))
    runs = np.diff(np.concatenate([[0], edges[edges < height * width], [height * width]]))
    return {'size': [height, width], 'counts': _runs_to_text(runs)}


def decode_crop(rle: Rle) -> tuple[np.ndarray, int, int]:
    """Return the boolean mask inside its tight box, and the box's left and top. An empty mask has shape (0, 0)."""
    height = rle['size'][0]
    edges = np.cumsum(text_to_runs(rle['counts']))
    spans = edges[: len(edges) // 2 * 2].reshape(-1, 2)
    spans = spans[spans[:, 1] > spans[:, 0]]
    if not len(spans):
        return np.zeros((0, 0), bool), 0, 0
    column, row = np.divmod(spans - [0, 1], height)  # the first and last pixel of each run
    left, right = int(column[0, 0]), int(column[-1, 1]) + 1
    wraps = (column[:, 0] != column[:, 1]).any()
    top, bottom = (0, height) if wraps else (int(row.min()), int(row.max()) + 1)
    edges = ((column - left) * (bottom - top) + row - top + [0, 1]).ravel()
    runs = np.diff(np.concatenate([[0], edges, [(right - left) * (bottom - top)]]))
    pixels = np.repeat(np.arange(len(runs)) % 2 == 1, runs)
    return np.ascontiguousarray(pixels.reshape(right - left, bottom - top).T), left, top


def _runs_to_text(runs: np.ndarray) -> str:
    """Write each run, less the run two before it, as signed 5-bit digits, lowest first; bit 5 means "more follow"."""
    values = runs.astype(np.int64)
    values[3:] -= runs[1:-2]
    shifts = 5 * np.arange(int(np.abs(values).max()).bit_length() // 5 + 1)
    shifted = values[:, None] >> shifts
    more = (shifted < -16) | (shifted > 15)
    used = np.ones_like(more)
    used[:, 1:] = more[:, :-1]
    return ((shifted & 31) + 32 * more + 48)[used].astype(np.uint8).tobytes().decode()


def text_to_runs(text: str | bytes) -> np.ndarray:
    """The inverse of `_runs_to_text`."""
    digits = np.frombuffer(text.encode() if isinstance(text, str) else text, np.uint8).astype(np.int64) - 48
    last = np.flatnonzero(digits < 32)
    lengths = np.diff(last, prepend=-1)
    first = last - lengths + 1
    digits &= 31
    digits[last] -= (digits[last] & 16) * 2
    runs = np.add.reduceat(digits << 5 * (np.arange(len(digits)) - np.repeat(first, lengths)), first)
    runs[1::2] = np.cumsum(runs[1::2])
    runs[2::2] = np.cumsum(runs[2::2])
    return runs
