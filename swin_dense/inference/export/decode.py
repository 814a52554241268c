"""From a graph's small outputs to the pixels of the image, in bounded memory.

This is `ops.logits.label_map` for a process without PyTorch.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import product

import numpy as np

from swin_dense.ops.paste import bilinear

_TILE_VALUES = 2**21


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
    first, positions = bilinear(_sources(coarse, fed, aligned), coarse), _sources(fed, length, aligned)
    for start in range(0, length, side):
        matrix = bilinear(positions[start : start + side], fed) @ first
        used = np.flatnonzero(matrix.any(0))
        support = slice(used[0], used[-1] + 1)
        yield slice(start, start + side), support, matrix[:, support].copy()


def _sources(source: int, target: int, aligned: bool) -> np.ndarray:
    if aligned:
        return np.linspace(0, source - 1, target)
    return ((np.arange(target) + 0.5) * source / target - 0.5).clip(0, source - 1)
