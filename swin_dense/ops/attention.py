"""Multi-head attention inside windows."""

import torch
from torch import Tensor


def attend(qkv: Tensor, bias: Tensor, mask: Tensor | None) -> Tensor:
    """softmax(q k / sqrt(d) + bias + mask) v in each window.

    Args:
        qkv: (B * windows, N, 3C).
        bias: (heads, N, N).
        mask: (windows, N, N), or None.

    Returns:
        (B * windows, N, C).
    """
    heads, tokens, _ = bias.shape
    width = qkv.shape[2] // (3 * heads)
    query, key, value = qkv.reshape(-1, tokens, 3, heads, width).permute(2, 0, 3, 1, 4).contiguous().unbind()
    logits = torch.add(bias, query @ key.transpose(2, 3), alpha=width**-0.5)
    if mask is not None:
        logits = (logits.reshape(-1, mask.shape[0], heads, tokens, tokens) + mask[:, None]).flatten(0, 1)
    return (logits.softmax(-1) @ value).transpose(1, 2).flatten(2)
