"""Reading features at predicted places: the attention of Deformable DETR, and deformable RoI pooling."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor


def deformable_attention(values: Tensor, sizes: Sequence[Sequence[int]], places: Tensor, weights: Tensor) -> Tensor:
    """Each query's weighted sum of bilinear samples from all levels, as (B, queries, heads * C).

    `values` (B, tokens, heads, C) holds the levels, of `sizes` (H, W), one after another. `weights` is (B, queries,
    heads, levels, points), and `places` adds an axis of x and y, which run from 0 to 1 across a level.
    """
    total = values.new_zeros(())
    for level, tokens in enumerate(values.split([height * width for height, width in sizes], dim=1)):
        maps = tokens.permute(0, 2, 3, 1).flatten(0, 1).unflatten(2, sizes[level])
        grid, shares = (part[:, :, :, level].transpose(1, 2).flatten(0, 1) for part in (places, weights))
        total = total + (F.grid_sample(maps, 2 * grid - 1, align_corners=False) * shares[:, None]).sum(3)
    return total.unflatten(0, (len(values), -1)).flatten(1, 2).transpose(1, 2).contiguous()


def deformable_roi_pool(features: Tensor, rois: Tensor, shifts: Tensor, scale: float, samples: int) -> Tensor:
    """RoIAlign in which each bin moves by `shifts` (R, 2, rows, columns): x and y, as fractions of the box.

    A bin averages `samples` squared points, or about one for each pixel if that is 0. Returns (R, C, rows, columns).
    """
    rows, columns = shifts.shape[2:]
    corner, extent = rois[:, 1:3] * scale - 0.5, (rois[:, 3:] - rois[:, 1:3]) * scale
    pitch = extent / extent.new_tensor([columns, rows])
    starts = corner[:, None, None] + _lattice(rows, columns, rois) * pitch[:, None, None]
    starts = starts + shifts.permute(0, 2, 3, 1) * extent[:, None, None]
    counts = torch.full_like(pitch, samples) if samples > 0 else pitch.ceil().clamp(min=0)
    kinds, limit = torch.cat([rois[:, :1], counts], dim=1).long(), rois.new_tensor(features.shape[:1:-1])
    output = features.new_zeros(len(rois), features.shape[1], rows, columns)
    for image, across, down in {tuple(kind) for kind in kinds.tolist() if min(kind[1:]) > 0}:
        chosen = (kinds == kinds.new_tensor([image, across, down])).all(1)
        steps = (_lattice(down, across, rois).flatten(0, 1) + 0.5) / rois.new_tensor([across, down])
        points = starts[chosen].flatten(1, 2)[:, :, None] + steps * pitch[chosen][:, None, None]
        grid = ((2 * points + 1) / limit - 1).flatten(0, 1)[None]
        values = F.grid_sample(features[image, None], grid, padding_mode='border', align_corners=False)[0]
        inside = ((points >= -1) & (points <= limit)).all(3).flatten(0, 1)
        output[chosen] = (values * inside).mean(2).unflatten(1, (-1, rows, columns)).transpose(0, 1)
    return output


def _lattice(rows: int, columns: int, like: Tensor) -> Tensor:
    """The x and y of each cell, as (rows, columns, 2)."""
    return torch.stack(torch.meshgrid(torch.arange(columns), torch.arange(rows), indexing='xy'), dim=2).to(like)
