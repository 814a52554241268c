"""Resizing logits and taking their argmax in one pass."""

import torch
from torch import Tensor

from swin_dense.fast.cuda.launch import launch

# After an enlargement and one more resize, a line mixes at most three of the coarse ones.
_TAPS = 3
_PIXELS = 32

Taps = tuple[Tensor, Tensor]


def taps_of(matrix: Tensor) -> Taps:
    """The columns that each row of such a resize matrix reads, and their weights."""
    weights, places = torch.nn.functional.pad(matrix, (0, _TAPS)).topk(_TAPS, sorted=False)
    return places.contiguous(), weights.contiguous()


def label_image(grid: Tensor, rows: Taps, columns: Taps) -> Tensor:
    """`fast.logits.label_map` for one view with (h, w, classes) logits."""
    height, width = len(rows[0]), len(columns[0])
    labels = torch.empty(height, width, dtype=torch.int32, device=grid.device)
    constants = dict(CLASSES=grid.shape[2], TAPS=_TAPS, PIXELS=_PIXELS, LANES=16)
    tensors = (grid.contiguous(), *rows, *columns, labels)
    launch('labels.argmax', height * -(-width // _PIXELS), *tensors, grid.shape[1], width, **constants)
    return labels
