"""Repairs to mmengine 0.10.7, for those who use the backbone under the stock Runner and `mmdet.apis`."""

import os.path
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from mmengine.logging import HistoryBuffer
from mmengine.runner import CheckpointLoader
from mmengine.utils.dl_utils import misc


def repair_operator_search() -> None:
    """mmengine looks for mmcv's operators with `pkgutil.find_loader`, which Python 3.14 removed."""
    misc.pkgutil = SimpleNamespace(find_loader=find_spec)


def repair_checkpoint_loading() -> None:
    """Let mmengine read its own checkpoints, which PyTorch has refused since 2.6 for their log buffers.

    `weights_only` stays on, and the few extra types are allowed only during the call. Delete this when mmengine
    stops pickling `HistoryBuffer`.
    """
    if torch.__version__ >= '2.6':
        CheckpointLoader.register_scheme('', _load_local_file, force=True)


def _load_local_file(filename: str, map_location: Any) -> Any:
    numeric = [type(np.dtype(code)) for code in '?bhilqBHILQefd']
    allowed: list[Any] = [HistoryBuffer, (_log_statistic, 'builtins.getattr'), np.ndarray, np.dtype, *numeric]
    for name, function in (('_reconstruct', np.empty(0).__reduce__()[0]), ('scalar', np.int8(0).__reduce__()[0])):
        allowed += [(function, f'numpy.{core}.multiarray.{name}') for core in ('core', '_core')]
    with torch.serialization.safe_globals(allowed):
        return torch.load(os.path.expanduser(filename), map_location=map_location, weights_only=True)


def _log_statistic(owner: Any, name: Any) -> Any:
    """As much of `getattr` as a pickled `HistoryBuffer` needs. The real one would reach any function."""
    if owner is not HistoryBuffer or name not in ('min', 'max', 'mean', 'current'):
        raise ValueError(f'Refused a checkpoint that asks for the attribute {name!r} of {owner!r}.')
    return getattr(owner, name)
