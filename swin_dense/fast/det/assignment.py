"""mmdet's `MaxIoUAssigner` and `RandomSampler` for a whole batch at once, without waiting for the device."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from mmdet.models.task_modules import BboxOverlaps2D, MaxIoUAssigner, RandomSampler
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from swin_dense.fast.accelerator.transfer import upload

BACKGROUND, IGNORED = -1, -2
# Each takes about 40 bytes while it is compared. Beyond this, the images are taken one at a time.
_MOST_PAIRS = 2**26


class Objects(NamedTuple):
    """The labelled boxes of each image, padded with empty ones to at least one."""

    boxes: Tensor  # (B, G, 4)
    real: Tensor  # (B, G)

    @classmethod
    def of(cls, images: Sequence[Tensor]) -> 'Objects':
        boxes = padded(images)
        return cls(boxes, first_places([len(image) for image in images], boxes))

    def places(self) -> Tensor:
        """Their matches with themselves."""
        return torch.where(self.real, torch.arange(self.real.shape[1], device=self.real.device), IGNORED)

    def matched(self, matches: Tensor) -> Tensor:
        return pick(self.boxes, matches.clamp(min=0))


def padded(images: Sequence[Tensor]) -> Tensor:
    return pad_sequence([*images, images[0].new_zeros(1, *images[0].shape[1:])], batch_first=True)[:-1]


def first_places(counts: list[int], like: Tensor) -> Tensor:
    """(B, N): whether each place of (B, N, ...) `like` is among its image's first `counts`."""
    return upload(torch.arange(like.shape[1]) < torch.tensor(counts)[:, None], like.device)


def pick(values: Tensor, places: Tensor) -> Tensor:
    """From (B, N, K) values at (B, M) places."""
    return values.gather(1, places[..., None].expand(-1, -1, values.shape[2]))


def is_covered(assigner: Any, sampler: Any) -> bool:
    """Whether the functions below do what these two would."""
    return (
        type(assigner) is MaxIoUAssigner
        and type(assigner.iou_calculator) is BboxOverlaps2D
        and isinstance(assigner.neg_iou_thr, float)
        and assigner.gt_max_assign_all
        and max(assigner.ignore_iof_thr, assigner.gpu_assign_thr) <= 0
        and assigner.perm_repeat_gt_cfg is None
        and type(sampler) is RandomSampler
        and sampler.neg_pos_ub < 0
    )


def overlaps(first: Tensor, second: Tensor) -> Tensor:
    """The (B, M, N) IoUs of (B, M, 4) and (B, N, 4) boxes. mmdet's function waits for the device to upload a number."""
    first, second = first[:, :, None], second[:, None]
    low, high = first[..., :2].maximum(second[..., :2]), first[..., 2:].minimum(second[..., 2:])
    shared = _area((high - low).clamp_(min=0))
    areas = [_area(boxes[..., 2:] - boxes[..., :2]) for boxes in (first, second)]
    return shared / (areas[0] + areas[1] - shared).clamp_(min=1e-6)


def generalised_overlaps(first: Tensor, second: Tensor, least: float) -> Tensor:
    """The GIoUs of two lists of (N, 4) boxes, pair by pair, with no area below `least` in a denominator."""
    (low, high), (other_low, other_high) = first.chunk(2, 1), second.chunk(2, 1)
    shared = _area((high.minimum(other_high) - low.maximum(other_low)).clamp(min=0))
    union = (_area(high - low) + _area(other_high - other_low) - shared).clamp(min=least)
    hull = _area((high.maximum(other_high) - low.minimum(other_low)).clamp(min=0)).clamp(min=least)
    return shared / union - (hull - union) / hull


def _area(sides: Tensor) -> Tensor:
    return torch.mul(*sides.unbind(-1))


def assign(assigner: MaxIoUAssigner, objects: Objects, candidates: Tensor, allowed: Tensor) -> Tensor:
    """For each of (B, N, 4) candidates: its object's place, BACKGROUND or IGNORED. Only `allowed` ones take part."""
    if len(allowed) > 1 and objects.real.numel() * allowed.shape[1] > _MOST_PAIRS:
        images = zip(*(x.split(1) for x in (*objects, candidates, allowed)), strict=True)
        return torch.cat([assign(assigner, Objects(boxes, real), *others) for boxes, real, *others in images])
    ious = torch.where(allowed[:, None], overlaps(objects.boxes, candidates), -1)
    best, matches = ious.max(1)
    others = torch.where(allowed & (best < assigner.neg_iou_thr), BACKGROUND, IGNORED)
    matches = torch.where((best >= assigner.pos_iou_thr) & objects.real[:, :1], matches, others)
    if not assigner.match_low_quality:
        return matches
    # Each object also claims the candidates that fit it best. The last one to claim a candidate gets it.
    peaks = ious.amax(2)
    peaks = torch.where(objects.real & (peaks >= max(assigner.min_pos_iou, 0)), peaks, 2)
    places = torch.arange(peaks.shape[1], dtype=torch.int32, device=peaks.device)
    claims = torch.where(ious == peaks[..., None], places[:, None], -1).amax(1)
    return torch.where(claims >= 0, claims, matches)


def sample(sampler: RandomSampler, matches: Tensor) -> tuple[Tensor, Tensor]:
    """The (B, M) places of a random choice, and their matches: objects, then background, then IGNORED to fill up."""
    priorities, positive = torch.rand(matches.shape, device=matches.device), matches >= 0
    wanted = min(int(sampler.num * sampler.pos_fraction), matches.shape[1])
    drawn, places = torch.where(positive, priorities, -1).topk(wanted, sorted=False)
    priorities = torch.where(matches == BACKGROUND, priorities, -1)
    priorities.scatter_(1, places, torch.where(drawn >= 0, 2, priorities.gather(1, places)))
    drawn, places = priorities.topk(min(sampler.num, matches.shape[1]))
    return places, torch.where(drawn >= 0, matches.gather(1, places), IGNORED)
