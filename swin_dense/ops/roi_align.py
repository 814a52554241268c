"""RoIAlign as a weighted sum of pixels.

Bilinear samples on a regular grid separate into rows and columns, so a bin's average is a product of two short lists
of weights. All functions follow mmcv's and torchvision's `aligned=True`.
"""

import torch
from torch import Tensor


def bin_weights(start: Tensor, end: Tensor, bins: int, length: int, samples: Tensor) -> tuple[Tensor, Tensor]:
    """Along one axis of `length` pixels: each bin's first pixel (R, bins), and the weights (R, bins, taps) from it on.

    `start` and `end` are (R,) edges in pixels. Each bin averages its RoI's number of `samples`.
    """
    size = ((end - start) / bins)[:, None, None]
    count = samples[:, None, None]
    sample = torch.arange(max(int(samples.max()), 1), device=start.device)
    bin_start = (start - 0.5)[:, None, None] + torch.arange(bins, device=start.device)[:, None] * size
    position = bin_start + (sample + 0.5) * size / count.clamp(min=1)
    counts = (sample < count) & (position >= -1) & (position <= length)
    share = counts / count.clamp(min=1)

    position = position.clamp(0, length - 1)
    low = position.long()
    first = low.amin(2, keepdim=True)
    fraction, tap = position - low, (low - first) * counts
    weights = position.new_zeros(len(start), bins, int(tap.max()) + 2)
    weights.scatter_add_(2, tap, share * (1 - fraction)).scatter_add_(2, tap + 1, share * fraction)
    return first[..., 0], weights


def adaptive_samples(start: Tensor, end: Tensor, bins: int) -> Tensor:
    """The samples per bin for `sampling_ratio=0`: at least one for each pixel."""
    return ((end - start) / bins).ceil().long()


def bin_matrix(start: Tensor, end: Tensor, bins: int, length: int) -> Tensor:
    """`bin_weights` with adaptive sampling, as a dense (R, bins, length) matrix."""
    first, weights = bin_weights(start, end, bins, length, adaptive_samples(start, end, bins))
    pixel = (first[..., None] + torch.arange(weights.shape[2], device=start.device)).clamp(max=length - 1)
    return weights.new_zeros(len(start), bins, length).scatter_add_(2, pixel, weights)
