"""Decoding boxes and NMS without waiting for the GPU: every shape is known beforehand."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from swin_dense.fast.cuda.launch import launch, power_of_two

_LARGEST_GROUP = 4096  # boxes that one program can hold in registers
_DECODED_AT_ONCE = 256


def decode(
    priors: Tensor, deltas: Tensor, means: Sequence[float], stds: Sequence[float], ratio: float, shape: Any
) -> Tensor:
    """(N, 4) boxes from as many priors and deltas, clipped to an image of `shape` if there is one. No gradients."""
    priors, deltas = priors if priors.stride(1) == 1 else priors.contiguous(), deltas.contiguous()
    boxes, count = torch.empty_like(deltas), len(deltas)
    limits = (-math.inf, math.inf, math.inf) if shape is None else (0.0, float(shape[0]), float(shape[1]))
    constants = dict(MEANS=tuple(means), STDS=tuple(stds), LIMIT=abs(math.log(ratio)), BOXES=_DECODED_AT_ONCE)
    programs = -(-count // _DECODED_AT_ONCE)
    launch('boxes.decode', programs, priors, deltas, boxes, count, priors.stride(0), *limits, **constants)
    return boxes


def covers_nms(settings: Mapping[str, Any] | None, boxes: int) -> bool:
    """Whether `best_after_nms` follows these settings of mmcv's `batched_nms`, for groups of that many boxes."""
    known = {'type', 'iou_threshold', 'split_thr', 'sigma', 'min_score', 'method'}
    if not settings or 'iou_threshold' not in settings or settings.keys() - known:
        return False
    soft = settings.get('type') == 'soft_nms' and settings.get('method', 'linear') in ('linear', 'gaussian')
    return (soft or settings.get('type', 'nms') == 'nms') and 0 < boxes <= _LARGEST_GROUP


def best_after_nms(
    boxes: Tensor, scores: Tensor, settings: Mapping[str, Any], most: int
) -> list[tuple[Tensor, Tensor, Tensor]]:
    """NMS inside each group. For each image: the `most` best boxes that stay, their scores and their groups.

    Args:
        boxes: (B, groups, N, 4).
        scores: (B, groups, N). A negative one marks a box that takes no part.
    """
    batch, groups, count = scores.shape
    boxes, scores = boxes.contiguous(), scores.contiguous()
    soft, kept = settings.get('type') == 'soft_nms', torch.empty_like(scores)
    numbers = (settings['iou_threshold'], settings.get('sigma', 0.5), settings.get('min_score', 1e-3) if soft else 0)
    size = max(power_of_two(count), 1024)  # The number of proposals varies, and should not compile anything.
    constants = dict(METHOD=settings.get('method', 'linear') if soft else 'hard', BOXES=size, num_warps=size // 256)
    launch('boxes.suppress', batch * groups, boxes, scores, kept, count, most, *map(float, numbers), **constants)
    best, places = kept.flatten(1).topk(min(most, groups * count))
    chosen = boxes.flatten(1, 2).gather(1, places[..., None].expand(-1, -1, 4))
    images = zip(chosen, best, places // count, (best >= 0).sum(1).tolist(), strict=True)
    return [(found[:length], values[:length], labels[:length]) for found, values, labels, length in images]
