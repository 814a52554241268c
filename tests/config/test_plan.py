import math

import pytest
import torch
from mmengine.registry import PARAM_SCHEDULERS

from swin_dense import UserError
from swin_dense.config.plan import plan_batch, plan_length
from swin_dense.config.read import read_config
from swin_dense.config.task import task_of

STOCK = 'mmdet::swin/mask-rcnn_swin-t-p4-w7_fpn_1x_coco.py'


def rates(config, steps, epoch):
    optimiser = torch.optim.SGD([torch.zeros(1)], lr=config.optim_wrapper.optimizer.lr)
    stages = [PARAM_SCHEDULERS.build(dict(stage, optimizer=optimiser)) for stage in config.param_scheduler]
    found = []
    for step in range(1, steps + 1):
        found.append(optimiser.param_groups[0]['lr'])
        for scheduler in stages:
            if not scheduler.by_epoch or step % epoch == 0:
                scheduler.step()
    return found


def with_schedule(*stages, **options):
    return read_config('upernet_swin_t_lite', {'param_scheduler': list(stages), **options})


@pytest.mark.parametrize(('processes', 'accumulation'), [(1, 8), (2, 4), (8, 1)])
def test_the_coco_recipe_is_the_same_on_any_number_of_devices(processes, accumulation):
    config, stated = read_config('cascade_swin_t_coco'), read_config('cascade_swin_t_coco')
    batch = plan_batch(config, processes)
    assert (batch.total, batch.accumulation, plan_length(config, 7330)) == (16, accumulation, 36 * 7330)
    assert config.to_dict() == stated.to_dict()


@pytest.mark.parametrize(
    ('name', 'options', 'batch_size', 'total', 'factor'),
    [
        ('upernet_swin_t_ade20k', {}, 2, 4, 1 / 4),
        ('upernet_swin_t_ade20k', {'auto_scale_lr.enable': True}, None, 4, 1 / 4),
        ('upernet_swin_t_ade20k', {'auto_scale_lr.enable': False}, 3, 6, 1),
        ('upernet_swin_t_ade20k', {'optim_wrapper.accumulative_counts': 2}, None, 4, 1 / 2),
        (STOCK, {}, None, 4, 1),
        (STOCK, {'auto_scale_lr.enable': True}, 4, 8, 1 / 2),
        ('mmdet::dino/dino-4scale_r50_8xb2-12e_coco.py', {}, None, 4, 1),
        ('mmdet::dino/dino-4scale_r50_8xb2-12e_coco.py', {}, 1, 2, 1 / 8),
    ],
)
def test_the_rate_follows_the_batch_as_auto_scale_lr_says(name, options, batch_size, total, factor):
    config = read_config(name, options)
    rate = config.optim_wrapper.optimizer.lr
    for _ in range(2):
        assert plan_batch(config, 2, batch_size).total == total
        assert config.optim_wrapper.optimizer.lr == pytest.approx(rate * factor)


def test_epochs_move_the_milestones():
    config = read_config('cascade_swin_t_coco')
    assert plan_length(config, 10, epochs=12) == 120
    found = rates(config, 120, 10)
    assert [found[step] for step in (0, 11, 89, 90, 110)] == pytest.approx([1e-7, 1e-4, 1e-4, 1e-5, 1e-6])


@pytest.mark.parametrize(
    'name',
    [
        *('cascade_swin_t_coco', 'upernet_swin_t_ade20k', 'upernet_swin_t_lite', STOCK),
        'mmdet::rtmdet/rtmdet_l_8xb32-300e_coco.py',
        'mmseg::swin/swin-tiny-patch4-window7-in1k-pre_upernet_8xb2-160k_ade20k-512x512.py',
    ],
)
@pytest.mark.parametrize('iters', [1, 2, 7, 25, 300, 2000])
def test_any_length_warms_up_decays_and_can_be_planned_again(name, iters):
    config = read_config(name)
    assert plan_length(config, 8, iters=iters) == iters
    found, peak = rates(config, iters, 8), config.optim_wrapper.optimizer.lr
    assert 0.85 * peak < max(found) <= peak * 1.000001
    assert min(found[:-1], default=peak) > 0
    assert iters < 25 or found[-1] < peak / 15
    planned = config.to_dict()
    assert plan_length(config, 8) == iters
    assert config.to_dict() == planned


