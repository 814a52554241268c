"""Placing a predicted mask in its box."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor


def paste(mask: Tensor, box: Sequence[float], height: int, width: int) -> tuple[Tensor, int, int]:
    """Resize a small map of probabilities to `box`. Return the part of the image around the box, its left and its top.

    Bilinear, fading to zero outside the map, on the same pixels as mmdet pastes on a CPU.
    """
    x1, y1, x2, y2 = box
    (rows, top), (columns, left) = _axis(y1, y2, mask.shape[0], height), _axis(x1, x2, mask.shape[1], width)
    return rows @ mask @ columns.T, left, top


def _axis(start: float, end: float, cells: int, length: int) -> tuple[Tensor, int]:
    first, last = max(math.floor(start) - 1, 0), min(math.ceil(end) + 1, length)
    pixels = torch.arange(first, max(first, last)) + 0.5
    # A box of no extent shows the middle of the map.
    share = (pixels - start) / (end - start) if end != start else torch.full_like(pixels, 0.5)
    distance = ((share * cells - 0.5)[:, None] - torch.arange(cells)).abs()
    return (1 - distance).clamp(min=0), first
