"""Keeping float32 exact on a GPU, where cuDNN by default rounds it to TF32's ten bits."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch

_lock, _restore = threading.Lock(), ExitStack()
_users = 0


@contextmanager
def true_float32(device: torch.device) -> Iterator[None]:
    """PyTorch's switches serve the whole process, so they are put back when the last thread has left."""
    global _users
    if device.type == 'cpu':
        yield
        return
    with _lock:
        if not _users:
            _switch_off()
        _users += 1
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if not _users:
                _restore.close()


def _switch_off() -> None:
    backends: Any = torch.backends
    parts = (backends.cuda.matmul, backends.mkldnn.matmul, backends.cudnn.conv, backends.cudnn.rnn)
    for part in parts:
        _restore.callback(setattr, part, 'fp32_precision', part.fp32_precision)
    # The older switches raise an error for whoever reads them while they disagree with the newer ones.
    with suppress(RuntimeError):
        _restore.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        torch.set_float32_matmul_precision('highest')
    with suppress(RuntimeError):
        _restore.callback(setattr, backends.cudnn, 'allow_tf32', backends.cudnn.allow_tf32)
        backends.cudnn.allow_tf32 = False
    for part in parts:
        part.fp32_precision = 'ieee'
