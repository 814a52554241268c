"""Turning a recipe into optimiser steps, for the data and the devices at hand."""

import math
from dataclasses import dataclass
from typing import Any

from mmengine.config import Config

from swin_dense.errors import UserError

# Validating more often than this would take up much of a run that was shortened.
_SHORTEST_RESCALED_INTERVAL = 500


@dataclass(frozen=True)
class Plan:
    images: int
    batch_size: int  # in each process
    processes: int
    accumulation: int
    steps: int

    @property
    def total_batch(self) -> int:
        return self.batch_size * self.processes * self.accumulation

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(self.images / self.total_batch)

    def __str__(self) -> str:
        parts = [f'{self.batch_size} at a time']
        parts += [f'{self.processes} processes'] * (self.processes > 1)
        parts += [f'{self.accumulation} accumulated'] * (self.accumulation > 1)
        batch = f'{self.total_batch} images' + (f' ({" x ".join(parts)})' if len(parts) > 1 else '')
        return f'{self.steps} steps of {batch}, {self.steps / self.steps_per_epoch:.3g} epochs'


def make_plan(
    config: Config,
    images: int,
    processes: int,
    batch_size: int | None = None,
    epochs: int | None = None,
    iters: int | None = None,
) -> Plan:
    """Decide the plan, and restate `config` in its steps. Planning the restated config again changes nothing.

    The recipe's total batch is kept by accumulation. An explicit `batch_size` scales the learning rate instead.
    """
    if (
        config.optim_wrapper.get('type', 'OptimWrapper') != 'OptimWrapper'
        or 'accumulative_counts' in config.optim_wrapper
    ):
        raise UserError(
            'Remove type and accumulative_counts from optim_wrapper. --precision chooses the precision, and '
            'auto_scale_lr.base_batch_size is the total batch that accumulation reaches.'
        )
    recipe_batch, loop = config.auto_scale_lr.base_batch_size, config.train_cfg
    size = batch_size or config.train_dataloader.batch_size
    accumulation = 1 if batch_size else max(1, round(recipe_batch / (size * processes)))
    total = size * processes * accumulation
    epoch = math.ceil(images / total)

    unit, length, other = (epoch, 'max_epochs', 'max_iters') if loop.by_epoch else (1, 'max_iters', 'max_epochs')
    if unknown := loop.keys() - {'by_epoch', 'val_interval', length}:
        remedy = 'Use --epochs or --iters.' if other in unknown else f'It takes by_epoch, val_interval and {length}.'
        raise UserError(f'train_cfg.{min(unknown)} has no effect in this config. {remedy}')
    recipe_steps, interval = loop[length] * unit, loop.val_interval * unit
    steps = iters or (epochs * epoch if epochs else recipe_steps)
    if min(steps, interval, size) < 1:
        raise UserError(f'train_cfg.{length}, train_cfg.val_interval and the batch size must be at least 1.')
    if not loop.by_epoch:
        interval = min(interval, max(round(interval * steps / recipe_steps), _SHORTEST_RESCALED_INTERVAL))

    config.param_scheduler = _restate_schedule(config.param_scheduler, epoch, recipe_steps, steps)
    config.train_cfg = dict(by_epoch=False, max_iters=steps, val_interval=interval)
    config.train_dataloader.batch_size = size
    config.optim_wrapper.optimizer.lr *= total / recipe_batch
    config.auto_scale_lr.base_batch_size = total
    return Plan(images, size, processes, accumulation, steps)


def _restate_schedule(schedulers: Any, epoch: int, recipe_steps: int, steps: int) -> list[dict[str, Any]]:
    """Stretch the schedule to end with the run. Warm-up keeps its length, up to a tenth of the run."""
    schedulers = [schedulers] if isinstance(schedulers, dict) else schedulers or []
    stages = [_in_steps(scheduler, epoch, recipe_steps) for scheduler in schedulers]
    warm_up = stages.pop(0) if stages and _is_warm_up(stages[0]) else {'end': 0}
    # mmengine's LinearLR never leaves its starting factor when it lasts a single step.
    warm_steps = min(warm_up['end'], steps // 10) if min(warm_up['end'], steps // 10) > 1 else 0
    stretch = steps / max((stage['end'] for stage in stages), default=steps)

    def move(step: int) -> int:
        return warm_steps if step == warm_up['end'] != steps / stretch else round(step * stretch)

    for stage in stages:
        if 'T_max' in stage:
            stage['T_max'] = max(1, move(stage['begin'] + stage['T_max']) - move(stage['begin']))
        if 'milestones' in stage:
            stage['milestones'] = [max(1, round(step * stretch)) for step in stage['milestones']]
        if 'step_size' in stage:
            stage['step_size'] = max(1, round(stage['step_size'] * stretch))
        stage.update(begin=move(stage['begin']), end=move(stage['end']))
    return [stage for stage in [warm_up | {'end': warm_steps}, *stages] if stage['end'] > stage.get('begin', 0)]


def _in_steps(scheduler: dict[str, Any], epoch: int, recipe_steps: int) -> dict[str, Any]:
    stage = {'begin': 0, **scheduler, 'by_epoch': False}
    stage.pop('convert_to_iter_based', None)
    if scheduler.get('by_epoch', True):
        if stage['type'] in ('ExponentialLR', 'ReduceOnPlateauLR', 'CosineRestartLR'):
            raise UserError(f'param_scheduler: {stage["type"]} cannot be restated in steps. Give it by_epoch=False.')
        stage.update({key: stage[key] * epoch for key in ('begin', 'end', 'T_max', 'step_size') if key in stage})
        if 'milestones' in stage:
            stage['milestones'] = [milestone * epoch for milestone in stage['milestones']]
    stage.setdefault('end', recipe_steps)
    return stage


def _is_warm_up(stage: dict[str, Any]) -> bool:
    rises = stage.get('start_factor', 1 / 3) < stage.get('end_factor', 1)
    return stage['type'] == 'LinearLR' and stage['begin'] == 0 and rises
