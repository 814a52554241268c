"""What became of each training step. An accelerator is asked only now and then, since the host must wait for it."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from swin_dense.errors import logger


class Outcome(NamedTuple):
    step: int  # counted from 1
    rate: float
    terms: list[dict[str, Any]]  # of each batch
    checks: dict[str, Any]  # `GuardedOptimWrapper`'s, if it was there and took a step
    images: list[list[str | None]]  # of each batch

    @property
    def means(self) -> dict[str, float]:
        columns = {name: [part[name] for part in self.terms if name in part] for name in self.terms[0]}
        return {name: sum(values) / len(values) for name, values in columns.items()}

    @property
    def skipped(self) -> bool:
        return not all(math.isfinite(self.checks.get(name, 0)) for name in ('loss', 'grad_norm'))

    @property
    def failed(self) -> bool:
        """Finding its scale by overflowing is how fp16 normally works."""
        return self.skipped and not (math.isfinite(self.checks['loss']) and self.checks.get('scale', 1) > 1)

    def report_failure(self) -> None:
        spoilt = [[name for name in part if name != 'loss' and not math.isfinite(part[name])] for part in self.terms]
        for paths, names in zip(self.images, spoilt, strict=True):
            if names or not any(spoilt):
                images = ', '.join(Path(path).name for path in paths if path) or 'this batch'
                terms = ', '.join(names) or 'a gradient'
                logger.warning(f'Skipped step {self.step}: {terms} is not finite on {images}')


def as_number(value: Any) -> Tensor:
    """A term of `train_step`, where it lies, without its graph."""
    value = torch.as_tensor(value).detach().float()
    return value.mean() if value.dim() else value


def fetch(outcomes: Sequence[Outcome]) -> None:
    """Replace their tensors by floats, in one transfer."""
    places: dict[torch.device, list[tuple[dict, str]]] = {}
    for part in (part for outcome in outcomes for part in (*outcome.terms, outcome.checks)):
        for name, value in part.items():
            if isinstance(value, Tensor):
                places.setdefault(value.device, []).append((part, name))
    for there in places.values():
        for (part, name), value in zip(there, torch.stack([part[name] for part, name in there]).tolist(), strict=True):
            part[name] = value
