"""oneDNN's operators with fused activations and packed weights, which PyTorch offers only under private names."""

from functools import cache

import torch
from torch import Tensor
from torch.nn import functional as F

from swin_dense.ops.modes import has_native_bf16


def product(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, activation, [], 'none')


def pack_for_product(weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(weight.contiguous())


def convolution(grid: Tensor, kernel: Tensor, bias: Tensor | None, groups: int = 1, activation: str = 'none') -> Tensor:
    """From and to (B, H, W, C) grids of one size."""
    maps, geometry = grid.permute(0, 3, 1, 2), _geometry(kernel, groups)
    maps = torch.ops.mkldnn._convolution_pointwise(maps, kernel, bias, *geometry, activation, [], '')
    return maps.permute(0, 2, 3, 1)


def pack_for_convolution(kernel: Tensor, groups: int, rows: int) -> Tensor:
    """For a grid of `rows` pixels in one column. On a grid that wants another layout, it is slower than `kernel`."""
    shape = [1, groups * kernel.shape[1], rows, 1]
    return torch.ops.mkldnn._reorder_convolution_weight(kernel, *_geometry(kernel, groups), shape)


def layout_of(packed: Tensor) -> bytes:
    return torch.ops.mkldnn._get_mkldnn_serialized_md(packed).numpy().tobytes()


def _geometry(kernel: Tensor, groups: int) -> tuple:
    """Padding, stride, dilation and groups."""
    return [kernel.shape[2] // 2, kernel.shape[3] // 2], [1, 1], [1, 1], groups


@cache
def computes_in(dtype: torch.dtype) -> bool:
    """Whether the operators suit this type on this processor, and this PyTorch still has them as they are called."""
    if dtype != torch.float32 and not (dtype == torch.bfloat16 and has_native_bf16(torch.device('cpu'))):
        return False
    grid = torch.linspace(-1, 1, 64, dtype=dtype, device='cpu').view(1, 8, 1, 8)
    weight, bias = grid.view(8, 8), grid[0, 0, 0]
    try:
        with torch.no_grad():
            layout_of(kernel := pack_for_convolution(weight[..., None, None], 1, 8))
            found = product(grid, pack_for_product(weight), bias, 'relu'), convolution(grid, kernel, bias, 1, 'relu')
            expected = F.linear(grid, weight, bias).relu().float()
            return all(torch.allclose(result.float(), expected, atol=0.1) for result in found)
    except (AttributeError, RuntimeError, TypeError):
        return False
