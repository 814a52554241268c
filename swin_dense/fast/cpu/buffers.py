"""Memory for large maps that is used again.

The C library hands a large block back to the system when it is freed, and the next one faults in page by page, which
takes ten times as long as filling it. Small temporaries stay in its heap, so the fast paths work piece by piece and
write into these buffers.
"""

import math
import weakref
from collections.abc import Callable, Sequence
from itertools import chain

import numpy as np
import torch
from torch import Tensor

# In bytes: the largest temporary that the heap reliably keeps, and the most memory that waits here to be used again.
PIECE, _MOST_IDLE = 2**22, 3 * 2**27
# Blocks that no tensor uses, oldest first. A finaliser can run at any moment, even while its own thread would hold a
# lock, so this is changed only by single operations, which are atomic.
_IDLE: dict[int, np.ndarray] = {}


def empty(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """`torch.empty`, in memory that comes back here when the last view of it is gone."""
    size = math.prod(shape) * dtype.itemsize
    if not PIECE < size <= _MOST_IDLE:
        return torch.empty(shape, dtype=dtype, device='cpu')
    block = _take(size)
    weakref.finalize(lent := block[:size], _give_back, block)
    return torch.from_numpy(lent).view(dtype).view(shape).detach()


def in_pieces(function: Callable[..., Tensor], row_bytes: int, *inputs: Tensor) -> Tensor:
    """`function(*inputs)` for a function that treats each row alone, with temporaries of `row_bytes` for each."""
    rows = len(inputs[0])
    if (count := min(-(-rows * row_bytes // PIECE), rows)) <= 1:
        return function(*inputs)
    pieces = map(function, *(x.tensor_split(count) for x in inputs))
    first = next(pieces)
    result = empty((rows, *first.shape[1:]), first.dtype)
    for target, piece in zip(result.tensor_split(count), chain([first], pieces), strict=True):
        target.copy_(piece)
    return result


def _take(size: int) -> np.ndarray:
    for key, block in sorted(_IDLE.copy().items(), key=lambda item: len(item[1])):
        if size <= len(block) <= 2 * size and _IDLE.pop(key, None) is not None:
            return block
    # With room for a somewhat larger image. Pages cost nothing until they are used.
    return torch.empty(size + size // 4, dtype=torch.uint8, device='cpu').numpy()


def _give_back(block: np.ndarray) -> None:
    _IDLE[id(block)] = block
    while sum(map(len, (idle := _IDLE.copy()).values())) > _MOST_IDLE:
        _IDLE.pop(next(iter(idle)), None)
