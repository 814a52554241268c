"""The RPN's proposals and loss on a GPU, for all images and levels at once."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate
from typing import Any

import torch
from mmdet.models.task_modules import AnchorGenerator
from mmengine import ConfigDict
from mmengine.structures import InstanceData
from torch import Tensor

from swin_dense.fast.cuda.boxes import best_after_nms
from swin_dense.fast.cuda.launch import upload
from swin_dense.fast.det.assignment import IGNORED, Objects, assign, pick, sample


def propose(head: Any, scores: Sequence[Tensor], deltas: Sequence[Tensor], metas: list[dict], cfg: ConfigDict) -> list:
    """`RPNHead.predict_by_feat`."""
    counts, device = [level[0].numel() for level in scores], scores[0].device
    logits = scores[0].new_full((len(metas), len(scores), max(*counts, cfg.nms_pre)), -torch.inf)
    for index, (level, count) in enumerate(zip(scores, counts, strict=True)):
        logits[:, index, :count] = level.permute(0, 2, 3, 1).flatten(1)
    logits, places = logits.topk(cfg.nms_pre, sorted=False)
    places = (places + upload([[0], *([n] for n in accumulate(counts[:-1]))], device)).clamp_(max=sum(counts) - 1)
    anchors = _anchors(head.prior_generator, scores)[0][places.flatten()]
    boxes = head.bbox_coder.decode(anchors, pick(_flatten(deltas, 4), places.flatten(1)).flatten(0, 1))
    boxes = clip(boxes.view(*places.shape, 4), metas)
    real = logits > -torch.inf
    if (least := cfg.get('min_bbox_size', -1)) >= 0:
        real &= (boxes[..., 2:] - boxes[..., :2] > least).all(3)
    images = best_after_nms(boxes, torch.where(real, logits.sigmoid(), -1), cfg.nms, cfg.max_per_img)
    return [InstanceData(bboxes=found, scores=best, labels=torch.zeros_like(levels)) for found, best, levels in images]


def clip(boxes: Tensor, metas: list[dict]) -> Tensor:
    """Keep (B, ..., 4) boxes inside their images."""
    limits = upload([[*meta['img_shape'][1::-1]] * 2 for meta in metas], boxes.device, boxes.dtype)
    return boxes.clamp(min=0).minimum(limits.view(len(metas), *[1] * (boxes.ndim - 2), 4))


def proposal_losses(
    head: Any, scores: Sequence[Tensor], deltas: Sequence[Tensor], images: list[InstanceData], metas: list[dict]
) -> dict[str, Tensor]:
    """`RPNHead.loss_by_feat`, from the sampled anchors alone."""
    anchors, cells = _anchors(head.prior_generator, scores)
    allowed = _allowed(anchors, cells, metas, head.train_cfg['allowed_border'])
    anchors = anchors.expand(len(images), -1, -1)
    objects = Objects.of([image.bboxes for image in images])
    places, matches = sample(head.sampler, assign(head.assigner, objects, anchors, allowed))
    positive, used = matches >= 0, matches != IGNORED
    # mmdet counts at least one object and one background in each image.
    count = torch.stack([positive, used & ~positive]).sum(2).clamp_(min=1).sum()
    chosen = pick(anchors, places)
    targets = torch.where(positive[..., None], objects.matched(matches), chosen)
    targets = head.bbox_coder.encode(chosen.flatten(0, 1), targets.flatten(0, 1))
    logits, moves = (pick(_flatten(x, width), places).flatten(0, 1) for x, width in ((scores, 1), (deltas, 4)))
    weights = positive.view(-1, 1).float().expand(-1, 4)
    return dict(
        loss_rpn_cls=head.loss_cls(logits, positive.view(-1, 1).long(), used.view(-1, 1), count),
        loss_rpn_bbox=head.loss_bbox(moves, targets, weights, count),
    )


def _flatten(levels: Sequence[Tensor], width: int) -> Tensor:
    """(B, anchors * width, H, W) maps as one (B, all anchors, width) list."""
    return torch.cat([level.permute(0, 2, 3, 1).reshape(len(level), -1, width) for level in levels], 1)


def _anchors(generator: AnchorGenerator, levels: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    return _grid(generator, tuple(level.shape[2:] for level in levels), levels[0].device)


def _allowed(anchors: Tensor, cells: Tensor, metas: list[dict], border: float) -> Tensor:
    """(B, all anchors): those whose cell starts inside the padded image, and that keep to the `border`."""
    sizes = upload([[meta[key][1::-1] for meta in metas] for key in ('pad_shape', 'img_shape')], anchors.device)
    allowed = cells < sizes[0, :, None]
    if border >= 0:
        allowed &= (anchors[..., :2] >= -border) & (anchors[..., 2:] < sizes[1, :, None] + border)
    return allowed.all(2)


@lru_cache(maxsize=16)
def _grid(generator: AnchorGenerator, sizes: tuple[torch.Size, ...], device: torch.device) -> tuple[Tensor, Tensor]:
    """All anchors, and the x and y of the cell that each belongs to."""
    parts = []
    for level, (height, width) in enumerate(sizes):
        # Cut from a larger grid that many image sizes share.
        larger = _level(generator, level, -(-height // 128) * 128, -(-width // 128) * 128, device)
        parts.append(larger[:height, :width].flatten(0, 2))
    anchors, cells = torch.cat(parts).split([4, 2], 1)
    return anchors, cells


@lru_cache(maxsize=32)
def _level(generator: AnchorGenerator, level: int, height: int, width: int, device: torch.device) -> Tensor:
    anchors = generator.single_level_grid_priors((height, width), level, device=device).view(height, width, -1, 4)
    return torch.cat([anchors, (anchors - anchors[:1, :1])[..., :2].round()], 3)
