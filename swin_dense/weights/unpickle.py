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
    with path.open('rb') as file:
        if file.read(4) != b'PK\x03\x04':  # the format before PyTorch 1.6
            return None
        with zipfile.ZipFile(file) as archive:
            return archive.testzip() if any(part.CRC for part in archive.infolist()) else None
