import random
from collections import Counter
from itertools import islice

import numpy as np
import pytest
import torch
from mmengine.dataset import InfiniteSampler
from torch.utils.data import BatchSampler, RandomSampler

from swin_dense.engine import loading
from swin_dense.engine.loading import SeededBatches, StepSampler


class Images(list):
    def groups(self):
        return np.arange(len(self)) % 2


def batches(sampler, size, accumulation, steps):
    stream = SeededBatches(BatchSampler(sampler, size, False), 3, accumulation)
    stream.steps = steps
    return list(stream)


@pytest.mark.parametrize('seed', range(10))
def test_batches_cover_each_epoch_and_do_not_depend_on_the_processes(seed, monkeypatch):
    choose = random.Random(seed)
    images, size, processes, accumulation = choose.randint(1, 60), *(choose.randint(1, 3) for _ in range(3))
    epoch = -(-images // (size * processes * accumulation))

    def share(rank, processes, accumulation):
        monkeypatch.setattr(loading, 'get_dist_info', lambda: (rank, processes))
        return batches(
            StepSampler(Images(range(images)), seed, size, accumulation), size, accumulation, range(3 * epoch)
        )

    dealt = [
        batch
        for part in zip(*(share(r, processes, accumulation) for r in range(processes)), strict=True)
        for batch in part
    ]
    assert dealt == share(0, 1, processes * accumulation)
    first = dealt[: len(dealt) // 3]
    counts = Counter(index for batch in first for index, _ in batch)
    assert len(counts) == images and max(counts.values()) - min(counts.values()) <= 1
    assert sum(len({index % 2 for index, _ in batch}) > 1 for batch in first) <= 1
    seeds = [key for batch in dealt for _, key in batch]
    assert len(set(seeds)) == len(seeds)


@pytest.mark.parametrize(
    'sampler',
    [
        lambda data: StepSampler(data, 0, 3, 2),
        lambda data: InfiniteSampler(data, seed=0),
        RandomSampler,  # draws from the global generator
    ],
)
def test_any_sampler_can_be_entered_at_any_step(sampler):
    data = Images(range(1000))
    whole = batches(sampler(data), 3, 2, range(400))
    for start in (1, 150, 167, 333):
        torch.rand(start)
        assert batches(sampler(data), 3, 2, range(start, 400)) == list(islice(whole, 2 * start, None))
