"""A two-stage detector's heads for runs of a few hundred steps. They predict as mmdet's do, and learn otherwise.

mmdet's heads draw hundreds of random anchors and RoIs, most of them plain background, and teach each a yes or a no.
These take the few that there is most to learn from, and teach each how well its box fits.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from mmdet.models import CascadeRoIHead, RPNHead
from mmdet.registry import MODELS
from mmdet.structures.bbox import bbox2roi, bbox_cxcywh_to_xyxy, bbox_xyxy_to_cxcywh
from mmengine import ConfigDict
from mmengine.structures import InstanceData
from torch import Tensor
from torch.nn import functional as F

from swin_dense.fast.det.assignment import overlaps, pick
from swin_dense.fast.det.proposals import by_anchor
from swin_dense.fast.det.roi_heads import FastCascadeRoIHead
from swin_dense.fast.det.rpn_head import FastRPNHead
from swin_dense.fast.det.stages import box_outputs

_SHAPE_WEIGHT = 0.15  # of an anchor's misfit in size, beside that in place
_JITTER = (0.1, 0.15)  # standard deviations of a labelled box's centre, in its sides, and of the logs of those
_JITTERED_SHARE = 0.25  # of the RoIs
_USELESS, _PERFECT = 0.4, 0.9  # the IoUs that are taught the scores 0 and 1
_SCORE_WEIGHT = 2
_RARITY_POWER = -0.6  # of a class's count in an image
_NEVER = -1e4  # a logit


@dataclass(frozen=True)
class AnchorSettings:
    """`train_cfg.rpn`, for each image."""

    positives: int = 9  # anchors for each object
    negatives: int = 256  # the highest-scoring others


@dataclass(frozen=True)
class RoISettings:
    """`train_cfg.rcnn`, for each image."""

    rois: int = 48
    masks: int = 12
    thresholds: Sequence[float] = (0.4, 0.5, 0.6)  # the IoU from which each stage learns an RoI's class and box


@MODELS.register_module()
class LeanRPNHead(RPNHead):
    """Each object takes its nearest anchors, however small or thin it is. Their score is their own box's IoU."""

    def __init__(self, *arguments: Any, train_cfg: dict | None = None, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.settings = AnchorSettings(**train_cfg or {})

    def loss_by_feat(
        self,
        cls_scores: list[Tensor],
        bbox_preds: list[Tensor],
        batch_gt_instances: list[InstanceData],
        batch_img_metas: list[dict],
        batch_gt_instances_ignore: Any = None,
    ) -> dict:
        images, sizes = batch_gt_instances, [level.shape[2:] for level in cls_scores]
        anchors = torch.cat(self.prior_generator.grid_priors(sizes, device=cls_scores[0].device))
        logits, deltas = by_anchor(cls_scores, 1)[..., 0].float(), by_anchor(bbox_preds, 4).float()
        matches = [nearest_anchors(anchors, image.bboxes, self.settings.positives) for image in images]
        places = torch.cat([index * len(anchors) + chosen for index, (chosen, _) in enumerate(matches)])
        owners = [(image, objects) for image, (_, objects) in zip(images, matches, strict=True)]
        truth = torch.cat([image.bboxes[objects] for image, objects in owners])
        weights = torch.cat([rarity(image.labels[objects]) for image, objects in owners])
        boxes = self.bbox_coder.decode(anchors[places % len(anchors)], deltas.flatten(0, 1)[places])

        others = logits.flatten().index_fill(0, places, _NEVER).view_as(logits)
        hardest = others.topk(min(self.settings.negatives, len(anchors)), sorted=False).values.flatten()
        scores = torch.cat([logits.flatten()[places], hardest])
        fits = F.pad(_paired_overlaps(boxes, truth), (0, len(hardest)))
        score_weights = F.pad(weights, (0, len(hardest)), value=1)
        count = max(len(places), self.settings.positives)
        return dict(
            loss_rpn_cls=self.loss_cls(scores[:, None], fits[:, None], score_weights, avg_factor=count),
            # Training in several processes waits for a gradient of every weight.
            loss_rpn_bbox=self.loss_bbox(boxes, truth, weights, avg_factor=count) if len(boxes) else boxes.sum(),
        )


def rarity(labels: Tensor) -> Tensor:
    """Weights with a mean of 1, so that an image's many objects of one class do not drown its few of another."""
    weights = labels.bincount()[labels] ** _RARITY_POWER
    return weights / weights.mean()


def nearest_anchors(anchors: Tensor, boxes: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The anchors that are among the `count` nearest to a box in place and size, and the nearest such box of each."""
    if not len(boxes):
        return (anchors.new_zeros(0, dtype=torch.long),) * 2  # type: ignore[return-value]
    anchors, boxes = bbox_xyxy_to_cxcywh(anchors).T.contiguous(), bbox_xyxy_to_cxcywh(boxes).T[..., None]
    sides = boxes[2:].clamp(min=1)
    distances = ((anchors[:2, None] - boxes[:2]) / sides).square_().sum(0)
    distances += _SHAPE_WEIGHT * (anchors[2:, None].log() - sides.log()).square_().sum(0)
    near, places = distances.topk(min(count, distances.shape[1]), largest=False, sorted=False)
    near, objects = distances.fill_(torch.inf).scatter_(1, places, near).min(0)
    chosen = near.isfinite().nonzero()[:, 0]
    return chosen, objects[chosen]


@MODELS.register_module()
class LeanCascadeRoIHead(CascadeRoIHead):
    """All stages refine the same few RoIs. With `one_mask_head`, the stages share that."""

    def __init__(
        self, *arguments: Any, one_mask_head: bool = False, train_cfg: dict | None = None, **options: Any
    ) -> None:
        super().__init__(*arguments, **options)
        self.settings = RoISettings(**train_cfg or {})
        if len(self.settings.thresholds) < self.num_stages:
            raise ValueError(f'train_cfg.rcnn.thresholds needs one for each of the {self.num_stages} stages.')
        if self.with_mask and one_mask_head:
            del self.mask_head[1:]

    def loss(self, x: Sequence[Tensor], rpn_results_list: list[InstanceData], batch_data_samples: list) -> dict:
        images = [sample.gt_instances for sample in batch_data_samples]
        drawn = [self._choose_rois(found.bboxes, image) for found, image in zip(rpn_results_list, images, strict=True)]
        boxes, losses = list(map(_clipped, drawn, batch_data_samples)), dict[str, Tensor]()
        for stage in range(self.num_stages):
            terms, refined = self._stage_losses(stage, x, boxes, images)
            losses |= {f's{stage}.{name}': self.stage_loss_weights[stage] * value for name, value in terms.items()}
            boxes = list(map(_clipped, refined.split(list(map(len, boxes))), batch_data_samples))
        for stage in range(len(self.mask_head) if self.with_mask else 0):
            losses[f's{stage}.loss_mask'] = self.stage_loss_weights[stage] * self._mask_loss(stage, x, boxes, images)
        return losses

    def _choose_rois(self, proposals: Tensor, image: InstanceData) -> Tensor:
        """Labelled boxes that are moved a little, and proposals with a chance that falls with their rank.

        The former give the heads something to learn from the first step on, and favour the image's rarer classes.
        """
        jittered = proposals[:0]
        if len(image):
            count = math.ceil(_JITTERED_SHARE * self.settings.rois)
            objects = torch.multinomial(rarity(image.labels), count, replacement=True)
            jittered = _jittered(image.bboxes[objects])
        ranks = torch.arange(1, len(proposals) + 1, device=proposals.device)
        return torch.cat([jittered, proposals[_draw(1 / ranks, self.settings.rois - len(jittered))].float()])

    def _stage_losses(
        self, stage: int, x: Sequence[Tensor], boxes: list[Tensor], images: list[InstanceData]
    ) -> tuple[dict[str, Tensor], Tensor]:
        """The losses and the refined boxes. Whether there is an object, and which class it has, are taught apart."""
        head, rois = self.bbox_head[stage], bbox2roi(boxes)
        ious, _, truth, labels = map(torch.cat, zip(*map(_match, boxes, images), strict=True))
        logits, deltas = box_outputs(self, stage, x, rois, {})
        deltas = deltas if head.reg_class_agnostic else pick(deltas.unflatten(1, (-1, 4)), labels[:, None])[:, 0]
        refined, classes = head.bbox_coder.decode(rois[:, 1:], deltas), logits[:, :-1]
        # The log of the odds that prediction's softmax gives to any class against the background.
        presence = classes.logsumexp(1) - logits[:, -1]
        worth = ((_paired_overlaps(refined, truth) - _USELESS) / (_PERFECT - _USELESS)).clamp(0, 1)
        positive = (ious >= self.settings.thresholds[stage]).float()
        count = positive.sum().clamp(min=1)
        terms = dict(
            loss_score=_SCORE_WEIGHT * F.binary_cross_entropy_with_logits(presence, worth),
            loss_cls=head.loss_cls(F.pad(classes, (0, 1), value=_NEVER), labels, positive, avg_factor=count),
            loss_bbox=(head.loss_bbox(refined, truth, reduction_override='none') * positive).sum() / count,
        )
        return terms, refined.detach()

    def _mask_loss(self, stage: int, x: Sequence[Tensor], boxes: list[Tensor], images: list[InstanceData]) -> Tensor:
        """On some of the last stage's boxes, which are what prediction draws masks in."""
        chosen = []
        for part, image in zip(boxes, images, strict=True):
            ious, objects, _, labels = _match(part, image)
            places = (ious >= 0.5).nonzero()[:, 0]
            places = places[_draw(rarity(labels[places]), self.settings.masks)]
            fields = dict(pos_priors=part, pos_assigned_gt_inds=objects, pos_gt_labels=labels)
            chosen.append(SimpleNamespace(**{name: values[places] for name, values in fields.items()}))
        logits = self._mask_forward(stage, x, bbox2roi([part.pos_priors for part in chosen]))['mask_preds'].float()
        losses = self.mask_head[stage].loss_and_target(logits, chosen, images, ConfigDict(mask_size=logits.shape[-1]))
        return losses['loss_mask']['loss_mask']

    def _mask_forward(self, stage: int, x: Sequence[Tensor], rois: Tensor) -> dict[str, Tensor]:
        return super()._mask_forward(stage % len(self.mask_head), x, rois)


def _draw(weights: Tensor, count: int) -> Tensor:
    """Up to `count` different places. The heavier ones are the likelier."""
    return (torch.rand_like(weights) / weights).argsort()[:count]


def _jittered(boxes: Tensor) -> Tensor:
    (centres, sides), (moves, growths) = bbox_xyxy_to_cxcywh(boxes).chunk(2, 1), torch.randn_like(boxes).chunk(2, 1)
    moved = [centres + _JITTER[0] * moves * sides, sides * (_JITTER[1] * growths).exp()]
    return bbox_cxcywh_to_xyxy(torch.cat(moved, 1))


def _match(boxes: Tensor, image: InstanceData) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """For each box: its highest IoU with an object, and that object's number, box and label."""
    if not len(image):
        zeros = boxes.new_zeros(len(boxes), dtype=torch.long)
        return zeros.float(), zeros, torch.zeros_like(boxes), zeros
    ious, objects = overlaps(boxes[None], image.bboxes[None])[0].max(1)
    return ious, objects, image.bboxes[objects], image.labels[objects]


def _paired_overlaps(boxes: Tensor, truth: Tensor) -> Tensor:
    return overlaps(boxes.detach()[:, None], truth[:, None]).flatten()


def _clipped(boxes: Tensor, sample: Any) -> Tensor:
    height, width = sample.img_shape[:2]
    return torch.stack([boxes[:, ::2].clamp(0, width), boxes[:, 1::2].clamp(0, height)], 2).flatten(1)


@MODELS.register_module()
class FastLeanRPNHead(LeanRPNHead, FastRPNHead):
    pass


@MODELS.register_module()
class FastLeanCascadeRoIHead(LeanCascadeRoIHead, FastCascadeRoIHead):
    pass
