"""COCO's run-length encoding of masks."""

from typing import Any

import cv2
import numpy as np
from pycocotools import mask as coco_mask

from swin_dense.rle import text_to_runs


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
