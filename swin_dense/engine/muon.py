"""AdamW, with Muon's step for the weight matrices of chosen groups."""

import math
from collections import defaultdict
from typing import Any

import torch
from mmengine.registry import OPTIMIZERS
from torch import Tensor

_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)  # Keller Jordan's polynomial, which takes singular values to about 1
_ITERATIONS = 5


@OPTIMIZERS.register_module()
class MuonAdamW(torch.optim.AdamW):
    """In groups with a `muon` size, a matrix moves equally far in all its directions, by `muon * lr` for each weight.

    That suits new hidden layers. An output layer's classes need rates of their own, and a CPU would take too long
    over the backbone's wide matrices.
    """

    def __init__(
        self, params: Any, lr: float = 1e-3, betas: Any = (0.9, 0.999), momentum: float = 0.9, **options: Any
    ) -> None:
        super().__init__(params, lr, betas, **options)
        self.momentum = momentum

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        by_width: dict[int, list[tuple[Tensor, Tensor, float]]] = defaultdict(list)
        for group in self.param_groups:
            for weight in group['params'] if group.get('muon') else ():
                if weight.grad is not None and weight.ndim > 1:
                    if not (state := self.state[weight]):  # AdamW looks for a step in every state that it loads.
                        state.update(step=torch.zeros(()), momentum=torch.zeros_like(weight))
                    mean = state['momentum']
                    ahead = weight.grad.lerp(mean.lerp_(weight.grad, 1 - self.momentum), self.momentum).flatten(1)
                    weight.mul_(1 - group['lr'] * group['weight_decay']).grad = None  # AdamW then passes over it.
                    by_width[min(ahead.shape)].append((weight, ahead, group['muon'] * group['lr']))
        for parts in by_width.values():
            for (weight, _, rate), step in zip(parts, orthogonalised([part[1] for part in parts]), strict=True):
                weight.add_(step.reshape(weight.shape), alpha=-rate * math.sqrt(max(step.shape)))
        super().step()


def orthogonalised(matrices: list[Tensor]) -> list[Tensor]:
    """Matrices of one shorter side, with their singular values taken to about 1.

    The iteration runs on their small Gram matrices, so each long side takes part in two products only.
    """
    wide = [matrix.T if len(matrix) > matrix.shape[1] else matrix for matrix in matrices]
    grams = torch.stack([matrix @ matrix.T for matrix in wide])
    squares = grams.diagonal(dim1=1, dim2=2).sum(1).clamp(min=1e-30)[:, None, None]
    identity = torch.eye(grams.shape[1], device=grams.device)
    grams, total, (a, b, c) = grams / squares, identity * squares.rsqrt(), _NEWTON_SCHULZ
    for left in reversed(range(_ITERATIONS)):
        factor = torch.baddbmm(grams, grams, grams, beta=b, alpha=c).add_(identity, alpha=a)
        total, grams = factor @ total, factor @ grams @ factor if left else grams
    return [
        matrix @ factor.T if len(matrix) > matrix.shape[1] else factor @ matrix
        for matrix, factor in zip(matrices, total, strict=True)
    ]
