"""Window attention on a CPU where no gradient is needed."""

import math

import torch
from torch import Tensor

from swin_dense.ops.attention import attend

_LOG2_E = math.log2(math.e)
# Weights are kept above the first of these, since denormal numbers are slow. Sums between the others are accurate.
_LEAST_EXPONENT, _LEAST_SUM, _MOST_SUM = -100, 2.0**-70, 2.0**100


def attend_quickly(qkv: Tensor, bias: Tensor, mask: Tensor | None) -> Tensor:
    """`attend`, with one exponential over all logits in place of a softmax, which is slow on rows this short.

    No row's maximum is subtracted, so logits that are too far from zero take the plain path.
    """
    heads, tokens, _ = bias.shape
    query, key, value = qkv.unflatten(2, (3, heads, -1)).permute(2, 0, 3, 1, 4).contiguous().unbind()
    logits = (query @ key.mT).float()
    torch.add(bias.float() * _LOG2_E, logits, alpha=_LOG2_E * query.shape[3] ** -0.5, out=logits)
    if mask is not None:
        logits.view(-1, len(mask), heads, tokens, tokens).add_(mask[:, None], alpha=_LOG2_E).clamp_min_(_LEAST_EXPONENT)
    sums = logits.exp2_().sum(3, keepdim=True)
    least, most = sums.aminmax()
    if not (least > _LEAST_SUM and most < _MOST_SUM):
        return attend(qkv, bias, mask)
    mixed = qkv.new_empty(len(qkv), tokens, heads, query.shape[3])
    torch.mul(logits.to(value.dtype) @ value, sums.reciprocal_().to(value.dtype), out=mixed.transpose(1, 2))
    return mixed.flatten(2)
