"""RetinaNet, ATSS, FCOS, GFL and the like as one function from tensors to tensors, on the terms of `inference`."""

from typing import Any

import torch
from mmdet.models import GFLHead
from mmdet.models.dense_heads.base_dense_head import BaseDenseHead
from mmdet.models.task_modules import AnchorGenerator, DeltaXYWHBBoxCoder, DistancePointBBoxCoder, MlvlPointGenerator
from torch import Tensor

from swin_dense.fast.accelerator.transfer import constant
from swin_dense.fast.det.assignment import pick
from swin_dense.fast.det.inference import Detections
from swin_dense.fast.det.nms import best_after_nms, covers_nms
from swin_dense.fast.det.proposals import best_of_level, clip

_STEPS = ('predict', 'predict_by_feat', '_predict_by_feat_single', '_bbox_post_process')


def dense_obstacle(head: Any) -> str | None:
    """The part of a head that `detect_densely` does not follow, if there is one."""
    name, usual = type(head).__name__, GFLHead if isinstance(head, GFLHead) else BaseDenseHead
    if any(getattr(type(head), step, None) is not getattr(usual, step) for step in _STEPS):
        return f'{name}, which decodes in its own way'
    if not getattr(head, 'use_sigmoid_cls', False) or getattr(head.loss_cls, 'custom_cls_channels', False):
        return f'a {name} whose scores are not sigmoids'
    coder, test = head.bbox_coder, head.test_cfg or {}
    if type(head.prior_generator) not in (AnchorGenerator, MlvlPointGenerator):
        return type(head.prior_generator).__name__
    if type(coder) not in (DeltaXYWHBBoxCoder, DistancePointBBoxCoder) or coder.use_box_type or not coder.clip_border:
        return f'this {type(coder).__name__}'
    # mmdet measures `min_bbox_size` in the pixels of the original image.
    counted = min(test.get('nms_pre', 0), test.get('max_per_img', 0)) > 0 and test.get('min_bbox_size', 0) <= 0
    return None if counted and covers_nms(test.get('nms')) else f'the test_cfg {dict(test)}'


def detect_densely(
    model: Any, images: Tensor, limits: Tensor, may_wait: bool = False, floor: Tensor | None = None
) -> Detections:
    """`inference.detect` for a single stage. As in mmdet, `floor` meets the scores before centre-ness lowers them."""
    head = model.bbox_head
    test, outputs = head.test_cfg, zip(*head(model.extract_feat(images)), strict=True)
    levels = [_best_anchors(head, level, *maps) for level, maps in enumerate(outputs)]
    best, logits, moves, *factors, priors = (torch.stack(parts, 1).float() for parts in zip(*levels, strict=True))
    boxes = clip(_decode(head, priors, moves), limits)

    # A level's best pairs of anchor and class are all among its best anchors.
    logits, pairs = torch.where(best[..., None] > -torch.inf, logits, -torch.inf).flatten(2).topk(test.nms_pre)
    anchors, labels, scores = pairs // head.cls_out_channels, pairs % head.cls_out_channels, logits.sigmoid()
    real = (logits > -torch.inf) & (scores > (test.get('score_thr', 0) if floor is None else floor))
    for factor in factors:
        scores = scores * factor[..., 0].gather(2, anchors).sigmoid()
    boxes = boxes.gather(2, anchors[..., None].expand(-1, -1, -1, 4))
    if test.get('min_bbox_size', -1) >= 0:
        real = real & (boxes[..., 2:] > boxes[..., :2]).all(3)

    # As in mmcv, moving the classes apart lets one NMS serve them all.
    boxes, labels, scores = boxes.flatten(1, 2), labels.flatten(1), torch.where(real, scores, -1).flatten(1)
    apart = boxes + labels[..., None] * (limits.max() + 1)
    found = best_after_nms(apart[:, None], scores[:, None], test.nms, test.max_per_img, may_wait)
    return Detections(pick(boxes, found.places), found.scores, labels.gather(1, found.places), found.exact)


def _best_anchors(head: Any, level: int, logits: Tensor, *others: Tensor) -> tuple:
    best = logits.unflatten(1, (-1, head.cls_out_channels)).amax(2)
    return best_of_level(head.prior_generator, level, head.test_cfg.nms_pre, best, logits, *others)


def _decode(head: Any, priors: Tensor, moves: Tensor) -> Tensor:
    """(B, levels, N, 4) boxes."""
    if isinstance(head, GFLHead):
        strides = constant(tuple(stride for stride, _ in head.prior_generator.strides), moves.device)
        # Its own `integral` is a matrix product, which autocast and runtimes would round.
        shares = moves.unflatten(3, (4, -1)).softmax(4)
        priors, moves = head.anchor_center(priors), (shares * head.integral.project).sum(4) * strides[:, None, None]
    return head.bbox_coder.decode(priors.flatten(0, 2), moves.flatten(0, 2)).view(moves.shape)
