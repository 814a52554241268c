"""Turning a recipe into optimiser steps, for the data and the devices at hand.

Both functions restate the config, so that planning the restated config again changes nothing.
"""

import math
from dataclasses import dataclass
from typing import Any

from mmengine.config import Config

from swin_dense.config.schedule import fit_schedule
from swin_dense.config.tree import as_plain
from swin_dense.errors import UserError, logger

_BY_EPOCH = {'EpochBasedTrainLoop': True, 'IterBasedTrainLoop': False}
# Validating more often than this would take up much of a run that was shortened.
_SHORTEST_RESCALED_INTERVAL = 500
# A fresh optimiser's first steps move every weight by the whole rate, which would undo a trained model.
_TRAINED_WARM_UP = 30
# The settings of hooks that name a point in the run.
_MOMENTS = {'switch_epoch': 'epochs', 'num_last_epochs': 'epochs', 'begin_epoch': 'epochs', 'begin_iter': 'steps'}


@dataclass(frozen=True)
class Batch:
    """The images of one step."""

    size: int  # in each process
    processes: int = 1
    accumulation: int = 1

    @property
    def total(self) -> int:
        return self.size * self.processes * self.accumulation

    def __str__(self) -> str:
        parts = [f'{self.size} at a time']
        parts += [f'{self.processes} processes'] * (self.processes > 1)
        parts += [f'{self.accumulation} accumulated'] * (self.accumulation > 1)
        return f'{self.total} images' + (f' ({" x ".join(parts)})' if len(parts) > 1 else '')


def plan_batch(config: Config, processes: int, batch_size: int | None = None) -> Batch:
    """Keep the recipe's total batch by accumulation or scale the learning rate, as `auto_scale_lr` says."""
    size = config.train_dataloader.batch_size = batch_size or config.train_dataloader.get('batch_size', 1)
    if not isinstance(size, int) or size < 1:
        raise UserError(f'train_dataloader.batch_size must be a whole number of at least 1, not {size!r}.')
    scaling: Any = config.get('auto_scale_lr') or {}
    if 'base_batch_size' not in scaling:
        if scaling.get('enable'):
            raise UserError('auto_scale_lr needs base_batch_size, the total batch that the learning rate is meant for.')
        if batch_size:
            logger.info('The learning rate stays as it is, since the config has no auto_scale_lr. --lr sets it.')
        return Batch(size, processes)
    if 'data' not in config:  # To mmdet and mmseg, a recipe's batch means nothing until it is enabled.
        scaling.setdefault('enable', batch_size is not None)
    recipe, counts = scaling.base_batch_size, config.optim_wrapper.get('accumulative_counts')
    accumulates = 'enable' not in scaling and not (batch_size or counts)
    batch = Batch(size, processes, max(1, round(recipe / (size * processes))) if accumulates else 1)
    total = batch.total * (counts or 1)
    if scaling.get('enable', True):
        if total != recipe:
            config.optim_wrapper.optimizer.lr *= total / recipe
        scaling.base_batch_size = total
    elif total != recipe:
        logger.info(
            f'The learning rate is meant for {recipe} images a step and stays as it is for {total}. To scale it: '
            '--cfg-options auto_scale_lr.enable=True'
        )
    return batch


def plan_length(config: Config, epoch: int, epochs: int | None = None, iters: int | None = None) -> int:
    """Return the number of steps, where an `epoch` has that many. Whatever has a place in the run moves with it."""
    loop = _loop_settings(config)
    by_epoch, unit = loop['by_epoch'], epoch if loop['by_epoch'] else 1
    recipe = loop.pop(length_key(loop)) * unit
    steps = iters or (epochs * epoch if epochs else recipe)
    # An epoch's length comes from the data, so there a warm-up in steps may be out of all proportion.
    cap_warm_up = by_epoch and 'data' in config
    schedule, gentle = as_plain(config.get('param_scheduler')), _TRAINED_WARM_UP if config.get('load_from') else 0
    config.param_scheduler = fit_schedule(schedule, epoch, recipe, steps, cap_warm_up, gentle)

    new_unit = unit if by_epoch and not iters else 1
    loop['by_epoch'] = by_epoch and not iters
    loop[length_key(loop)] = steps // new_unit

    def moment(value: int) -> int:
        return max(1, round(value * unit * steps / recipe / new_unit))

    def interval(value: int) -> int:
        return value * unit // new_unit if by_epoch else min(value, max(moment(value), _SHORTEST_RESCALED_INTERVAL))

    loop['val_interval'] = interval(loop.get('val_interval', 1 if by_epoch else 1000))
    if loop.get('val_begin', 1) > 1:
        loop['val_begin'] = moment(loop['val_begin'])
    if loop.get('dynamic_intervals'):
        loop['dynamic_intervals'] = [(moment(start), interval(value)) for start, value in loop['dynamic_intervals']]
    config.train_cfg = loop
    if by_epoch and iters:
        _count_in_steps(config, steps / recipe)
    if steps < recipe:
        _move_hooks(config, {'steps': (recipe, steps), 'epochs': (math.ceil(recipe / epoch), math.ceil(steps / epoch))})
    return steps


def length_key(loop: Any) -> str:
    """The setting of `train_cfg` that holds the length of the run."""
    return 'max_epochs' if loop.get('by_epoch', _BY_EPOCH.get(loop.get('type'))) else 'max_iters'


def _loop_settings(config: Config) -> dict[str, Any]:
    loop = {
        key: int(x) if isinstance(x, float) and x.is_integer() else x for key, x in as_plain(config.train_cfg).items()
    }
    length, name = length_key(loop), loop.pop('type', None)
    if name not in (None, *_BY_EPOCH):
        raise UserError(f'Cannot run train_cfg.type={name!r}. Use {" or ".join(_BY_EPOCH)}, and hooks for the rest.')
    known = ('by_epoch', length, 'val_interval', 'val_begin', 'dynamic_intervals')
    if unknown := sorted(loop.keys() - known):
        remedy = 'Use --epochs or --iters.' if unknown[0].startswith('max_') else f'It takes {", ".join(known)}.'
        raise UserError(f'train_cfg.{unknown[0]} has no effect in this config. {remedy}')
    for key, value in {length: loop.get(length), 'val_interval': loop.get('val_interval', 1)}.items():
        if not isinstance(value, int) or value < 1:
            raise UserError(f'train_cfg.{key} must be a whole number of at least 1, not {value!r}.')
    return loop | {'by_epoch': length == 'max_epochs'}


def _count_in_steps(config: Config, stretch: float) -> None:
    """Follow a recipe of epochs that is given its length in steps."""
    if config.get('log_processor') is not None:
        config.log_processor.by_epoch = False
    saving = config.get('default_hooks', {}).get('checkpoint') or {}
    if saving.get('by_epoch', True) and saving.get('interval', -1) > 0 and 'max_keep_ckpts' not in saving:
        # On a small data set, a checkpoint for each of hundreds of epochs would fill the disk.
        saving['interval'] *= max(1, round(stretch))


def _move_hooks(config: Config, lengths: dict[str, tuple[int, int]]) -> None:
    """Bring the moments that a shortened run would never reach into it."""
    for hook in config.get('custom_hooks') or []:
        for key in hook.keys() & _MOMENTS.keys():
            recipe, run = lengths[_MOMENTS[key]]
            if run - (key != 'begin_epoch') < hook[key] <= recipe:
                stated, hook[key] = hook[key], hook[key] * run // recipe
                logger.info(f'{hook["type"]}: {key}={stated} does not fit this shorter run, and becomes {hook[key]}.')
