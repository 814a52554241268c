"""Matrix products on oneDNN.

PyTorch sends float32 convolutions on a CPU to oneDNN but matrix products to MKL, which leaves half of the vector
width of AMD processors unused.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from swin_dense.fast.choose import is_cpu_float32, is_cpu_tuned
from swin_dense.fast.cpu import onednn
from swin_dense.fast.cpu.recompute import Kernels, Layer, unchanged
from swin_dense.ops.modes import computing_dtype, has_wide_vectors

# Below this many multiply-adds, calling oneDNN costs more than it saves.
_SMALLEST_PRODUCT = 3_000_000
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {'none': unchanged, 'relu': F.relu, 'gelu': F.gelu}


class Product:
    """A linear layer with its weight narrowed and packed, for weights that have to be rearranged in any case.

    For others, packing saves no more than it costs to check that they have not changed.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> None:
        self.packed, weight = onednn.computes_in(dtype), weight.detach().to(dtype)
        self.weight = onednn.pack_for_product(weight) if self.packed else weight
        self.bias = bias if bias is None else bias.detach().to(dtype)

    def __call__(self, x: Tensor, activation: str = 'none') -> Tensor:
        return (onednn.product if self.packed else _plain)(x.to(self.weight.dtype), self.weight, self.bias, activation)


def multiply(x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str = 'none') -> Tensor:
    """`activation(F.linear(x, weight, bias))` where no gradient is needed. `weight` may be a transposed view."""
    large = is_cpu_tuned(x) and x.numel() * len(weight) >= _SMALLEST_PRODUCT
    if not (large and onednn.computes_in(dtype := computing_dtype(x))):
        return _plain(x, weight, bias, activation)
    if not (weight.is_contiguous() or weight.T.is_contiguous()):
        weight = weight.contiguous()
    return onednn.product(x.to(dtype), weight.to(dtype), bias if bias is None else bias.to(dtype), activation)


def _plain(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str) -> Tensor:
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
        return Layer.apply(_KERNELS if has_wide_vectors() else _NARROW_KERNELS, weight, bias, before, x, *parameters)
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
# Without AVX-512, MKL uses the whole vector width too, and it is quicker with transposed operands.
_NARROW_KERNELS = Kernels(multiply, torch.matmul, lambda left, right: left.flatten(0, -2).T @ right.flatten(0, -2))
