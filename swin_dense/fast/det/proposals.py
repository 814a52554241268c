"""The RPN's proposals and loss, for all images and levels at once."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from mmdet.models.task_modules import AnchorGenerator
from mmengine import ConfigDict
from mmengine.structures import InstanceData
from torch import Tensor
from torch.nn import functional as F

from swin_dense.fast.accelerator.transfer import constant, upload
from swin_dense.fast.det.assignment import IGNORED, Objects, assign, pick, sample
from swin_dense.fast.det.nms import Picks, best_after_nms


def propose(
    head: Any,
    scores: Sequence[Tensor],
    deltas: Sequence[Tensor],
    limits: Tensor,
    cfg: ConfigDict,
    may_wait: bool = True,
) -> Picks:
    """`RPNHead.predict_by_feat`, for images whose `limits` are as `limits_of` gives them."""
    levels = [
        best_of_level(head.prior_generator, level, cfg.nms_pre, logits.detach(), moves.detach())
        for level, (logits, moves) in enumerate(zip(scores, deltas, strict=True))
    ]
    logits, moves, anchors = (torch.stack(parts, 1).float() for parts in zip(*levels, strict=True))
    boxes = clip(head.bbox_coder.decode(anchors.view(-1, 4), moves.view(-1, 4)).view(anchors.shape), limits)
    real = logits > -torch.inf
    if (least := cfg.get('min_bbox_size', -1)) >= 0:
        real = real & (boxes[..., 2:] - boxes[..., :2] > least).all(3)
    return best_after_nms(boxes, torch.where(real, logits.sigmoid(), -1), cfg.nms, cfg.max_per_img, may_wait)


def best_of_level(generator: Any, level: int, count: int, logits: Tensor, *maps: Tensor) -> tuple:
    """The `count` best logits, filled up with minus infinity, their values in each of `maps`, and their priors."""
    kinds, _, width = logits.shape[1:]
    logits = by_anchor([logits], 1)[..., 0]
    best, places = F.pad(logits, (0, count), value=-torch.inf).topk(count, sorted=False)
    places = places.clamp(max=logits.shape[1] - 1)
    cells, shapes = places // kinds, constant(_base_priors(generator, level), logits.device)
    rows, corners = cells // width, shapes.shape[1] // 2
    steps = torch.stack([cells - rows * width, rows] * corners, 2)
    priors = torch.addcmul(shapes[places % kinds], steps, constant((*generator.strides[level],) * corners, rows.device))
    return best, *(pick(by_anchor([values], values.shape[1] // kinds), places) for values in maps), priors


@lru_cache(maxsize=32)
def _base_priors(generator: Any, level: int) -> tuple:
    """The anchors of a level's first cell, or its point."""
    if not isinstance(generator, AnchorGenerator):
        return (tuple(generator.offset * stride for stride in generator.strides[level]),)
    return tuple(map(tuple, generator.base_anchors[level].tolist()))


def limits_of(metas: Sequence[dict], device: torch.device) -> Tensor:
    """(B, 4): each image's width and height without its padding, twice."""
    return upload([[*meta['img_shape'][1::-1]] * 2 for meta in metas], device, torch.float32)


def clip(boxes: Tensor, limits: Tensor) -> Tensor:
    """Keep (B, ..., 4) boxes inside their images."""
    return boxes.clamp(min=0).minimum(limits.view(-1, *[1] * (boxes.ndim - 2), 4))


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
    logits, moves = (pick(by_anchor(x, width), places).flatten(0, 1) for x, width in ((scores, 1), (deltas, 4)))
    # Given weights, mmdet's box losses would wait for the device to say whether any is positive.
    errors = head.loss_bbox(moves, targets, reduction_override='none')
    return dict(
        loss_rpn_cls=head.loss_cls(logits, positive.view(-1, 1).long(), used.view(-1, 1), count),
        loss_rpn_bbox=(errors * positive.view(-1, 1)).sum() / count,
    )


def by_anchor(levels: Sequence[Tensor], width: int) -> Tensor:
    """(B, anchors * width, H, W) maps as one (B, all anchors, width) list."""
    parts = [level.permute(0, 2, 3, 1).reshape(level.shape[0], -1, width) for level in levels]
    return torch.cat(parts, 1) if len(parts) > 1 else parts[0]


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
