"""Faster, Mask and Cascade R-CNN and HTC as one function from tensors to tensors.

Its shapes follow from those of its inputs, and it needs no value from the device. Prediction, validation, CUDA graphs
and export all run it.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from swin_dense.fast.det.assignment import pick
from swin_dense.fast.det.nms import best_after_nms
from swin_dense.fast.det.proposals import clip, propose
from swin_dense.fast.det.stages import box_outputs, context_of, mask_probabilities, per_stage
from swin_dense.ops.modes import is_eager, is_exporting


class Detections(NamedTuple):
    """Each image's objects, best first, in the pixels of the input. A negative score marks an empty place."""

    boxes: Tensor  # (B, K, 4)
    scores: Tensor  # (B, K)
    labels: Tensor  # (B, K)
    exact: Tensor  # see `best_after_nms`
    masks: Tensor | None = None  # (B, K, h, w) probabilities inside the boxes


def detect(
    model: Any, images: Tensor, limits: Tensor, may_wait: bool = False, floor: Tensor | None = None
) -> Detections:
    """From normalised, padded (B, C, H, W) images. (B, 4) `limits` hold each one's own width and height, twice.

    `floor` takes the place of the config's `score_thr`.
    """
    levels, rpn, heads = model.extract_feat(images), model.rpn_head, model.roi_head
    objectness, deltas = rpn(levels)
    proposals = propose(rpn, objectness, deltas, limits, rpn.test_cfg, may_wait)
    context, test, real = context_of(heads, levels), heads.test_cfg, proposals.scores >= 0

    classify = partial(_classify, heads, levels, context)
    boxes, scores = _for_real_rows(
        classify, real, _as_rois(proposals.boxes), limits[:, None].expand_as(proposals.boxes)
    )
    scores = torch.where((scores > (test.score_thr if floor is None else floor)) & real[..., None], scores, -1).mT
    found = best_after_nms(boxes.transpose(1, 2).expand(*scores.shape, 4), scores, test.nms, test.max_per_img, may_wait)
    detections = Detections(found.boxes, found.scores, found.groups, proposals.exact & found.exact)
    if not heads.with_mask:
        return detections

    def segment(rois: Tensor, labels: Tensor) -> list[Tensor]:
        return [mask_probabilities(heads, levels, rois, labels, context)]

    real = found.scores >= 0
    (masks,) = _for_real_rows(segment, real, _as_rois(found.boxes), found.groups)
    return detections._replace(masks=torch.where(real[..., None, None], masks, 0))


def _classify(heads: Any, levels: Sequence[Tensor], context: dict, rois: Tensor, limits: Tensor) -> list[Tensor]:
    """(R, classes or 1, 4) boxes and (R, classes) scores. Each stage moves the RoIs for the next."""
    votes, stages = [], per_stage(heads, 'bbox_head')
    for stage, head in enumerate(stages):
        logits, deltas = box_outputs(heads, stage, levels, rois, context)
        deltas, last = deltas.unflatten(1, (-1, 4)), stage == len(stages) - 1
        if not (last or head.reg_class_agnostic):
            deltas = pick(deltas, logits[:, :-1].argmax(1, keepdim=True))
        priors = rois[:, None, 1:].expand_as(deltas)
        boxes = clip(head.bbox_coder.decode(priors.flatten(0, 1), deltas.flatten(0, 1)).view(deltas.shape), limits)
        rois = torch.cat([rois[:, :1], boxes[:, 0]], 1)
        votes.append(logits)
    return [boxes, torch.stack(votes).mean(0).softmax(1)[:, :-1]]


def _as_rois(boxes: Tensor) -> Tensor:
    """(B, N, 4) boxes behind the number of their image."""
    numbers = torch.arange(boxes.shape[0], dtype=boxes.dtype, device=boxes.device)
    return torch.cat([numbers[:, None, None].expand(-1, boxes.shape[1], 1), boxes], 2)


def _for_real_rows(function: Callable[..., list[Tensor]], real: Tensor, *inputs: Tensor) -> list[Tensor]:
    """Call a function of rows on (B, N, ...) inputs. A CPU, which has no device to wait for, skips the empty ones."""
    rows = [x.flatten(0, 1) for x in inputs]
    if not (is_exporting() or (real.is_cpu and is_eager() and not real.all())):
        return [x.unflatten(0, real.shape) for x in function(*rows)]
    # The first row always takes part, so that no layer meets an empty batch.
    chosen = (real.flatten() | (torch.arange(real.numel()) == 0)).nonzero()[:, 0]
    torch._check(chosen.shape[0] > 0)
    outputs = function(*(x[chosen] for x in rows))
    return [x.new_zeros(real.numel(), *x.shape[1:]).index_copy_(0, chosen, x).unflatten(0, real.shape) for x in outputs]
