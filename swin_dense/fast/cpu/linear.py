"""Matrix products on oneDNN.

PyTorch sends float32 convolutions on a CPU to oneDNN but matrix products to MKL, which leaves half of the vector
width of AMD processors unused.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from swin_dense.fast.choose import is_cpu_float32
from swin_dense.fast.cpu.recompute import Kernels, Layer, unchanged

# Below this many multiply-adds, calling oneDNN costs more than it saves.
_SMALLEST_PRODUCT = 3_000_000
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {'none': unchanged, 'relu': F.relu, 'gelu': F.gelu}


def multiply(x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str = 'none') -> Tensor:
    """`activation(F.linear(x, weight, bias))` where no gradient is needed. `weight` may be a transposed view."""
    if is_cpu_float32(x) and x.numel() * len(weight) >= _SMALLEST_PRODUCT and torch.backends.mkldnn.is_available():
        if not (weight.is_contiguous() or weight.T.is_contiguous()):
            weight = weight.contiguous()
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, activation, [], 'none')
    return _ACTIVATIONS[activation](F.linear(x, weight, bias))


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    before: Callable[..., Tensor] = unchanged,
    *parameters: Tensor,
) -> Tensor:
    """`F.linear(before(x, *parameters), weight, bias)`, with gradients.

    `before` is a cheap function, such as a norm or an activation. The backward pass computes its output again
    instead of keeping it in memory.
    """
    if torch.is_grad_enabled() and is_cpu_float32(x):
        return Layer.apply(_KERNELS, weight, bias, before, x, *parameters)
    if torch.is_grad_enabled():
        return F.linear(before(x, *parameters), weight, bias)
    return multiply(before(x, *parameters), weight, bias)


def sum_of_outer_products(left: Tensor, right: Tensor) -> Tensor:
    """`left.T @ right`, over all leading axes. oneDNN copies a transposed first operand, so the narrower goes first."""
    left, right = left.flatten(0, -2), right.flatten(0, -2)
    if left.shape[1] <= right.shape[1]:
        return multiply(left.T, right.T)
    return multiply(right.T, left.T).T


_KERNELS = Kernels(multiply, lambda gradient, weight: multiply(gradient, weight.T), sum_of_outer_products)
