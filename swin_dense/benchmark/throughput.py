"""Whole models at a steady pace, as a GPU needs to be measured: many steps in a row, of varied image sizes."""

import multiprocessing
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

import torch
from mmengine.config import Config
from mmengine.dataset import Compose, pseudo_collate
from mmengine.hooks import Hook
from mmengine.registry import HOOKS
from mmengine.runner import Runner

from swin_dense.apis.build import build_dataset, building
from swin_dense.apis.train import train
from swin_dense.benchmark.sides import SIDES, build_side, data_config, same_results, stock_optimiser, weights_file
from swin_dense.benchmark.timing import OURS, Settings, Work, clock, time_in_turn
from swin_dense.config.data import read_data
from swin_dense.config.task import task_of
from swin_dense.config.tree import as_plain
from swin_dense.engine.devices import autocast

_MODELS = ['cascade_swin_t_coco', 'upernet_swin_t_ade20k']
_SIZES = 4
_UNTIMED_STEPS = 6  # in which the loader's head start wears off


def batches(settings: Settings) -> Iterator[dict]:
    for name in settings.models or _MODELS:
        for batch in [settings.batch] if settings.batch else [1, 8]:
            work = {
                side: partial(_batches, side, name, batch, weights_file(name, settings), settings) for side in SIDES
            }
            yield time_in_turn(
                f'{name}: from a loaded batch of {batch} to results', work, settings.rounds, same_results
            )


def throughput(settings: Settings) -> Iterator[dict]:
    for name in settings.models or _MODELS:
        work = {side: partial(_throughput, side, name, weights_file(name, settings), settings) for side in SIDES}
        title = f'{name}: a step of a training run on {settings.batch or 2} images, loading included'
        yield time_in_turn(title, work, settings.rounds)


def _batches(side: str, name: str, batch: int, weights: Path, settings: Settings) -> Work:
    config = data_config(name, settings)
    task, samples = task_of(config), read_data(config, ('val',)).splits['val']
    config, model = build_side(side, config, weights, settings.device)
    steps, inputs = as_plain(config.test_dataloader.dataset.pipeline), []
    long, short = steps[1]['scale']
    for number in range(_SIZES):
        steps[1]['scale'] = (long, short - short // 25 * number)
        with building(config, 'test pipeline'):
            pipeline = Compose(steps)
        # A batch repeats one image, because mmseg tests only images of one size together.
        path = str(samples[number % len(samples)].path)
        inputs.append(pseudo_collate([pipeline({'img_path': path}) for _ in range(batch)]))
    model.eval()

    @torch.no_grad()
    def run(_: None) -> Any:
        for data in inputs:
            with autocast(torch.device(settings.device), settings.precision):
                outputs = model.test_step(data)
            outputs = [task.to_result(output, []) for output in outputs] if side == OURS else outputs
        return outputs[0]

    return Work(run, digest=lambda output: output if side == OURS else task.to_result(output, []), steps=_SIZES)


class _Finished(Exception):
    """Ends a run before it validates and saves. It carries the time of the steps."""


@HOOKS.register_module()
class Stopwatch(Hook):
    def __init__(self, steps: int) -> None:
        self.steps, self.started = steps, time.perf_counter()

    def after_train_iter(self, runner: Runner, batch_idx: int, **others: Any) -> None:
        if runner.iter + 1 == _UNTIMED_STEPS:
            self.started = clock()
        elif runner.iter + 1 == _UNTIMED_STEPS + self.steps:
            raise _Finished(clock() - self.started)


def _throughput(side: str, name: str, weights: Path, settings: Settings) -> Work:
    """Each round is a new run with the same seed, so the warm-up round has shown cuDNN every size."""
    multiprocessing.set_start_method(None, force=True)  # as in a new process, not a spawned one
    config, batch = data_config(name, settings), settings.batch or 2
    hooks, steps = [dict(type='Stopwatch', steps=settings.steps)], 1000 * (_UNTIMED_STEPS + settings.steps)

    def run(_: None) -> float:
        folder = mkdtemp(dir=settings.scratch)
        try:
            if side == OURS:
                options = dict(data=config.data.root, batch_size=batch, iters=steps, precision=settings.precision)
                changes = {'custom_hooks': hooks, 'train_dataloader.batch_size': batch}
                train(name, folder, load_from=str(weights), device=settings.device, cfg_options=changes, **options)
            else:
                _stock_runner(config, weights, folder, hooks, steps, settings).train()
        except _Finished as finished:
            return finished.args[0]
        raise AssertionError('The stopwatch did not end the run.')

    return Work(run, seconds=lambda seconds: seconds, steps=settings.steps)


def _stock_runner(config: Config, weights: Path, folder: str, hooks: list, steps: int, settings: Settings) -> Runner:
    """What mmdet's and mmseg's `tools/train.py` build, with the hooks and cuDNN settings of their default runtimes."""
    spec = read_data(config, ('train',))
    config, model = build_side('stock', config, weights, settings.device)
    model.init_weights = lambda: None
    loader = as_plain(config.train_dataloader) | dict(batch_size=settings.batch or 2)
    loader |= dict(dataset=build_dataset(config, 'train', spec), sampler=dict(type='InfiniteSampler'))
    if config.default_scope == 'mmdet':
        loader['batch_sampler'] = dict(type='AspectRatioBatchSampler')
    return Runner(
        model,
        folder,
        train_dataloader=loader,
        train_cfg=dict(by_epoch=False, max_iters=steps),
        optim_wrapper=stock_optimiser(config, settings.precision),
        param_scheduler=as_plain(config.param_scheduler)[:1],  # the warm-up
        default_hooks=dict(logger=dict(type='LoggerHook', interval=50), checkpoint=None),
        custom_hooks=hooks,
        env_cfg=dict(cudnn_benchmark=config.default_scope == 'mmseg'),
        log_processor=dict(by_epoch=False),
        log_level='ERROR',
        default_scope=config.default_scope,
        randomness=dict(seed=0),
        experiment_name=Path(folder).name,
    )
