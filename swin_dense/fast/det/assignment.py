"""mmdet's `MaxIoUAssigner` and `RandomSampler` for a whole batch at once, without waiting for the GPU."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from mmdet.models.task_modules import BboxOverlaps2D, MaxIoUAssigner, RandomSampler
from mmdet.structures.bbox import bbox_overlaps
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from swin_dense.fast.cuda.launch import upload

BACKGROUND, IGNORED = -1, -2
# Each takes about 40 bytes while it is compared. Beyond this, mmdet's way of one image at a time needs less memory.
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


def can_batch(images: Sequence[Any], candidates: int) -> bool:
    """Whether the functions below can take these images' labelled instances."""
    plain = all(torch.is_tensor(image.bboxes) for image in images)
    return plain and len(images) * max(map(len, images)) * candidates <= _MOST_PAIRS


def assign(assigner: MaxIoUAssigner, objects: Objects, candidates: Tensor, allowed: Tensor) -> Tensor:
    """For each of (B, N, 4) candidates: its object's place, BACKGROUND or IGNORED. Only `allowed` ones take part."""
    overlaps = torch.where(allowed[:, None], bbox_overlaps(objects.boxes, candidates), -1)
    best, matches = overlaps.max(1)
    others = torch.where(allowed & (best < assigner.neg_iou_thr), BACKGROUND, IGNORED)
    matches = torch.where((best >= assigner.pos_iou_thr) & objects.real[:, :1], matches, others)
    if not assigner.match_low_quality:
        return matches
    # Each object also claims the candidates that fit it best. The last one to claim a candidate gets it.
    peaks = overlaps.amax(2)
    peaks = torch.where(objects.real & (peaks >= max(assigner.min_pos_iou, 0)), peaks, 2)
    places = torch.arange(peaks.shape[1], dtype=torch.int32, device=peaks.device)
    claims = torch.where(overlaps == peaks[..., None], places[:, None], -1).amax(1)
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
