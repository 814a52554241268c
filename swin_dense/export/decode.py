"""From a graph's small outputs to the pixels of the image, in bounded memory.

These are `ops.paste` and `ops.logits.label_map` for a process without PyTorch.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import product

import numpy as np

_TILE_VALUES = 2**21


def paste(mask: np.ndarray, box: Sequence[float], height: int, width: int) -> tuple[np.ndarray, int, int]:
    """Resize a small map of probabilities to `box`. Return the part of the image around the box, its left and top."""
    x1, y1, x2, y2 = box
    (rows, top), (columns, left) = _spread(y1, y2, mask.shape[0], height), _spread(x1, x2, mask.shape[1], width)
    return rows @ mask @ columns.T, left, top


def _spread(start: float, end: float, cells: int, length: int) -> tuple[np.ndarray, int]:
    first, last = max(math.floor(start) - 1, 0), min(math.ceil(end) + 1, length)
    pixels = np.arange(first, last) + 0.5
    share = (pixels - start) / (end - start) if end != start else np.full_like(pixels, 0.5)
    return _bilinear(share * cells - 0.5, cells), first


def _bilinear(positions: np.ndarray, cells: int) -> np.ndarray:
    """(positions, cells) weights that read a line at these positions."""
    return (1 - np.abs(positions[:, None] - np.arange(cells))).clip(min=0).astype(np.float32)


def label_map(logits: np.ndarray, fed: Sequence[int], size: Sequence[int], align_corners: bool) -> np.ndarray:
    """Labels of (classes, h, w) logits, resized as in mmseg: to the size `fed` to the graph, then to `size`."""
    grid = np.ascontiguousarray(logits.transpose(1, 2, 0))
    classes = grid.shape[2]
    labels = np.empty(size, np.uint8 if classes <= 255 else np.uint16)
    side = max(math.isqrt(_TILE_VALUES // classes), 1)
    axes = (_pieces(*lengths, side, align_corners) for lengths in zip(grid.shape[:2], fed, size, strict=True))
    for (down, y, rows), (across, x, columns) in product(*axes):
        widened = (columns @ grid[y, x]).reshape(rows.shape[1], -1)
        labels[down, across] = (rows @ widened).reshape(len(rows), len(columns), classes).argmax(2)
    return labels


def _pieces(coarse: int, fed: int, length: int, side: int, aligned: bool) -> Iterator[tuple[slice, slice, np.ndarray]]:
    """Along one axis: each run of output lines, the coarse lines that it reads, and the matrix between them."""
    first, positions = _bilinear(_sources(coarse, fed, aligned), coarse), _sources(fed, length, aligned)
    for start in range(0, length, side):
        matrix = _bilinear(positions[start : start + side], fed) @ first
        used = np.flatnonzero(matrix.any(0))
        support = slice(used[0], used[-1] + 1)
        yield slice(start, start + side), support, matrix[:, support].copy()


def _sources(source: int, target: int, aligned: bool) -> np.ndarray:
    if aligned:
        return np.linspace(0, source - 1, target)
    return ((np.arange(target) + 0.5) * source / target - 0.5).clip(0, source - 1)
