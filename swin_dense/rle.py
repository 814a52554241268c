"""COCO's run-length masks, from polygons and to and from the part of the image that an object covers.

pycocotools only converts whole images, which costs the image's area for every object. A crop costs its box's.
Runs go down the columns, and alternate between background and object, starting with background.
"""

from collections.abc import Iterable
from itertools import pairwise
from typing import Any

import cv2
import numpy as np
from pycocotools import mask as coco_mask

Rle = dict[str, Any]  # {'size': [height, width], 'counts': text}


def encode_crop(mask: np.ndarray, x: int, y: int, height: int, width: int) -> Rle:
    """Encode a `height` x `width` image that is empty but for `mask`, whose top left pixel is at (x, y).

    Parts of the mask that fall outside the image are dropped.
    """
    return encode_crops([(mask, x, y)], height, width)[0]


def encode_crops(crops: Iterable[tuple[np.ndarray, int, int]], height: int, width: int) -> list[Rle]:
    """`encode_crop` for each (mask, x, y) of one image, with their text written in one pass."""
    height, width = int(height), int(width)
    ends = [_run_ends(mask, int(x), int(y), height, width) for mask, x, y in crops]
    return encode_ends(np.concatenate(ends), height, width) if ends else []


def _run_ends(mask: np.ndarray, x: int, y: int, height: int, width: int) -> np.ndarray:
    mask = mask[max(-y, 0) : max(height - y, 0), max(-x, 0) : max(width - x, 0)]
    columns = np.zeros((mask.shape[1], mask.shape[0] + 2), bool)
    columns[:, 1:-1] = mask.T
    column, row = np.divmod(np.flatnonzero(columns[:, 1:] != columns[:, :-1]), mask.shape[0] + 1)
    edges = (column + max(x, 0)) * height + row + max(y, 0)
    # A run that reaches the bottom of the image and goes on at the top of the next column is one run.
    joins = np.flatnonzero(edges[1:] == edges[:-1])
    edges = np.delete(edges, np.concatenate([joins, joins + 1]))
    return np.append(edges[edges < height * width], height * width)


def encode_ends(ends: np.ndarray, height: int, width: int) -> list[Rle]:
    """Encode masks from the pixels before which their runs end, mask after mask. Only a last run ends at the area.

    The text holds each run, less the run two before it, as signed 5-bit digits, lowest first. Bit 5: more follow.
    """
    stops = np.flatnonzero(ends == height * width) + 1
    starts = np.append(0, stops[:-1])
    runs = np.diff(ends, prepend=0)
    runs[starts] = ends[starts]
    values = runs.copy()
    values[2:] -= runs[:-2]
    whole = np.minimum(starts[:, None] + np.arange(3), stops[:, None] - 1)  # A mask's first three runs.
    values[whole] = runs[whole]
    magnitudes = values ^ (values >> 63)
    digits = np.ones(len(values), np.int64)
    for bits in range(4, int(magnitudes.max()).bit_length(), 5):
        digits += magnitudes >= 1 << bits
    places = np.cumsum(digits)
    text, limits = np.empty(places[-1], np.uint8), [0, *places[stops - 1].tolist()]
    places -= digits
    while len(values):
        more = digits > 1
        text[places] = (values & 31) + 32 * more + 48
        longer = np.flatnonzero(more)
        values, digits, places = values[longer] >> 5, digits[longer] - 1, places[longer] + 1
    joined = text.tobytes().decode()
    return [{'size': [height, width], 'counts': joined[start:stop]} for start, stop in pairwise(limits)]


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


def text_to_runs(text: str | bytes) -> np.ndarray:
    """The lengths of the runs in the text that `encode_ends` writes."""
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


def to_rle(segmentation: list[list[float]] | dict[str, Any], height: int, width: int) -> dict[str, Any]:
    """Polygons or either kind of RLE, as compressed RLE with text counts."""
    rle: Any
    if isinstance(segmentation, dict):
        rle = segmentation
        if isinstance(rle['counts'], list):
            rle = coco_mask.frPyObjects(rle, height, width)
    elif polygons := [polygon for polygon in segmentation if len(polygon) >= 6]:
        rle = coco_mask.merge(coco_mask.frPyObjects(polygons, height, width))
    else:
        return to_rle({'size': [height, width], 'counts': [height * width]}, height, width)
    counts = rle['counts']
    return {'size': list(rle['size']), 'counts': counts.decode() if isinstance(counts, bytes) else counts}


def resized_rle(
    segmentation: list[list[float]] | dict[str, Any], scale: float, size: tuple[int, int]
) -> dict[str, Any]:
    """The mask in a copy of its image that is scaled to `size`, (width, height)."""
    if isinstance(segmentation, list):
        return to_rle([[value * scale for value in polygon] for polygon in segmentation], size[1], size[0])
    # Transposed, the column-major mask of pycocotools is the row-major array that OpenCV wants.
    mask = cv2.resize(coco_mask.decode(segmentation).T, size[::-1], interpolation=cv2.INTER_NEAREST)
    return to_rle(dict(coco_mask.encode(mask.T)), size[1], size[0])


def covers(counts: str | list[int], pixels: int) -> bool:
    """Whether the runs add up to an image of this size. pycocotools can hang or misread on ones that do not."""
    if isinstance(counts, list):
        return sum(counts) == pixels and min(counts) >= 0
    # A run is written as 5-bit digits, lowest first. Bit 32 says that a digit follows, bit 16 of the last is the sign.
    digits = np.frombuffer(counts.encode(), np.uint8).astype(np.int64) - 48
    if not len(digits) or digits[-1] & 32 or (digits >> 6).any():
        return False
    runs = text_to_runs(counts)
    return bool(runs.sum() == pixels and runs.min() >= 0)
