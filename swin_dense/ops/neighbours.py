"""Operators in which each pixel predicts weights for its neighbours: CARAFE and PSANet's attention mask."""

from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor


def carafe(features: Tensor, kernels: Tensor, side: int) -> Tensor:
    """Upsample (B, C, H, W) by S, with a kernel for each new pixel: `kernels` is (B, groups * side², H * S, W * S)."""
    images, channels, height, width = features.shape
    scale = kernels.shape[2] // height
    kernels = kernels.reshape(images, -1, 1, side, side, height, scale, width, scale)
    padded = F.pad(features, [side // 2] * 4).unflatten(1, (kernels.shape[1], -1))
    total = features.new_zeros(())
    for y, x in product(range(side), repeat=2):
        total = total + padded[..., y : y + height, None, x : x + width, None] * kernels[:, :, :, y, x]
    return total.reshape(images, channels, height * scale, width * scale)


def psa_mask(weights: Tensor, rows: int, columns: int, distribute: bool) -> Tensor:
    """Place each pixel's centred mask of weights (B, rows * columns, H, W) on the whole map, as (B, H * W, H, W).

    The last two axes name the pixel that predicted the mask, or the pixel that it covers if `distribute`.
    """
    height, width = weights.shape[2:]
    ys, xs = (torch.arange(size, device=weights.device) for size in (height, width))
    y = (ys[:, None] - ys + (rows - 1) // 2)[:, None, :, None]
    x = (xs[:, None] - xs + (columns - 1) // 2)[None, :, None, :]
    inside = (y >= 0) & (y < rows) & (x >= 0) & (x < columns)
    index = ((y * columns + x) * inside).flatten(0, 1).expand(len(weights), -1, -1, -1)
    placed = weights.gather(1, index) * inside.flatten(0, 1)
    return placed.flatten(2).transpose(1, 2).unflatten(2, (height, width)) if distribute else placed
