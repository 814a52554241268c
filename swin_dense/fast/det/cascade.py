"""The cascade of box and mask heads, trained on a GPU with one wait for each stage instead of dozens."""

from collections.abc import Sequence
from itertools import accumulate
from types import SimpleNamespace

import torch
from mmdet.models import CascadeRoIHead
from mmdet.models.losses import accuracy
from mmdet.registry import MODELS
from mmengine.structures import InstanceData
from torch import Tensor

from swin_dense.fast.choose import Choice, choose
from swin_dense.fast.cuda.launch import upload
from swin_dense.fast.det.assignment import (
    IGNORED,
    Objects,
    assign,
    can_batch,
    first_places,
    is_covered,
    padded,
    pick,
    sample,
)
from swin_dense.fast.det.box_heads import BatchedBoxes
from swin_dense.fast.det.proposals import clip
from swin_dense.fast.layers import Twin


@MODELS.register_module()
class FastCascadeRoIHead(Twin, CascadeRoIHead):
    def choices(self, x: Tensor) -> list[Choice]:
        return [self._choose_loss(x)]

    def loss(self, x: Sequence[Tensor], rpn_results_list: list[InstanceData], batch_data_samples: list) -> dict:
        images = [image.gt_instances for image in batch_data_samples]
        counts = [len(proposals) for proposals in rpn_results_list]
        if not (self._choose_loss(x[0]).fast and min(counts) and can_batch(images, max(counts))):
            return super().loss(x, rpn_results_list, batch_data_samples)
        objects, classes = Objects.of([image.bboxes for image in images]), padded([image.labels for image in images])
        boxes = padded([proposals.bboxes for proposals in rpn_results_list])
        allowed, metas = first_places(counts, boxes), [image.metainfo for image in batch_data_samples]
        losses: dict[str, Tensor] = {}
        for stage in range(self.num_stages):
            matches = assign(self.bbox_assigner[stage], objects, boxes, allowed)
            # The labelled boxes are candidates too, but do not pass on to the next stage.
            places, matches = sample(self.bbox_sampler[stage], torch.cat([objects.places(), matches], 1))
            boxes = pick(torch.cat([objects.boxes, boxes], 1), places)
            used, positive = matches != IGNORED, matches >= 0
            allowed, (totals, found) = (
                used & (places >= classes.shape[1]),
                torch.stack([used, positive]).sum(2).tolist(),
            )
            labels = torch.where(positive, classes.gather(1, matches.clamp(min=0)), self.bbox_head[stage].num_classes)

            terms, refined = self._box_losses(stage, x, boxes, labels, objects.matched(matches), totals, found)
            if self.with_mask:
                chosen = [
                    SimpleNamespace(pos_priors=a[:count], pos_assigned_gt_inds=b[:count], pos_gt_labels=c[:count])
                    for a, b, c, count in zip(boxes, matches, labels, found, strict=True)
                ]
                terms |= self.mask_loss(stage, x, chosen, images)['loss_mask']
            weight = self.stage_loss_weights[stage]
            losses |= {f's{stage}.{name}': value * weight if 'loss' in name else value for name, value in terms.items()}
            boxes = clip(refined, metas)
        return losses

    def _box_losses(
        self,
        stage: int,
        x: Sequence[Tensor],
        boxes: Tensor,
        labels: Tensor,
        targets: Tensor,
        totals: list[int],
        found: list[int],
    ) -> tuple[dict[str, Tensor], Tensor]:
        """The losses and the refined (B, M, 4) boxes. An image's first `totals` count, and its first `found` match."""
        head, (batch, width) = self.bbox_head[stage], labels.shape
        rows, positives = (
            upload(torch.cat([start + torch.arange(n) for start, n in zip(starts, counts, strict=False)]), boxes.device)
            for starts, counts in ((range(0, batch * width, width), totals), (accumulate(totals, initial=0), found))
        )
        rois = torch.cat([(rows // width)[:, None], boxes.flatten(0, 1)[rows]], 1)
        outputs, priors, labels = self._bbox_forward(stage, x, rois), rois[:, 1:], labels.flatten()[rows]
        logits, deltas = outputs['cls_score'].float(), outputs['bbox_pred'].float()
        if not head.reg_class_agnostic:
            own = torch.where(labels == head.num_classes, logits[:, :-1].argmax(1), labels)
            deltas = pick(deltas.unflatten(1, (-1, 4)), own[:, None])[:, 0]
        terms = dict(loss_cls=head.loss_cls(logits, labels, avg_factor=len(rows)), acc=accuracy(logits, labels))

        moves, starts, goals = (
            deltas.index_select(0, positives),
            priors[positives],
            targets.flatten(0, 1)[rows[positives]],
        )
        if not len(positives):
            terms['loss_bbox'] = moves.sum()
        elif head.reg_decoded_bbox:
            terms['loss_bbox'] = head.loss_bbox(head.bbox_coder.decode(starts, moves), goals, avg_factor=len(rows))
        else:
            terms['loss_bbox'] = head.loss_bbox(moves, head.bbox_coder.encode(starts, goals), avg_factor=len(rows))
        refined = boxes.flatten(0, 1).index_copy(0, rows, head.bbox_coder.decode(priors, deltas.detach()))
        return terms, refined.view(boxes.shape)

    def _choose_loss(self, x: Tensor) -> Choice:
        stages = zip(self.bbox_head, self.bbox_assigner, self.bbox_sampler, self.train_cfg or (), strict=False)
        covered = all(
            isinstance(head, BatchedBoxes)
            and head.has_plain_outputs()
            and is_covered(assigner, sampler)
            and sampler.add_gt_as_proposals
            and settings.pos_weight <= 0
            for head, assigner, sampler, settings in stages
        )
        return choose('cascade loss', x, covered)
