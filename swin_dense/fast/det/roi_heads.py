"""RoI heads that train on an accelerator with one wait for each stage instead of dozens."""

from collections.abc import Sequence
from itertools import accumulate
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from mmdet import models
from mmdet.models.losses import accuracy
from mmdet.registry import MODELS
from torch import Tensor

from swin_dense.fast.accelerator.transfer import upload
from swin_dense.fast.choose import Choice, choose
from swin_dense.fast.det.assignment import (
    IGNORED,
    Objects,
    assign,
    generalised_overlaps,
    is_covered,
    padded,
    pick,
    sample,
)
from swin_dense.fast.det.box_heads import BatchedBoxes
from swin_dense.fast.det.mask_heads import CompactMasks
from swin_dense.fast.det.proposals import clip
from swin_dense.fast.det.roi_extractor import FastSingleRoIExtractor
from swin_dense.fast.det.stages import box_outputs, is_cascade, per_stage
from swin_dense.fast.layers import Twin


class _Drawn(NamedTuple):
    """A stage's (B, M) sample. An image's first `totals` count, and its first `found` match an object."""

    boxes: Tensor
    matches: Tensor
    labels: Tensor
    proposed: Tensor  # The labelled boxes are candidates too, but do not pass on to the next stage.
    totals: list[int]
    found: list[int]

    def positives(self) -> list[SimpleNamespace]:
        """What the mask heads read of mmdet's sampling results."""
        return [
            SimpleNamespace(pos_priors=a[:count], pos_assigned_gt_inds=b[:count], pos_gt_labels=c[:count])
            for a, b, c, count in zip(self.boxes, self.matches, self.labels, self.found, strict=True)
        ]


