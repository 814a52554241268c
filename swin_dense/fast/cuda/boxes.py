"""Decoding boxes and NMS without waiting for the GPU: every shape is known beforehand."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from swin_dense.fast.cuda.launch import launch, power_of_two

LARGEST_GROUP = 4096  # boxes that one program can hold in registers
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


def suppress(boxes: Tensor, scores: Tensor, settings: Mapping[str, Any], most: int) -> Tensor:
    """NMS in each group of (B, groups, N, 4) boxes: the scores of its `most` best that stay, and -1 for the others."""
    batch, groups, count = scores.shape
    boxes, scores = boxes.contiguous(), scores.contiguous()
    soft, kept = settings.get('type') == 'soft_nms', torch.empty_like(scores)
    numbers = (settings['iou_threshold'], settings.get('sigma', 0.5), settings.get('min_score', 1e-3) if soft else 0)
    size = max(power_of_two(count), 1024)  # The number of proposals varies, and should not compile anything.
    constants = dict(METHOD=settings.get('method', 'linear') if soft else 'hard', BOXES=size, num_warps=size // 256)
    launch('boxes.suppress', batch * groups, boxes, scores, kept, count, most, *map(float, numbers), **constants)
    return kept
