"""Writing last.pth and best.pth. docs/training.md has the format."""

import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from mmengine.dist import broadcast, is_main_process
from mmengine.hooks import Hook
from mmengine.registry import HOOKS

from swin_dense import __version__
from swin_dense.config.tree import as_plain, sections
from swin_dense.engine.devices import largest_of_all
from swin_dense.engine.loop import diverged
from swin_dense.errors import UserError, logger
from swin_dense.files import write_atomically
from swin_dense.weights.read import FORMAT_VERSION, read_checkpoint

LAST, BEST = 'last.pth', 'best.pth'


def describe(config: Mapping[str, Any], classes: Sequence[str], category_ids: Sequence[int]) -> dict[str, Any]:
    """A checkpoint's `meta`."""
    stored = as_plain(config)
    # A stored config is never trusted to import anything, so a reader may refuse one that asks to.
    for section in sections(stored):
        section.pop('custom_imports', None)
        section.pop('_scope_', None)
    return {
        'format_version': FORMAT_VERSION,
        'swin_dense': __version__,
        'config': stored,
        'dataset_meta': {'classes': list(classes), 'category_ids': list(category_ids)},
    }


def save(content: dict[str, Any], path: Path) -> None:
    with write_atomically(path) as file:
        try:
            torch.save(_on_cpu(content), file)
        except RuntimeError as error:
            # PyTorch's zip writer replaces the error of a full disk with a complaint about its own position.
            if isinstance(error.__context__, OSError):
                raise error.__context__ from None
            raise


def _on_cpu(value: Any) -> Any:
    """So that a plain `torch.load` works on a machine without the GPU."""
    if isinstance(value, dict):
        return {key: _on_cpu(item) for key, item in value.items()}
    return value.cpu() if isinstance(value, torch.Tensor) else value


@HOOKS.register_module()
class RunStateHook(Hook):
    """Writes last.pth before each validation, every few `minutes` and on a stop, and best.pth after a validation.

    The run ends early after `patience` validations in a row without a new best.
    """

    priority = 'VERY_LOW'

    def __init__(self, minutes: float = 15, patience: int | None = None) -> None:
        self.seconds, self.patience = 60 * minutes, patience or 0
        self.saved_at, self.saved = time.monotonic(), (0, False)

    def before_train(self, runner: Any) -> None:
        loop = runner.train_loop
        _check_watched_metrics(runner)
        steps = loop.val_interval * (loop.steps_per_epoch if loop.by_epoch else 1)
        if self.patience >= max((loop.max_iters - 1) // steps, 1):
            logger.warning(
                f'--patience {self.patience} cannot end this run early: it validates only every {steps} steps. '
                'Lower that with --cfg-options train_cfg.val_interval=N.'
            )

    def after_step(self, runner: Any) -> None:
        # The processes must agree, and their clocks need not.
        loop, late = runner.train_loop, largest_of_all(time.monotonic() - self.saved_at >= self.seconds)
        if late:
            loop.catch_up()
        if loop.can_save and (loop.validation_due or (late and not loop.failures)):
            self.before_stop(runner)

    def before_stop(self, runner: Any) -> None:
        if self.saved == (state := (runner.iter, runner.train_loop.validation_due)):
            return
        runner.train_loop.catch_up()
        weights = [tensor for tensor in runner.model.state_dict().values() if tensor.is_floating_point()]
        if runner.train_loop.failures > 1 or not torch.nn.utils.get_total_norm(weights).isfinite():
            raise diverged(runner.iter)
        runner.save_checkpoint(runner.work_dir, LAST, meta={'iter': runner.iter}, validation_due=state[1])
        self.saved_at, self.saved = time.monotonic(), state

    def before_val(self, runner: Any) -> None:
        # Every process must evaluate the statistics that the first one saves.
        for buffer in runner.model.buffers():
            broadcast(buffer)

    def after_val_epoch(self, runner: Any, metrics: Any = None) -> None:
        waited = runner.history.evaluations_since_best()
        if not waited:
            runner.save_checkpoint(runner.work_dir, BEST, meta={'iter': runner.iter}, save_optimizer=False)
        if 0 < self.patience <= waited and runner.iter < runner.max_iters:
            logger.info(f'Stopping early: {waited} evaluations in a row brought no improvement.')
            runner.train_loop.stop_training = True

    def before_save_checkpoint(self, runner: Any, checkpoint: dict) -> None:
        checkpoint['meta'] |= _threshold_at(runner, checkpoint['meta']['step'])

    def after_train(self, runner: Any) -> None:
        """last.pth was written before its weights were validated. It gains their threshold, and nothing else."""
        path = Path(runner.work_dir, LAST)
        if is_main_process() and (known := _threshold_at(runner, runner.iter)) and path.exists():
            last = read_checkpoint(path)
            if last.meta['step'] == runner.iter and last.meta | known != last.meta:
                save(last.content | {'meta': last.meta | known}, path)


def _threshold_at(runner: Any, step: int) -> dict[str, float]:
    """Scores drift as a model learns, so a threshold is stored only with the weights that it was measured for."""
    if 'score_threshold' in runner.metrics and runner.history.evaluations[-1]['step'] == step:
        return {'score_threshold': runner.metrics['score_threshold']}
    return {}


def _check_watched_metrics(runner: Any) -> None:
    """Score one batch, so that a name which the evaluator does not give ends the run now and not after hours."""
    parts = [*runner.hooks, *(runner.param_schedulers or [])]
    names = {name for part in parts for name in getattr(part, 'key_indicators', [getattr(part, 'monitor', 'auto')])}
    if not (names := names - {'auto'}):
        return
    if runner.val_loop is None:
        raise UserError(f'The config watches {min(names)}, but has no validation.')
    given = runner.score_quietly(batches=1)
    if given and (unknown := names - given.keys()):
        raise UserError(f'The config watches {min(unknown)}, but its evaluator gives only {", ".join(given)}.')