class BatchedStages(Twin):
    def choices(self, x: Tensor) -> list[Choice]:
        return [self.choose_loss(x)]

    def has_plain_outputs(self: Any) -> bool:
        """Whether the heads give what mmdet's usual ones do."""
        boxes = self.with_bbox and all(
            isinstance(head, BatchedBoxes) and head.has_plain_outputs() for head in per_stage(self, 'bbox_head')
        )
        masks = not self.with_mask or all(isinstance(head, CompactMasks) for head in per_stage(self, 'mask_head'))
        return boxes and masks and not self.with_shared_head

    def choose_loss(self: Any, x: Tensor) -> Choice:
        covered = self.train_cfg and self.has_plain_outputs() and not (self.with_mask and self.share_roi_extractor)
        parts = (per_stage(self, name) for name in ('bbox_assigner', 'bbox_sampler', 'train_cfg'))
        covered = covered and all(
            is_covered(assigner, sampler) and sampler.add_gt_as_proposals and settings.pos_weight <= 0
            for assigner, sampler, settings in zip(*parts, strict=False)
        )
        return choose('RoI losses', x, covered)

    def batched_loss(
        self: Any, x: Sequence[Tensor], boxes: Tensor, allowed: Tensor, samples: list, limits: Tensor
    ) -> dict[str, Tensor]:
        """`loss`, from (B, N, 4) proposals of which the `allowed` ones are real."""
        images, (losses, context) = [image.gt_instances for image in samples], self._context_loss(x, samples)
        truth = Objects.of([image.bboxes for image in images]), padded([image.labels for image in images])
        interleaved = getattr(self, 'interleaved', False)
        for stage in range(len(per_stage(self, 'bbox_head'))):
            drawn = self._draw(stage, boxes, allowed, *truth)
            terms, refined = self._box_losses(stage, x, drawn, truth[0].matched(drawn.matches), context)
            if self.with_mask or not interleaved:  # mmdet's HTC refines its boxes in the mask branch.
                boxes, allowed = clip(refined, limits), drawn.proposed
            if self.with_mask:
                drawn = self._draw(stage, boxes, allowed, *truth) if interleaved else drawn
                if not is_cascade(self):
                    return terms | self.mask_loss(x, drawn.positives(), None, images)['loss_mask']
                terms |= self.mask_loss(stage, x, drawn.positives(), images, **context)['loss_mask']
            if not is_cascade(self):
                return terms
            weight = self.stage_loss_weights[stage]
            losses |= {f's{stage}.{name}': value * weight if 'loss' in name else value for name, value in terms.items()}
        return losses

    def _context_loss(self: Any, x: Sequence[Tensor], samples: list) -> tuple[dict, dict]:
        """The loss of HTC's semantic branch, and the arguments that pass its features on."""
        if not getattr(self, 'with_semantic', False):
            return {}, {}
        logits, features = self.semantic_head(x)
        labels = torch.stack([image.gt_sem_seg.sem_seg for image in samples])
        return {'loss_semantic_seg': self.semantic_head.loss(logits, labels)}, {'semantic_feat': features}

    def _draw(self, stage: int, boxes: Tensor, allowed: Tensor, objects: Objects, classes: Tensor) -> _Drawn:
        assigner, sampler, head = (per_stage(self, f'bbox_{name}')[stage] for name in ('assigner', 'sampler', 'head'))
        places, matches = sample(sampler, torch.cat([objects.places(), assign(assigner, objects, boxes, allowed)], 1))
        used, positive = matches != IGNORED, matches >= 0
        labels = torch.where(positive, classes.gather(1, matches.clamp(min=0)), head.num_classes)
        boxes, proposed = pick(torch.cat([objects.boxes, boxes], 1), places), used & (places >= classes.shape[1])
        # The one wait: padded rows would spoil the statistics of the box head's batch norms, and waste the mask head.
        return _Drawn(boxes, matches, labels, proposed, *torch.stack([used, positive]).sum(2).tolist())

    def _box_losses(
        self, stage: int, x: Sequence[Tensor], drawn: _Drawn, targets: Tensor, context: dict
    ) -> tuple[dict[str, Tensor], Tensor]:
        """The losses and the refined (B, M, 4) boxes."""
        head, (batch, width), boxes = per_stage(self, 'bbox_head')[stage], drawn.labels.shape, drawn.boxes
        runs = (range(0, batch * width, width), drawn.totals), (accumulate(drawn.totals, initial=0), drawn.found)
        rows, positives = (
            upload(torch.cat([start + torch.arange(n) for start, n in zip(*run, strict=False)]), boxes.device)
            for run in runs
        )
        rois = torch.cat([(rows // width)[:, None], boxes.flatten(0, 1)[rows]], 1)
        (logits, deltas), priors = box_outputs(self, stage, x, rois, context), rois[:, 1:]
        labels = drawn.labels.flatten()[rows]
        if not head.reg_class_agnostic:
            own = torch.where(labels == head.num_classes, logits[:, :-1].argmax(1), labels)
            deltas = pick(deltas.unflatten(1, (-1, 4)), own[:, None])[:, 0]
        terms = dict(loss_cls=head.loss_cls(logits, labels, avg_factor=len(rows)), acc=accuracy(logits, labels))

        moves, starts = deltas.index_select(0, positives), priors[positives]
        goals = targets.flatten(0, 1)[rows[positives]]
        if not len(positives):
            terms['loss_bbox'] = moves.sum()
        elif head.reg_decoded_bbox and type(loss := head.loss_bbox) is models.GIoULoss and loss.reduction == 'mean':
            # mmdet's would wait for the device, to upload its epsilon.
            fits = generalised_overlaps(head.bbox_coder.decode(starts, moves), goals, loss.eps)
            terms['loss_bbox'] = (1 - fits).sum() * (loss.loss_weight / len(rows))
        elif head.reg_decoded_bbox:
            terms['loss_bbox'] = head.loss_bbox(head.bbox_coder.decode(starts, moves), goals, avg_factor=len(rows))
        else:
            terms['loss_bbox'] = head.loss_bbox(moves, head.bbox_coder.encode(starts, goals), avg_factor=len(rows))
        refined = boxes.flatten(0, 1).index_copy(0, rows, head.bbox_coder.decode(priors, deltas.detach()))
        return terms, refined.view(boxes.shape)


@MODELS.register_module()
class FastStandardRoIHead(BatchedStages, models.StandardRoIHead):
    pass


@MODELS.register_module()
class FastCascadeRoIHead(BatchedStages, models.CascadeRoIHead):
    pass


@MODELS.register_module()
class FastHybridTaskCascadeRoIHead(BatchedStages, models.HybridTaskCascadeRoIHead):
    def choices(self, x: Tensor) -> list[Choice]:
        return [*super().choices(x), self._choose_pooling(0, x)]

    def _bbox_forward(self, stage: int, x: Sequence[Tensor], rois: Tensor, semantic_feat: Tensor | None = None) -> dict:
        """Pool the semantic features straight to the box head's size, not to twice that and then by averaging."""
        if not self._choose_pooling(stage, x[0]).fast:
            return super()._bbox_forward(stage, x, rois, semantic_feat)
        extractor, context = self.bbox_roi_extractor[stage], self.semantic_roi_extractor
        features = extractor(x[: extractor.num_inputs], rois).add_(context([semantic_feat], rois, merge=2))
        cls_score, bbox_pred = self.bbox_head[stage](features)
        return dict(cls_score=cls_score, bbox_pred=bbox_pred)

    def _choose_pooling(self, stage: int, x: Tensor) -> Choice:
        fused = self.with_semantic and 'bbox' in self.semantic_fusion
        extractors = [self.bbox_roi_extractor[stage], self.semantic_roi_extractor] if fused else []
        sizes = [part.roi_layers[0].output_size for part in extractors if isinstance(part, FastSingleRoIExtractor)]
        covered = len(sizes) == 2 and tuple(sizes[1]) == tuple(2 * side for side in sizes[0])
        return choose('semantic RoI pooling', x, covered, extractors)
