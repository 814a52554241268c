"""From predicted masks to run-length masks on the device, with no bitmap and one wait for a whole batch.

Down a column of the image, a pasted mask is linear between its cells. So the places where it crosses the threshold
follow from the cells, and only they travel to the CPU.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from swin_dense.fast.accelerator.transfer import upload
from swin_dense.rle import Rle, encode_ends

_MOST_VALUES = 2**25  # at a time
# The first transfer has room for convex objects that span the image, and for as many edges as it takes to be worth one.
# Masks with more take a second wait.
_EDGES_PER_COLUMN, _FEWEST_EDGES = 2, 2**20


def paste_and_encode(masks: Tensor, boxes: Tensor, threshold: float, sizes: Sequence[Sequence[int]]) -> list[Rle]:
    """`ops.paste.paste` of (N, h, w) probabilities, each into an image of its height and width. `threshold` > 0."""
    widest = max(width for _, width in sizes)
    step = max(_MOST_VALUES // (widest * masks.shape[1]), 1)
    parts = list(zip(masks.split(step), boxes.split(step), upload(sizes, masks.device).split(step), strict=True))

    def download(room: list[int]) -> list[np.ndarray]:
        found = [_edges(*part, threshold, widest, length) for part, length in zip(parts, room, strict=True)]
        return np.split(torch.cat(found).cpu().numpy(), np.cumsum([len(x) for x in found[:-1]], dtype=int))

    counts = [len(part) for part, _, _ in parts]
    each = max(widest * _EDGES_PER_COLUMN, min(_FEWEST_EDGES // len(masks), widest * (masks.shape[1] + 1)))
    found = download(room := [count * each for count in counts])
    needed = [int(values[count - 1]) for values, count in zip(found, counts, strict=True)]
    if np.greater(needed, room).any():
        found = download(needed)
    edges = [x for values, n in zip(found, counts, strict=True) for x in np.split(values[n:], values[:n])[:-1]]
    return _encode(edges, [tuple(size) for size in sizes])


def _edges(masks: Tensor, boxes: Tensor, sizes: Tensor, threshold: float, widest: int, room: int) -> Tensor:
    """For each mask the number of edges up to its last, then the pixels of the first `room` edges."""
    cells, (left, top, right, bottom), (height, width) = masks.shape[1], boxes.T, sizes.T
    with torch.autocast(masks.device.type, enabled=False):
        columns = _spread(left[:, None], right[:, None], masks.shape[2], width[:, None], widest) @ masks.mT
    first, last = (top.floor() - 1).clamp(min=0).minimum(height), (bottom.ceil() + 1).clamp(min=0).minimum(height)
    # A box of no height shows the middle of the mask in all its rows.
    flat, middle = top == bottom, (columns[..., (cells - 1) // 2] + columns[..., cells // 2]) / 2
    top, bottom = torch.where(flat, first - 1, top), torch.where(flat, last + 1, bottom)
    columns = F.pad(torch.where(flat[:, None, None], middle[..., None], columns), (1, 1))

    inside = columns >= threshold
    totals = (inside[..., 1:] != inside[..., :-1]).flatten().cumsum(0, dtype=torch.int32)
    wanted = torch.arange(1, room + 1, dtype=torch.int32, device=masks.device)
    places = torch.searchsorted(totals, wanted).clamp_(max=len(totals) - 1)
    line = places // (cells + 1)
    owner, cell = line // widest, places % (cells + 1)
    before, after = columns.flatten()[places + line], columns.flatten()[places + line + 1]
    top, bottom, first, last = torch.stack([top, bottom, first, last])[:, owner]
    share = (cell - 0.5 + (threshold - before) / (after - before)) / cells
    rows = (top + share * (bottom - top) - 0.5).ceil().nan_to_num().clamp(first, last).long()
    return torch.cat([totals.view(len(masks), -1)[:, -1], (line % widest * height[owner] + rows).int()])


def _spread(start: Tensor, end: Tensor, cells: int, length: Tensor, longest: int) -> Tensor:
    """(N, longest, cells) bilinear weights."""
    pixels = torch.arange(0.5, longest, device=start.device)
    share = ((pixels - start) / (end - start)).nan_to_num_(0.5, 0.5, 0.5)
    near = (pixels > start.floor() - 1) & (pixels < (end.ceil() + 1).minimum(length))
    positions = torch.where(near, share * cells, -1)[..., None]
    return (1 - (positions - torch.arange(0.5, cells, device=start.device)).abs_()).clamp_(min=0)


def _encode(edges: list[np.ndarray], sizes: list[tuple[int, ...]]) -> list[Rle]:
    """All masks of one size at once. A run of no length is no run, so equal edges cancel in pairs."""
    rles: dict[int, Rle] = {}
    for height, width in set(sizes):
        members, area = [index for index, size in enumerate(sizes) if size == (height, width)], height * width
        starts = np.arange(len(members)) * (area + 1)
        parts = [
            part
            for index, start in zip(members, starts, strict=True)
            for part in (edges[index][edges[index] < area] + start, [start + area])
        ]
        ends = np.concatenate(parts)
        lasts = np.flatnonzero(np.diff(ends, append=-1))
        ends = ends[lasts[np.diff(lasts, prepend=-1) & 1 == 1]]
        rles.update(zip(members, encode_ends(ends % (area + 1), height, width), strict=True))
    return [rles[index] for index in range(len(sizes))]
