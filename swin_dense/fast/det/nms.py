"""NMS inside groups of boxes, such as levels or classes, with shapes that do not depend on the boxes."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from mmcv.ops import batched_nms
from torch import Tensor
from torchvision.ops import nms

from swin_dense.fast.choose import choose
from swin_dense.fast.cuda import boxes as kernels
from swin_dense.fast.det.assignment import overlaps, pick
from swin_dense.ops.modes import is_exporting

Settings = Mapping[str, Any]  # those of mmcv's `batched_nms`

_ROUNDS = 24  # each settles one more link of a chain of boxes that suppress one another
_LARGEST_MATRIX, _MOST_MATRICES = 3072, 8


class Picks(NamedTuple):
    """The best boxes of each image, in order. A negative score marks a place that no box fills."""

    boxes: Tensor  # (B, K, 4)
    scores: Tensor  # (B, K)
    groups: Tensor  # (B, K)
    exact: Tensor  # one boolean. It is true wherever waiting was allowed.
    places: Tensor  # (B, K), among the groups end to end


def covers_nms(settings: Settings | None) -> bool:
    known = {'type', 'iou_threshold', 'split_thr', 'sigma', 'min_score', 'method'}
    if not settings or 'iou_threshold' not in settings or settings.keys() - known:
        return False
    soft = settings.get('type') == 'soft_nms' and settings.get('method', 'linear') in ('linear', 'gaussian')
    return soft or settings.get('type', 'nms') == 'nms'


def best_after_nms(boxes: Tensor, scores: Tensor, settings: Settings, most: int, may_wait: bool = True) -> Picks:
    """The `most` best of (B, groups, N, 4) boxes that stay. A negative score marks a box that takes no part.

    Unless it `may_wait` for the device, it may give up on rare inputs, and says so in `exact`.
    """
    _, groups, count = scores.shape
    hard, exact = settings.get('type', 'nms') == 'nms', scores.new_ones((), dtype=torch.bool)
    path, most = choose('NMS', scores).path, min(most, groups * count)
    if is_exporting():
        from swin_dense.inference.export.operators import suppress  # needs the export extra

        kept = suppress(boxes.flatten(0, 1), scores.flatten(0, 1), settings['iou_threshold'], most).view(scores.shape)
    elif path == 'triton' and count <= kernels.LARGEST_GROUP:
        kept = kernels.suppress(boxes, scores, settings, most)
    elif path == 'plain' or not hard:
        rows = torch.cat([boxes, scores[..., None]], 3).cpu()  # in one transfer
        kept = torch.stack([_with_mmcv(image[..., :4], image[..., 4], settings) for image in rows]).to(scores.device)
    elif may_wait or count > _LARGEST_MATRIX:
        kept = _with_torchvision(boxes, scores, settings['iou_threshold'])
    else:
        kept, exact = _with_matrices(boxes, scores, settings['iou_threshold'], most)
    best, places = kept.flatten(1).topk(most)
    return Picks(pick(boxes.flatten(1, 2), places), best, places // count, exact, places)


def _with_mmcv(boxes: Tensor, scores: Tensor, settings: Settings) -> Tensor:
    """The (groups, N) scores of one image, with -1 for the boxes that go."""
    kept, places = scores.new_full((scores.numel(),), -1), (scores.flatten() >= 0).nonzero()[:, 0]
    if len(places):
        # Group by group. A joint NMS would spend most of its time on boxes that cannot suppress each other.
        settings = {**settings, 'split_thr': 0} if settings.get('type', 'nms') == 'nms' else dict(settings)
        groups = places // scores.shape[1]
        found, staying = batched_nms(boxes.flatten(0, 1)[places], scores.flatten()[places], groups, settings)
        kept[places[staying]] = found[:, 4]
    return kept.view(scores.shape)


def _with_torchvision(boxes: Tensor, scores: Tensor, threshold: float) -> Tensor:
    """Several groups in each call, moved apart. It compares all pairs, which limits their number."""
    boxes, values, kept = boxes.flatten(0, 1), scores.flatten(0, 1), []
    step = max(8 * _LARGEST_MATRIX // values.shape[1], 1)
    shifts = torch.arange(len(values), device=values.device) % step * (boxes.nan_to_num().amax() + 1)
    for corners, part in zip((boxes + shifts[:, None, None]).split(step), values.split(step), strict=True):
        staying = nms(corners.flatten(0, 1), part := part.flatten(), threshold)
        kept.append(torch.full_like(part, -1).index_copy_(0, staying, part[staying]))
    return torch.cat(kept).view(scores.shape)


def _with_matrices(boxes: Tensor, scores: Tensor, threshold: float, most: int) -> tuple[Tensor, Tensor]:
    """Cluster-NMS (Zheng et al., 2020). Of many groups, only the best boxes are compared.

    Greedy NMS is the fixed point of one rule: a box stays if no better box that stays overlaps it.
    """
    shape, count = scores.shape, scores.shape[2]
    if shape[1] > _MOST_MATRICES:
        boxes, scores = boxes.flatten(1, 2)[:, None], scores.flatten(1)[:, None]
    boxes, scores = boxes.flatten(0, 1), scores.flatten(0, 1)
    best, places = scores.topk(min(scores.shape[1], _LARGEST_MATRIX))
    boxes, real, groups = pick(boxes, places), best >= 0, places // count
    beats = ((overlaps(boxes, boxes) > threshold) & (groups[:, :, None] == groups[:, None])).triu(1).half()
    stays = real = real[:, None].half()
    with torch.autocast(scores.device.type, enabled=False):
        for _ in range(_ROUNDS):
            before, stays = stays, torch.baddbmm(real, stays, beats, alpha=-1).relu_()
    complete = (stays[:, 0].float().sum(1) >= most) | ((scores >= 0).sum(1) <= best.shape[1])
    kept = torch.full_like(scores, -1).scatter_(1, places, torch.where(stays[:, 0] > 0, best, -1))
    return kept.view(shape), (before == stays).all() & complete.all()
