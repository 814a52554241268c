import random
from collections import Counter

import numpy as np
import pytest
import torch
from mmengine.registry import PARAM_SCHEDULERS

from swin_dense import UserError
from swin_dense.config.read import read_config
from swin_dense.engine.loading import training_batches
from swin_dense.engine.plan import Plan, make_plan


def rates(config):
    optimiser = torch.optim.SGD([torch.zeros(1)], lr=config.optim_wrapper.optimizer.lr)
    schedulers = [PARAM_SCHEDULERS.build(dict(stage, optimizer=optimiser)) for stage in config.param_scheduler]
    found = []
    for _ in range(config.train_cfg.max_iters):
        found.append(optimiser.param_groups[0]['lr'])
        for scheduler in schedulers:
            scheduler.step()
    return found


@pytest.mark.parametrize(('processes', 'accumulation'), [(1, 8), (2, 4), (8, 1)])
def test_the_coco_recipe_is_the_same_on_any_number_of_devices(processes, accumulation):
    config = read_config('cascade_swin_t_coco')
    plan = make_plan(config, 117_266, processes)
    assert (plan.total_batch, plan.accumulation, plan.steps) == (16, accumulation, 36 * 7330)
    warm_up, drops = config.param_scheduler
    assert (warm_up.end, drops.milestones, config.optim_wrapper.optimizer.lr) == (500, [27 * 7330, 33 * 7330], 1e-4)


def test_an_explicit_batch_size_scales_the_rate():
    config = read_config('upernet_swin_t_ade20k')
    assert make_plan(config, 20_210, processes=2, batch_size=2).total_batch == 4
    assert config.optim_wrapper.optimizer.lr == pytest.approx(6e-5 / 4)


def test_epochs_move_the_milestones():
    config = read_config('cascade_swin_t_coco')
    assert make_plan(config, 160, 1, epochs=12).steps == 120
    found = rates(config)
    assert [found[step] for step in (0, 11, 89, 90, 110)] == pytest.approx([1e-7, 1e-4, 1e-4, 1e-5, 1e-6])


@pytest.mark.parametrize('name', ['cascade_swin_t_coco', 'upernet_swin_t_ade20k', 'upernet_swin_t_lite'])
@pytest.mark.parametrize('iters', [1, 2, 7, 25, 300, 2000])
def test_any_length_warms_up_decays_and_can_be_planned_again(name, iters):
    config = read_config(name)
    plan, peak = make_plan(config, 120, 1, iters=iters), config.optim_wrapper.optimizer.lr
    found = rates(config)
    assert 0.85 * peak < max(found) <= peak * 1.000001
    assert min(found[:-1], default=peak) > 0
    assert iters < 25 or found[-1] < peak / 20
    planned = config.to_dict()
    assert make_plan(config, 120, 1) == plan
    assert config.to_dict() == planned


def test_a_longer_loop_stretches_the_schedule_too():
    config = read_config('upernet_swin_t_lite', {'train_cfg.max_iters': 600})
    make_plan(config, 120, 1)
    assert rates(config)[315] == pytest.approx(0.5e-4)


def test_a_length_in_the_wrong_unit_is_not_ignored():
    with pytest.raises(UserError, match='--epochs or --iters'):
        make_plan(read_config('cascade_swin_t_coco', {'train_cfg.max_iters': 5}), 120, 1)


@pytest.mark.parametrize('seed', range(10))
def test_batches_cover_each_epoch_and_resume_anywhere(seed):
    choose = random.Random(seed)
    images, size, processes, accumulation = choose.randint(1, 60), *(choose.randint(1, 3) for _ in range(3))
    epoch = Plan(images, size, processes, accumulation, 1).steps_per_epoch
    plan, groups = Plan(images, size, processes, accumulation, 3 * epoch), np.arange(images) % 2
    ranks = [list(training_batches(plan, groups, seed, rank, 0)) for rank in range(processes)]
    first = [batch for batches in ranks for batch in batches[: epoch * accumulation]]
    counts = Counter(index for batch in first for index, _ in batch)
    assert len(counts) == images and max(counts.values()) - min(counts.values()) <= 1
    assert sum(len({groups[index] for index, _ in batch}) > 1 for batch in first) <= 1
    seeds = [key for batches in ranks for batch in batches for _, key in batch]
    assert len(set(seeds)) == len(seeds) == plan.steps * plan.total_batch
    start = choose.randint(0, plan.steps)
    assert list(training_batches(plan, groups, seed, 0, start)) == ranks[0][start * accumulation :]
