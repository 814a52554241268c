"""Autograd for a layer whose input is cheap to compute again, such as the output of a norm or an activation."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable


class Kernels(NamedTuple):
    """The arithmetic of a layer that is linear in its input. Channels come last."""

    forward: Callable[[Tensor, Tensor, Tensor | None], Tensor]  # input, weight, bias
    input_gradient: Callable[[Tensor, Tensor], Tensor]  # gradient, weight
    weight_gradient: Callable[[Tensor, Tensor], Tensor]  # gradient, input


def unchanged(x: Tensor) -> Tensor:
    return x


class Layer(torch.autograd.Function):
    """`kernels.forward(before(*inputs), weight, bias)`. Only `inputs` are kept for the backward pass."""

    @staticmethod
    def forward(
        ctx: Any, kernels: Kernels, weight: Tensor, bias: Tensor | None, before: Callable, *inputs: Tensor
    ) -> Tensor:
        ctx.kernels, ctx.before = kernels, before
        ctx.save_for_backward(weight, *inputs)
        return kernels.forward(before(*inputs), weight, bias).detach()  # A view could not be changed in place later.

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        weight, *saved = ctx.saved_tensors
        _, weight_needed, bias_needed, _, *inputs_needed = ctx.needs_input_grad
        with torch.enable_grad():
            inputs = [tensor.detach().requires_grad_() for tensor in saved]
            x = ctx.before(*inputs)
        gradient = gradient.contiguous()
        weight_gradient = ctx.kernels.weight_gradient(gradient, x) if weight_needed else None
        bias_gradient = gradient.flatten(0, -2).sum(0) if bias_needed else None
        input_gradients: tuple[Tensor | None, ...] = (None,) * len(inputs)
        if any(inputs_needed):
            input_gradients = torch.autograd.grad(x, inputs, ctx.kernels.input_gradient(gradient, weight))
        return None, weight_gradient, bias_gradient, None, *input_gradients
