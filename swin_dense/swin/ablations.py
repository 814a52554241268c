"""The variants of attention in the paper's ablation tables. They take the plain path only."""

import torch
from torch import Tensor
from torch.nn import functional as F

from swin_dense.swin.layers import Block, WindowAttention


def replace_attention(model: torch.nn.Module, variant: type[WindowAttention]) -> None:
    """Give every block the `variant`, with the weights and the frozen state of the layer that it replaces."""
    for block in [module for module in model.modules() if isinstance(module, Block)]:
        old = block.attn
        block.attn = variant(old.qkv.in_features, old.relative_position_bias_table.shape[1], old.window_size)
        block.attn.load_state_dict(old.state_dict(), strict=False)
        block.attn.requires_grad_(old.qkv.weight.requires_grad)


class NoBiasAttention(WindowAttention):
    """Without the relative position bias."""

    def __init__(self, channels: int, num_heads: int, window_size: int) -> None:
        super().__init__(channels, num_heads, window_size)
        self.num_heads = num_heads
        del self.relative_position_bias_table

    def position_bias(self) -> Tensor:
        return self.qkv.weight.new_zeros(self.num_heads, *self.position_index.shape)


class BiasOnlyAttention(WindowAttention):
    """Without the query-key term. The layer keeps its shape, so that weights load, and its queries are set to zero."""

    def __init__(self, channels: int, num_heads: int, window_size: int) -> None:
        super().__init__(channels, num_heads, window_size)
        self.qkv.register_forward_hook(_zero_queries)


def _zero_queries(layer: torch.nn.Module, inputs: tuple, qkv: Tensor) -> Tensor:
    channels = qkv.shape[-1] // 3
    return F.pad(qkv[..., channels:], (channels, 0))


class SlidingAttention(WindowAttention):
    """Each token attends to the M x M tokens around it, as far as they lie inside the map. There is no shift."""

    def forward(self, grid: Tensor, shift: int) -> Tensor:
        _, height, width, _ = grid.shape
        size, heads = self.window_size, self.relative_position_bias_table.shape[1]
        border = (size // 2, (size - 1) // 2) * 2
        query, key, value = self.qkv(grid).unflatten(-1, (3, heads, -1)).unbind(3)  # each (B, H, W, heads, width)
        key, value = (F.pad(x, (0, 0, 0, 0, *border)) for x in (key, value))
        outside = F.pad(grid.new_zeros(1, height, width), border, value=-torch.inf)[..., None]
        views = [
            (slice(None), slice(row, row + height), slice(column, column + width))
            for row in range(size)
            for column in range(size)
        ]
        query = query * query.shape[-1] ** -0.5
        logits = torch.stack([(query * key[view]).sum(-1) + outside[view] for view in views], dim=-1)
        centre = size // 2 * (size + 1)
        weights = (logits + self.position_bias()[:, centre]).softmax(-1)
        mixed = sum(weight[..., None] * value[view] for weight, view in zip(weights.unbind(-1), views, strict=True))
        return self.proj(torch.as_tensor(mixed).flatten(3))
