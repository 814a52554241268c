"""Exact soft-NMS (Bodla et al., 2017), quick because boxes that do not overlap never meet.

The boxes are sorted by their left edge, so all that can touch one box lie in a run around it. Where the runs leave a
gap, as they do between the classes of a batched call, the problem falls apart into groups.
"""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor

METHODS = ('naive', 'linear', 'gaussian')  # in the order of mmcv's codes

_SMALLEST_GROUP = 64  # below this, setting up a group costs more than splitting saves
_LARGEST_TABLE = 2048  # boxes; a larger group computes each pick's decay when it is needed
_TABLE_ROWS = 64  # computed at a time, to stay in cache


def soft_nms(
    boxes: Tensor,
    scores: Tensor,
    iou_threshold: float = 0.3,
    sigma: float = 0.5,
    min_score: float = 1e-3,
    method: str = 'linear',
) -> tuple[Tensor, Tensor]:
    """Return the indices of the (N, 4) xyxy boxes that stay, and their decayed scores, best first.

    The best box always stays, as in mmcv. Boxes with equal scores may be picked in another order than mmcv's.
    """
    if not len(boxes):
        return torch.zeros_like(scores, dtype=torch.long), scores
    corners = boxes.numpy(force=True)
    order = np.argsort(corners[:, 0], kind='stable')
    x1, y1, x2, y2 = (corners[order, column] for column in range(4))
    edges = np.stack([x1, y1, x2, y2, (x2 - x1) * (y2 - y1)])
    final = scores.numpy(force=True)[order]

    decay = partial(_decay, method=method, iou_threshold=iou_threshold, sigma=sigma)
    starts, stops = np.searchsorted(np.fmax.accumulate(x2), x1), np.searchsorted(x1, x2)
    if method == 'naive' and iou_threshold <= 0:  # the one setting in which distant boxes do interact
        starts[:], stops[:] = 0, len(order)
    for group in _groups(starts):
        runs = np.clip(np.stack([starts[group], stops[group]], axis=1), group.start, group.stop) - group.start
        final[group] = _pick_greedily(final[group], _decay_rows(edges[:, group], runs, decay), min_score)

    ranking = np.lexsort((order, -final))[: max(1, np.count_nonzero(final >= min_score))]
    return torch.from_numpy(order[ranking]).to(boxes.device), torch.from_numpy(final[ranking]).to(scores.device)


def _groups(starts: np.ndarray) -> Iterator[slice]:
    """Cut the sorted boxes at places that no box reaches across."""
    begin = 0
    for gap in np.flatnonzero(starts >= np.arange(len(starts))).tolist():
        if gap - begin >= _SMALLEST_GROUP:
            yield slice(begin, gap)
            begin = gap
    yield slice(begin, len(starts))


def _decay(picked: np.ndarray, others: np.ndarray, method: str, iou_threshold: float, sigma: float) -> np.ndarray:
    """The factor that picking a box applies to another's score. Both hold x1, y1, x2, y2 and area on axis 0."""
    width = np.minimum(picked[2], others[2]) - np.maximum(picked[0], others[0])
    height = np.minimum(picked[3], others[3]) - np.maximum(picked[1], others[1])
    shared = width.clip(0) * height.clip(0)
    iou = shared / np.maximum(picked[4] + others[4] - shared, 1e-30)
    if method == 'gaussian':
        return np.exp(-iou * iou / sigma)
    return 1 - iou * (iou >= iou_threshold) if method == 'linear' else iou < iou_threshold


def _decay_rows(
    edges: np.ndarray, runs: np.ndarray, decay: Callable[..., np.ndarray]
) -> Callable[[int], tuple[slice, np.ndarray]]:
    """Return a function from a picked box to the run of boxes that it may touch and their factors."""
    count = len(runs)
    if count > _LARGEST_TABLE:
        slices = [slice(*run) for run in runs.tolist()]
        return lambda box: (slices[box], decay(edges[:, box], edges[:, slices[box]]))

    blocks = []
    for first in range(0, count, _TABLE_ROWS):
        rows = slice(first, first + _TABLE_ROWS)
        run = slice(int(runs[rows, 0].min()), int(runs[rows, 1].max()))
        blocks.append((run, decay(edges[:, rows, None], edges[:, None, run])))

    def look_up(box: int) -> tuple[slice, np.ndarray]:
        run, table = blocks[box // _TABLE_ROWS]
        return run, table[box % _TABLE_ROWS]

    return look_up


def _pick_greedily(
    scores: np.ndarray, decay_row: Callable[[int], tuple[slice, np.ndarray]], min_score: float
) -> np.ndarray:
    """Return each box's score when it was picked, or the score under `min_score` that it was left with."""
    waiting, picked = scores.copy(), np.zeros_like(scores)
    while True:
        best = int(waiting.argmax())
        score = waiting[best]
        if not (score >= min_score and score > 0):
            return picked + waiting
        picked[best], waiting[best] = score, 0
        run, factors = decay_row(best)
        waiting[run] *= factors
