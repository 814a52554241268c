"""Choosing the device and the precision, and joining the processes that torchrun started."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from datetime import timedelta

import torch
from torch import distributed

from swin_dense.errors import UserError

_PRECISIONS = {'fp32': torch.float32, 'bf16': torch.bfloat16, 'fp16': torch.float16}
_LESS_MEMORY = (
    'These help: --cfg-options model.backbone.with_cp=True (recomputes activations), --cfg-options '
    'train_dataloader.batch_size=1 (keeps the total batch by accumulation), --precision bf16, or a _lite config.'
)


def choose_device(name: str | torch.device | None) -> torch.device:
    try:
        device = torch.device(name or ('cuda' if torch.cuda.is_available() else 'cpu'))
        if device.type == 'cuda' and device.index is None:
            device = torch.device('cuda', int(os.environ.get('LOCAL_RANK', 0)))
        torch.empty(1, device=device)
    except (RuntimeError, AssertionError) as error:
        raise UserError(f'Cannot use the device {name}: {str(error).splitlines()[0]} Try --device cpu.') from error
    return device


@contextmanager
def process_group(device: torch.device) -> Iterator[None]:
    """Join the other processes, if there are any. mmengine would do so on GPUs only."""
    if device.type == 'cuda':
        torch.cuda.set_device(device)
    if int(os.environ.get('WORLD_SIZE', 1)) == 1 or distributed.is_initialized():
        yield
        return
    # The others wait while the first process scores and saves.
    distributed.init_process_group('nccl' if device.type == 'cuda' else 'gloo', timeout=timedelta(hours=1))
    yield
    distributed.barrier()
    distributed.destroy_process_group()


def choose_precision(name: str | None, device: torch.device) -> str:
    """The precision of training. By default that is bf16 on GPUs that compute in it natively."""
    if name is None:
        return 'bf16' if device.type == 'cuda' and torch.cuda.is_bf16_supported(including_emulation=False) else 'fp32'
    if name not in _PRECISIONS:
        raise UserError(f'Unknown precision {name!r}. Choose one of {", ".join(_PRECISIONS)}.')
    return name


def autocast(device: torch.device, precision: str) -> AbstractContextManager:
    return torch.autocast(device.type, _PRECISIONS[precision] if precision != 'fp32' else None, precision != 'fp32')


@contextmanager
def explain_memory_errors(remedy: str = _LESS_MEMORY) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not isinstance(error, MemoryError | torch.OutOfMemoryError) and "can't allocate memory" not in str(error):
            raise
        raise UserError(f'Out of memory. {remedy}') from error
