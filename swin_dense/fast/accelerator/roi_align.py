"""RoIAlign over a pyramid without asking the device which RoIs fall to which level."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torchvision.ops import roi_align

from swin_dense.fast.accelerator.transfer import constant

_NOWHERE = (0, -1e4, -1e4, -1e4, -1e4)  # pools to zeros, at next to no cost


def pool_all_levels(
    pyramid: Sequence[Tensor], scales: Sequence[float], rois: Tensor, levels: Tensor, size: Sequence[int], ratio: int
) -> Tensor:
    """Pool each of (R, 5) RoIs from its level, in float32."""
    own = levels == torch.arange(len(scales), device=rois.device)[:, None]
    moved = torch.where(own[..., None], rois.float(), constant(_NOWHERE, rois.device))
    first, *others = (
        roi_align(maps.float(), boxes, size, scale, ratio, aligned=True)
        for maps, boxes, scale in zip(pyramid, moved, scales, strict=True)
    )
    return sum(others, first)
