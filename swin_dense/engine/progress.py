"""The progress bars, the log lines and the curves of training."""

import time
from pathlib import Path
from statistics import fmean
from typing import Any

from mmengine.dist import is_main_process
from mmengine.hooks import Hook
from mmengine.registry import HOOKS

from swin_dense.engine.log import duration, progress_bar
from swin_dense.engine.outcomes import Outcome
from swin_dense.errors import UserError, logger

_CURVE_POINTS = 500
_LOG_LINES = 10
_LONGEST_SILENCE = 300  # seconds


@HOOKS.register_module()
class ProgressHook(Hook):
    priority = 'BELOW_NORMAL'

    def __init__(self) -> None:
        self.unplotted: list[dict[str, float]] = []
        self.unlogged: list[float] = []
        self.seconds = 0.0

    def before_train(self, runner: Any) -> None:
        self.start, self.last_line, self.last_step = runner.iter, time.monotonic(), time.monotonic()
        self.bar = progress_bar('training', runner.max_iters, initial=runner.iter, unit='step')
        runner.cleanup.callback(self.bar.close)

    def after_train_iter(self, runner: Any, batch_idx: int, data_batch: Any = None, outputs: Any = None) -> None:
        self.bar.update()
        taken, now = runner.iter + 1 - self.start, time.monotonic()
        seconds, self.last_step = now - self.last_step, now
        # The first step pays for starting workers and choosing kernels, so the estimate drops it when it can.
        self.seconds = seconds if taken <= 2 else self.seconds + (seconds - self.seconds) / min(taken - 1, 200)

    def after_outcome(self, runner: Any, outcome: Outcome) -> None:
        step, steps, taken, now = outcome.step, runner.max_iters, outcome.step - self.start, time.monotonic()
        if 'loss' in (outputs := outcome.means) and not outcome.skipped:
            self.unplotted.append({name: value for name, value in outputs.items() if 'loss' in name})
            self.unlogged.append(self.unplotted[-1]['loss'])
            self.bar.set_postfix(loss=f'{self.unlogged[-1]:.3f}', refresh=False)
        if self.unplotted and (step % -(-steps // _CURVE_POINTS) == 0 or step == steps):
            means = {name: fmean(terms.get(name, 0) for terms in self.unplotted) for name in self.unplotted[0]}
            runner.history.training.append({'step': step, 'lr': outcome.rate, **means})
            self.unplotted.clear()
        due = taken == 3 or step % -(-steps // _LOG_LINES) == 0 or step == steps
        if self.unlogged and (due or now - self.last_line > _LONGEST_SILENCE):
            logger.info(
                f'step {step}/{steps}  loss {fmean(self.unlogged):.3f}  lr {outcome.rate:.2e}  '
                f'{self.seconds:.2f} s/step  about {duration(self.seconds * (steps - step))} left'
            )
            self.unlogged.clear()
            self.last_line = now

    def before_val(self, runner: Any) -> None:
        self.scoring = progress_bar('evaluating', len(runner.evaluation.dataloader))
        runner.cleanup.callback(self.scoring.close)

    def after_val_iter(self, runner: Any, batch_idx: int, data_batch: Any = None, outputs: Any = None) -> None:
        self.scoring.update()

    def after_val(self, runner: Any) -> None:
        self.scoring.close()
        self.last_step = time.monotonic()

    before_test, after_test_iter, after_test = before_val, after_val_iter, after_val


@HOOKS.register_module()
class CurvesToTensorBoardHook(Hook):
    """`--tensorboard`: the report's curves, in a folder that a resumed run continues."""

    priority = 'LOWEST'

    def before_train(self, runner: Any) -> None:
        try:
            from torch.utils.tensorboard import SummaryWriter
        except ImportError as error:
            raise UserError('--tensorboard needs TensorBoard: pip install tensorboard') from error
        folder = Path(runner.work_dir, 'tensorboard')
        self.writer = SummaryWriter(folder, purge_step=runner.iter + 1) if is_main_process() else None
        if self.writer:
            runner.cleanup.callback(self.writer.close)

    def after_outcome(self, runner: Any, outcome: Outcome) -> None:
        self._write(runner.history.training, outcome.step)

    def after_val(self, runner: Any) -> None:
        self._write(runner.history.evaluations, runner.iter)

    def _write(self, curve: list[dict[str, Any]], step: int) -> None:
        if self.writer and curve and curve[-1]['step'] == step:
            for name, value in curve[-1].items():
                if name != 'step' and value is not None:
                    self.writer.add_scalar(name, value, step)
