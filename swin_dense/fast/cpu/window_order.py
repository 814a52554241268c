"""The tokens of a batch listed window by window, so that one index replaces padding, shift and partition."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from swin_dense.ops.windows import partition, shift_regions

# A block's intermediate results for this many tokens stay in the processor's cache.
_CHUNK_TOKENS = 2560


@dataclass(frozen=True)
class Chunk:
    """Some whole windows."""

    tokens: Tensor  # where their real tokens are in the flattened (B, H, W) grid
    windows: int
    slots: Tensor | None  # where those tokens go among the windows * N places; None if no place is padding
    regions: Tensor | None  # (windows, N); None if no window needs a mask


@dataclass(frozen=True)
class WindowOrder:
    chunks: tuple[Chunk, ...]
    forward: Tensor  # the chunks' tokens, end to end
    inverse: Tensor


# One image size takes eight entries. Multi-scale training meets thousands of sizes, so old ones must go.
@lru_cache(maxsize=32)
@torch.inference_mode(False)  # A cached tensor may later be needed by a backward pass.
def window_order(batch: int, height: int, width: int, window_size: int, shift: int) -> WindowOrder:
    numbers = torch.arange(batch * height * width)
    windows = partition(numbers.view(batch, height, width, 1), window_size, shift, fill=-1)[..., 0]
    regions = shift_regions(height, width, window_size, shift, numbers.device).repeat(batch, 1)
    masked = (regions != regions[:, :1]).any(1)
    # Edge windows go last, so that the other chunks need neither padding nor mask.
    ranking = (masked | (windows < 0).any(1)).argsort(stable=True)
    chunks = []
    for members in ranking.tensor_split(min(-(-windows.numel() // _CHUNK_TOKENS), len(windows))):
        places = windows[members].flatten()
        real = places >= 0
        slots = None if real.all() else real.nonzero()[:, 0]
        chunks.append(Chunk(places[real], len(members), slots, regions[members] if masked[members].any() else None))
    forward = torch.cat([chunk.tokens for chunk in chunks])
    return WindowOrder(tuple(chunks), forward, torch.empty_like(forward).index_copy_(0, forward, numbers))


class Reorder(torch.autograd.Function):
    """`rows[order]` for a permutation, whose gradient is a plain gather too."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
        ctx.inverse = inverse
        return rows.index_select(0, order)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient.index_select(0, ctx.inverse), None, None
