"""Resizing the three kinds of Swin weight that depend on the window, the image size or the channel count."""

from math import isqrt

import torch
from torch import Tensor
from torch.nn import functional


def embedding_as_grid(embedding: Tensor) -> Tensor:
    """An absolute embedding stored as a square's tokens (1, N, C), as (1, C, H, W). Any other is returned as it is."""
    side = _side(embedding.shape[1]) if embedding.ndim == 3 else 0
    return embedding.transpose(1, 2).unflatten(2, (side, side)) if side else embedding


def resize(key: str, value: Tensor, shape: torch.Size) -> Tensor | None:
    """`value` adapted to `shape`, or None where the difference means another architecture."""
    if value.ndim != len(shape) or not value.numel():
        return None
    if key.endswith('relative_position_bias_table') and value.shape[1] == shape[1] and (side := _side(len(value))):
        # (offsets, heads): each head's table is a square picture of side 2 * window - 1.
        pictures = value.T.unflatten(1, (side, side))[None]
        return _bicubic(pictures, (isqrt(shape[0]),) * 2)[0].flatten(1).T
    if key.endswith('absolute_pos_embed') and value.shape[:2] == shape[:2]:
        return _bicubic(value, tuple(shape[2:]))
    if key.endswith('patch_embed.proj.weight') and len(value) == shape[0] and value.shape[2:] == shape[2:]:
        return spread_channels(value.float(), shape[1])
    return None


def _side(area: int) -> int:
    """The side of a square of this area, or 0 if there is none."""
    return isqrt(area) if isqrt(area) ** 2 == area else 0


def _bicubic(pictures: Tensor, size: tuple[int, ...]) -> Tensor:
    return functional.interpolate(pictures.float(), size=size, mode='bicubic', align_corners=False)


def spread_channels(filters: Tensor, channels: int) -> Tensor:
    """Deal the filters (D, C, P, P) out over `channels` inputs in turn. A grey picture keeps its embedding."""
    stored = filters.shape[1]
    turns = torch.arange(max(stored, channels))
    shares = filters.new_zeros(stored, channels)
    shares[turns % stored, turns % channels] = 1
    return torch.einsum('dshw,sc->dchw', filters, shares / shares.sum(1, keepdim=True))
