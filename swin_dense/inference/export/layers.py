"""A copy of a model in which the Swin's windows are recorded as the operators of `operators.py`."""

from collections.abc import Callable, Mapping
from copy import deepcopy
from typing import Any

from torch import Tensor, nn

from swin_dense.inference.export import operators
from swin_dense.swin.layers import PatchMerging, WindowAttention


class _Attention(nn.Module):
    def __init__(self, plain: WindowAttention) -> None:
        super().__init__()
        self.window_size, self.proj = plain.window_size, plain.proj
        scales = (plain.head_width**-0.5, 1, 1)
        self.weights, self.biases = (
            nn.ParameterList(
                [(part * scale).t().contiguous() for part, scale in zip(whole.chunk(3), scales, strict=True)]
            )
            for whole in (plain.qkv.weight, plain.qkv.bias)
        )
        self.position_bias = nn.Parameter(plain.position_bias()[None])

    def forward(self, grid: Tensor, shift: int) -> Tensor:
        constants = list(self.weights), list(self.biases), self.position_bias
        return self.proj(operators.window_attention(grid, *constants, self.window_size, shift))


class _Merging(nn.Module):
    def __init__(self, plain: PatchMerging) -> None:
        super().__init__()
        self.norm, self.reduction = plain.norm, plain.reduction

    def forward(self, grid: Tensor) -> Tensor:
        return self.reduction(self.norm(operators.join_neighbours(grid)))


# Subclasses, such as the ablations', are recorded as they are written.
_STAND_INS: dict[type, Any] = {WindowAttention: _Attention, PatchMerging: _Merging}


def recordable(model: nn.Module, others: Mapping[type, Callable] | None = None) -> Any:
    """The copy shares the weights, and the original stays the reference. `others` make further stand-ins."""
    stand_ins = {**_STAND_INS, **(others or {})}
    model = deepcopy(model, {id(weight): weight for weight in model.parameters()})
    for parent in list(model.modules()):
        for name, layer in list(parent.named_children()):
            if type(layer) in stand_ins:
                setattr(parent, name, stand_ins[type(layer)](layer))
    return model
