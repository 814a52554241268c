"""Placing a predicted mask in its box. In NumPy, because ONNX models use it without PyTorch."""

import math
from collections.abc import Sequence

import numpy as np


def paste(mask: np.ndarray, box: Sequence[float], height: int, width: int) -> tuple[np.ndarray, int, int]:
    """Resize a small map of probabilities to `box`. Return the part of the image around the box, its left and top.

    Bilinear, fading to zero outside the map, on the same pixels as mmdet pastes on a CPU.
    """
    x1, y1, x2, y2 = box
    (rows, top), (columns, left) = _spread(y1, y2, mask.shape[0], height), _spread(x1, x2, mask.shape[1], width)
    return rows @ mask @ columns.T, left, top


def _spread(start: float, end: float, cells: int, length: int) -> tuple[np.ndarray, int]:
    first, last = max(math.floor(start) - 1, 0), min(math.ceil(end) + 1, length)
    pixels = np.arange(first, last) + 0.5
    # A box of no extent shows the middle of the map.
    share = (pixels - start) / (end - start) if end != start else np.full_like(pixels, 0.5)
    return bilinear(share * cells - 0.5, cells), first


def bilinear(positions: np.ndarray, cells: int) -> np.ndarray:
    """(positions, cells) weights that read a line at these positions."""
    return (1 - np.abs(positions[:, None] - np.arange(cells))).clip(min=0).astype(np.float32)
