"""`torch.load(weights_only=True)` for files that also hold another library's bookkeeping.

Training files of mmengine, timm and the official code pickle log buffers, NumPy values and config objects beside the
weights. None of that is needed, so each of those names is answered with an inert stand-in, never with the real thing.
"""

import pickle
import re
import threading
import zipfile
from collections import OrderedDict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from io import BufferedReader
from pathlib import Path
from typing import Any

import torch
from torch import serialization

from swin_dense.errors import UserError


class Skipped:
    """Takes the place of a pickled object that is not rebuilt."""

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


def _log_statistic(owner: Any, name: Any) -> None:
    """Stands in for `getattr`, through which mmengine's HistoryBuffer pickles four of its methods."""
    if owner is not Skipped or name not in ('min', 'max', 'mean', 'current'):
        raise pickle.UnpicklingError('GLOBAL getattr is not allowed here')


_STAND_INS: list[Any] = [
    (_log_statistic, 'builtins.getattr'),
    (Skipped, 'mmengine.logging.history_buffer.HistoryBuffer'),
    (Skipped, 'argparse.Namespace'),
    (Skipped, 'numpy.dtype'),
    (Skipped, 'numpy.ndarray'),
    *(
        (Skipped, f'numpy.{core}.multiarray.{name}')
        for core in ('core', '_core')
        for name in ('_reconstruct', 'scalar')
    ),
    (OrderedDict, 'yacs.config.CfgNode'),
    (OrderedDict, 'mmcv.utils.config.ConfigDict'),
    (OrderedDict, 'mmengine.config.config.ConfigDict'),
]
_LOCK = threading.Lock()


@contextmanager
def _only_stand_ins() -> Iterator[None]:
    """Replace torch's process-wide allow-list for a moment: other code often adds the real `getattr` to it."""
    with _LOCK:
        previous = serialization.get_safe_globals()
        serialization.clear_safe_globals()
        serialization.add_safe_globals(_STAND_INS)
        try:
            yield
        finally:
            serialization.clear_safe_globals()
            serialization.add_safe_globals(previous)


def unpickle(path: Path) -> Any:
    """The content of a file written by `torch.save`, on the CPU. No code named in the file runs."""
    if torch.__version__ < '2.6':
        raise UserError(
            f'Refused {path}: before PyTorch 2.6, a crafted file can run code in spite of weights_only. '
            "Use pretrained='imagenet' or a .safetensors file."
        )
    try:
        with _only_stand_ins(), path.open('rb') as file, ThreadPoolExecutor(1) as pool:
            if not file.peek(4).startswith(b'PK\x03\x04'):
                return _load_unzipped(file, path.stat().st_size)
            damage = pool.submit(_find_damage, path)
            content = torch.load(file, map_location='cpu', weights_only=True)
    except pickle.UnpicklingError as error:
        if refused := re.search(r'GLOBAL ([\w.]+) ', str(error)):
            raise UserError(
                f'Refused {path}: loading it would run code ({refused[1]}). Nothing was run. '
                'Ask its author for the weights alone, as a state dict or a .safetensors file.'
            ) from None
        raise
    if part := damage.result():
        raise UserError(f'{path} is damaged: the checksum of its part {part} is wrong. Copy or download it again.')
    return content


def _find_damage(path: Path) -> str | None:
    """The first part that differs from its checksum. PyTorch writes them, unless told not to, but never reads them."""
    with zipfile.ZipFile(path) as archive:
        return archive.testzip() if any(part.CRC for part in archive.infolist()) else None


def _load_unzipped(file: BufferedReader, size: int) -> Any:
    """The format before PyTorch 1.6, in which OpenMMLab publishes. PyTorch 2.16 reads it only without `weights_only`.

    It is five pickles, then the storages. Here PyTorch's restricted unpickler reads the former, and the latter are
    zeroed buffers that cannot be resized and that together cannot exceed the file.
    """
    from torch._weights_only_unpickler import Unpickler

    buffers: dict[str, bytearray] = {}

    class Reader(Unpickler):
        def persistent_load(self, saved: tuple) -> torch.TypedStorage:
            nonlocal size
            _, kind, key, _, count, view = saved
            if key not in buffers:
                size -= (length := count * kind.dtype.itemsize)
                if view is not None or size < 0:
                    raise pickle.UnpicklingError('a storage does not lie in the file')
                buffers[key] = bytearray(length)
            values = torch.frombuffer(buffers[key] or bytearray(1), dtype=torch.uint8)
            return torch.TypedStorage(wrap_storage=values.untyped_storage(), dtype=kind.dtype, _internal=True)

    if Reader(file).load() != serialization.MAGIC_NUMBER:
        raise pickle.UnpicklingError('not a file of torch.save')
    try:
        _, _, content, keys = (Reader(file, encoding='utf-8').load() for _ in range(4))
    except pickle.UnpicklingError as error:
        if file.peek(1):
            raise
        raise EOFError from error  # A name that is cut short would pass for foreign code.
    for key in keys:
        buffer = buffers.pop(key)
        if len(file.read(8)) + file.readinto(buffer) != 8 + len(buffer):  # Each starts with its count again.
            raise EOFError
    if buffers:
        raise pickle.UnpicklingError('a storage does not lie in the file')
    with torch.sparse.check_sparse_tensor_invariants():
        torch._utils._validate_loaded_sparse_tensors()
    return content
