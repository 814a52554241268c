"""Bringing values to a device without waiting for it."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from swin_dense.ops.modes import is_eager


def upload(values: Any, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """Unlike `torch.tensor(values, device=device)`, this does not wait for the device to finish its work."""
    # CUDA has read pageable memory by the time that the call returns. Others may read it after it was freed.
    return torch.as_tensor(values, dtype=dtype).to(device, non_blocking=device.type == 'cuda')


def constant(values: tuple, device: torch.device) -> Tensor:
    """A model's settings as a tensor. It is uploaded once, because a CUDA graph cannot hold an upload."""
    return _uploaded(values, device) if is_eager() else torch.tensor(values, dtype=torch.float32, device=device)


@cache
@torch.inference_mode(False)
def _uploaded(values: tuple, device: torch.device) -> Tensor:
    return torch.tensor(values, dtype=torch.float32).to(device)