@pytest.mark.parametrize('name', ['cascade_swin_t_lite', 'upernet_swin_t_ade20k'])
@pytest.mark.parametrize('iters', [1, 3, 15, 60, 400])
def test_a_trained_model_gets_its_warm_up_however_short_the_run(name, iters):
    config = read_config(name, {'load_from': 'best.pth'})
    found, peak = rates(config, plan_length(config, 8, iters=iters), 8), config.optim_wrapper.optimizer.lr
    assert all(0 < rate <= peak * (step + 1.01) / 30 for step, rate in enumerate(found[:-1]))
    assert iters < 60 or (max(found) > 0.4 * peak and found[-1] < peak / 15)
    planned = config.to_dict()
    plan_length(config, 8)
    assert config.to_dict() == planned


def test_a_schedule_stays_as_written_without_a_new_length():
    stages = [
        dict(type='LinearLR', start_factor=0.1, by_epoch=False, end=200),
        dict(type='ExponentialLR', gamma=0.5, by_epoch=True),
    ]
    config = with_schedule(*stages)
    plan_length(config, 10)
    assert config.param_scheduler == stages


def test_a_lone_constant_warm_up_keeps_its_length():
    config = with_schedule(dict(type='ConstantLR', factor=0.1, by_epoch=False, end=500))
    found = rates(config, plan_length(config, 10, iters=6000), 10)
    assert [found[step] for step in (0, 498, 500, 5999)] == pytest.approx([2e-5, 2e-5, 2e-4, 2e-4])


@pytest.mark.parametrize(
    'stage',
    [
        dict(type='ExponentialLR', gamma=0.9),
        dict(type='StepLR', step_size=10, gamma=0.5),
        dict(type='CosineRestartLR', periods=[15, 15], restart_weights=[1, 0.5], eta_min=0),
        dict(type='OneCycleLR', eta_max=1e-3, total_steps=300, by_epoch=False),
    ],
)
@pytest.mark.parametrize('steps', [151, 600])
def test_a_stretched_schedule_has_the_same_shape(stage, steps):
    plain, stretched = with_schedule(stage), with_schedule(stage)
    before, after = (
        rates(plain, plan_length(plain, 10), 10),
        rates(stretched, plan_length(stretched, 10, iters=steps), 10),
    )
    for share in (0.2, 0.4, 0.7):
        assert after[math.ceil(share * steps)] == pytest.approx(before[round(share * 300)], rel=0.06)


def test_a_decay_that_would_end_early_is_stretched():
    config = read_config('upernet_swin_t_lite', {'train_cfg.max_iters': 600})
    assert rates(config, plan_length(config, 60), 60)[300] == pytest.approx(1e-4, rel=0.01)


def test_a_shortened_run_still_reaches_its_hooks_and_validations():
    config = read_config('mmdet::rtmdet/rtmdet_l_8xb32-300e_coco.py')
    task_of(config)
    plan_length(config, 5, epochs=30)
    assert config.custom_hooks[1].switch_epoch == 28
    assert config.train_cfg == dict(by_epoch=True, max_epochs=30, val_interval=10, dynamic_intervals=[(28, 1)])


@pytest.mark.parametrize(
    ('options', 'named'),
    [
        ({'train_cfg.max_iters': 5}, '--epochs or --iters'),
        ({'train_cfg.val_intervall': 5}, 'val_intervall'),
        ({'train_cfg.type': 'MyLoop'}, 'MyLoop'),
        ({'train_cfg.val_interval': 0}, 'at least 1'),
    ],
)
def test_a_loop_setting_is_not_ignored(options, named):
    with pytest.raises(UserError, match=named):
        plan_length(read_config('cascade_swin_t_coco', options), 120)
