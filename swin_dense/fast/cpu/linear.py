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
from swin_dense.fast.cpu.prepared import forget, prepared
from swin_dense.fast.cpu.recompute import Kernels, Layer, unchanged
from swin_dense.ops.modes import computing_dtype

# Below this many multiply-adds, calling oneDNN costs more than it saves.
_SMALLEST_PRODUCT = 3_000_000
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {'none': unchanged, 'relu': F.relu, 'gelu': F.gelu}


class Product:
    """A linear layer with its weight narrowed and packed, where no gradient is needed."""

    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> None:
        self.packed, self.weight = onednn.computes_in(dtype), weight.detach().flatten(1).to(dtype)
        self.weight = onednn.pack_for_product(self.weight) if self.packed else self.weight
        self.bias = bias if bias is None else bias.detach().to(dtype)

    def __call__(self, x: Tensor, activation: str = 'none') -> Tensor:
        return (onednn.product if self.packed else _plain)(x.to(self.weight.dtype), self.weight, self.bias, activation)


def product_of(weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Product:
    return prepared(dtype, lambda: Product(weight, bias, dtype), weight, bias)


def multiply(x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str = 'none') -> Tensor:
    """`activation(F.linear(x, weight, bias))` where no gradient is needed. `weight` may be a transposed view."""
    if is_cpu_float32(x) and x.numel() * len(weight) >= _SMALLEST_PRODUCT and onednn.computes_in(x.dtype):
        if not (weight.is_contiguous() or weight.T.is_contiguous()):
            weight = weight.contiguous()
        return onednn.product(x, weight, bias, activation)
    return _plain(x, weight, bias, activation)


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
    if not torch.is_grad_enabled() and is_cpu_tuned(x):
        return product_of(weight, bias, computing_dtype(x))(before(x, *parameters))
    forget(weight)
    if is_cpu_float32(x):
        return Layer.apply(_KERNELS, weight, bias, before, x, *parameters)
    return F.linear(before(x, *parameters), weight, bias)


def sum_of_outer_products(left: Tensor, right: Tensor) -> Tensor:
    """`left.T @ right`, over all leading axes. oneDNN copies a transposed first operand, so the narrower goes first."""
    left, right = left.flatten(0, -2), right.flatten(0, -2)
    if left.shape[1] <= right.shape[1]:
        return multiply(left.T, right.T)
    return multiply(right.T, left.T).T


_KERNELS = Kernels(multiply, lambda gradient, weight: multiply(gradient, weight.T), sum_of_outer_products)
