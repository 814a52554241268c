"""Data loaders as mmengine builds them, with every random choice following from the seed and the step.

So resuming needs no saved random state, and loads no image twice.
"""

import math
import signal
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import count, islice
from typing import Any

import numpy as np
import torch
from mmengine.dataset import DefaultSampler, InfiniteSampler
from mmengine.dist import get_dist_info
from mmengine.registry import DATA_SAMPLERS
from mmengine.runner import Runner
from torch.utils.data import DataLoader, Sampler

from swin_dense.config.tree import as_plain
from swin_dense.engine.dataset import seed_everything
from swin_dense.engine.devices import can_pin
from swin_dense.errors import UserError

SAMPLING, AUGMENTATION, MODEL, VALIDATION = range(4)  # the random streams of a run
_CPU = torch.device('cpu')
_CHUNK = 256  # batches that a sampler draws from one seed


def seeds(seed: int, *place: int, length: int = 1) -> list[int]:
    """Independent seeds for each place in a run."""
    return np.random.SeedSequence(seed, spawn_key=place).generate_state(length).tolist()


@DATA_SAMPLERS.register_module()
class StepSampler(Sampler):
    """The default order: whole steps of batches that keep to one group of images where they can.

    Processes and accumulation deal out the same batches, so trading one for the other changes no step's samples.
    """

    def __init__(
        self, dataset: Any, seed: int, batch_size: int, accumulation: int = 1, drop_last: bool = False
    ) -> None:
        self.dataset, self.seed, self.batch_size, self.epoch = dataset, seed, batch_size, 0
        self.rank, self.processes = get_dist_info()
        self.groups = dataset.groups()[: len(dataset)] if hasattr(dataset, 'groups') else np.zeros(len(dataset), int)
        total = batch_size * accumulation * self.processes
        self.size = total * (len(dataset) // total if drop_last else math.ceil(len(dataset) / total))

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return self.size // self.processes

    def __iter__(self) -> Iterator[int]:
        rng = np.random.default_rng([self.seed, self.epoch])
        order = np.resize(rng.permutation(len(self.groups)), self.size)
        batches = rng.permutation(order[np.argsort(self.groups[order], kind='stable')].reshape(-1, self.batch_size))
        return iter(batches[self.rank :: self.processes].ravel().tolist())


class SeededBatches:
    """Any batch sampler as one endless stream, which can be entered at any step and gives each sample its seed."""

    def __init__(self, batches: Any, seed: int, accumulation: int) -> None:
        self.batches, self.sampler, self.seed, self.accumulation = batches, batches.sampler, seed, accumulation
        # An endless sampler gives the whole data set's length in every process.
        endless = isinstance(self.sampler, InfiniteSampler) or hasattr(self.sampler, 'source_ratio')
        sharing = get_dist_info()[1] if endless else 1
        self.steps_per_epoch = math.ceil(len(batches) / accumulation / sharing)
        self.steps = range(0)  # what the next iteration yields
        self._stream: Iterator[list[int]] | None = None

    def __len__(self) -> int:
        return self.steps_per_epoch * self.accumulation

    def __iter__(self) -> Iterator[list[tuple[int, int]]]:
        rank, processes = get_dist_info()
        self._stream = self._stream or self._enter(self.steps.start * self.accumulation)
        for step in self.steps:
            for part, batch in enumerate(islice(self._stream, self.accumulation)):
                keys = seeds(self.seed, AUGMENTATION, step, part * processes + rank, length=len(batch))
                yield list(zip(batch, keys, strict=True))

    def _enter(self, start: int) -> Iterator[list[int]]:
        # Another sampler may be endless, or depend on its earlier passes.
        passes = start // len(self.batches) if type(self.sampler) in (StepSampler, DefaultSampler) else 0
        return islice(self._draw(passes), start - passes * len(self.batches), None)

    def _draw(self, first: int) -> Iterator[list[int]]:
        for epoch in count(first):
            if hasattr(self.sampler, 'set_epoch'):
                self.sampler.set_epoch(epoch)
            batches = (batch for batch in self.batches)
            for number in count():
                seed_everything(seeds(self.seed, SAMPLING, epoch, number)[0], _CPU)
                if not (chunk := list(islice(batches, _CHUNK))):
                    break
                yield from chunk


class Samples:
    """Stands for a data set. It seeds each training sample, and notes each other sample's index for the metrics."""

    def __init__(self, dataset: Any) -> None:
        vars(self)['_dataset'] = dataset

    def __getattr__(self, name: str) -> Any:
        if name.startswith('__') or name == '_dataset':  # PyTorch and pickle probe for these.
            raise AttributeError(name)
        return getattr(self._dataset, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._dataset, name, value)

    def __deepcopy__(self, memo: dict) -> 'Samples':
        """mmengine copies a loader's settings, which must not take all the annotations with them."""
        return self

    def __len__(self) -> int:
        return len(self._dataset)

    def _load(self, index: int) -> Any:
        try:
            return self._dataset[index]
        except (AssertionError, FileNotFoundError) as error:  # from mmcv's reader, for a config's own data set
            if isinstance(error, AssertionError) and not str(error).startswith('failed to load'):
                raise
            raise UserError(f'A file of the data set is damaged or missing: {error}. Replace it.') from error

    def __getitem__(self, key: int | tuple[int, int]) -> Any:
        if isinstance(key, tuple):
            seed_everything(key[1], _CPU)
            return self._load(key[0])
        item = self._load(key)
        views = item['data_samples']
        for view in views if isinstance(views, list) else [views]:
            view.set_metainfo({'sample_idx': key})
        return item


def build_loader(
    settings: Mapping[str, Any], dataset: Any, seed: int, device: torch.device, accumulation: int | None = None
) -> DataLoader:
    """The loader of `settings` on a built data set. With an `accumulation` it is one for training."""
    settings = as_plain(settings) | {'dataset': Samples(dataset)}
    if 'generator' in settings:
        raise UserError("A loader's generator is not used. randomness.seed decides the order and the augmentation.")
    workers = settings.setdefault('num_workers', 0) > 0
    # Stock configs ask for it, and PyTorch would refuse that once the workers are set to 0.
    settings['persistent_workers'] = workers and settings.get('persistent_workers', accumulation is not None)
    # An upload from pinned memory overlaps the step. The pinning thread also takes the batches from the workers.
    settings.setdefault('pin_memory', can_pin(device))
    if not settings.get('sampler'):
        whole_steps = dict(batch_size=settings.get('batch_size', 1), drop_last=settings.get('drop_last', False))
        settings['sampler'] = (
            dict(type='StepSampler', accumulation=accumulation, **whole_steps)
            if accumulation
            else dict(type='DefaultSampler', shuffle=False)
        )
    if settings.get('batch_sampler') and settings.pop('drop_last', False):
        settings['batch_sampler']['drop_last'] = True
    loader = Runner.build_dataloader(settings, seed)
    loader.generator = torch.Generator()  # leaves the global random state alone
    if accumulation or loader.persistent_workers:
        loader.worker_init_fn = partial(_start_worker, loader.worker_init_fn)
    if accumulation and len(loader):
        vars(loader)['batch_sampler'] = SeededBatches(loader.batch_sampler, seed, accumulation)
    return loader


def stop_workers(iterator: Any) -> None:
    """They ignore the signal with which Python would end them."""
    if hasattr(iterator, '_shutdown_workers'):
        iterator._shutdown_workers()


def _start_worker(start: Callable[[int], None] | None, worker: int) -> None:
    """Terminals and schedulers signal every process, but the main one needs its workers until it has saved."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    if start:
        start(worker)
