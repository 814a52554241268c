"""The order of the training samples, and the loaders that fetch them.

Every random choice follows from the seed and the step, so resuming needs no saved random state and replays nothing.
"""

import signal
from collections.abc import Generator, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from mmengine.dataset import pseudo_collate
from torch.utils.data import DataLoader

from swin_dense.engine.dataset import FolderDataset
from swin_dense.engine.plan import Plan
from swin_dense.errors import UserError


def training_batches(
    plan: Plan, groups: np.ndarray, seed: int, rank: int, start: int
) -> Iterator[list[tuple[int, int]]]:
    """This process's batches of (sample, seed), from step `start` on.

    Processes and accumulation deal out the same batches, so trading one for the other changes no step's samples.
    """
    first_epoch, skipped = divmod(start, plan.steps_per_epoch)
    for epoch in range(first_epoch, -(-plan.steps // plan.steps_per_epoch)):
        rng = np.random.default_rng([seed, epoch])
        order = np.resize(rng.permutation(plan.images), plan.steps_per_epoch * plan.total_batch)
        batches = rng.permutation(order[np.argsort(groups[order], kind='stable')].reshape(-1, plan.batch_size))
        keys = np.stack([batches, rng.integers(2**32, size=batches.shape)], axis=-1)
        steps = keys.reshape(plan.steps_per_epoch, plan.accumulation, plan.processes, plan.batch_size, 2)
        for step in steps[skipped : plan.steps - epoch * plan.steps_per_epoch]:
            yield from ([(index, key) for index, key in batch] for batch in step[:, rank].tolist())
        skipped = 0


def load(
    dataset: FolderDataset, batches: Iterable[list], workers: int, device: torch.device
) -> Generator[dict, None, None]:
    """Collated batches. Close the generator to stop the workers."""
    loader: DataLoader = DataLoader(
        dataset,
        batch_sampler=batches,
        num_workers=workers,
        # Its thread also takes the batches from the workers, which would cost a step on a GPU several milliseconds.
        pin_memory=workers > 0 and device.type == 'cuda',
        collate_fn=_collate,
        worker_init_fn=_ignore_stop_signals,
        generator=torch.Generator(),  # leaves the global random state alone
    )
    iterator = iter(loader)
    try:
        for batch in iterator:
            if isinstance(batch, UserError):
                raise batch
            yield batch
    finally:
        if workers:
            iterator._shutdown_workers()  # type: ignore[attr-defined]


def _collate(items: list[Any]) -> Any:
    return next((item for item in items if isinstance(item, UserError)), None) or pseudo_collate(items)


def _ignore_stop_signals(worker: int) -> None:
    """Terminals and schedulers signal every process, but the main one needs its workers until it has saved."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
