"""The progress bar, the log lines and the curves of training."""

import time
from pathlib import Path
from statistics import fmean
from typing import Any

from mmengine.dist import is_main_process

from swin_dense.engine.log import duration, logger, progress_bar
from swin_dense.engine.outputs import History
from swin_dense.errors import UserError

_CURVE_POINTS = 500
_LOG_LINES = 10
_LONGEST_SILENCE = 300  # seconds


class Progress:
    def __init__(self, history: History, start: int, steps: int, tensorboard: Path | None) -> None:
        self.history, self.start, self.steps = history, start, steps
        self.writer = _tensorboard_writer(tensorboard, start) if tensorboard and is_main_process() else None
        self.bar = progress_bar('training', steps, initial=start, unit='step')
        self.unplotted: list[dict[str, float]] = []
        self.unlogged: list[float] = []
        self.seconds, self.last_line = 0.0, time.monotonic()

    def add_step(self, step: int, terms: dict[str, float], rate: float, seconds: float) -> None:
        """`step` counts the steps that are done. `terms` is empty for one that was skipped."""
        taken = step - self.start
        # The first step pays for starting workers and choosing kernels, so the estimate drops it when it can.
        self.seconds = seconds if taken <= 2 else self.seconds + (seconds - self.seconds) / min(taken - 1, 200)
        self.bar.update()
        if terms:
            self.unplotted.append(terms)
            self.unlogged.append(terms['loss'])
            self.bar.set_postfix(loss=f'{terms["loss"]:.3f}', refresh=False)
        if self.unplotted and (step % -(-self.steps // _CURVE_POINTS) == 0 or step == self.steps):
            means = {name: fmean(terms[name] for terms in self.unplotted) for name in self.unplotted[0]}
            self._add_point(self.history.training, step, {'lr': rate, **means})
            self.unplotted.clear()
        due = taken == 3 or step % -(-self.steps // _LOG_LINES) == 0 or step == self.steps
        if self.unlogged and (due or time.monotonic() - self.last_line > _LONGEST_SILENCE):
            logger.info(
                f'step {step}/{self.steps}  loss {fmean(self.unlogged):.3f}  lr {rate:.2e}  '
                f'{self.seconds:.2f} s/step  about {duration(self.seconds * (self.steps - step))} left'
            )
            self.unlogged.clear()
            self.last_line = time.monotonic()

    def add_evaluation(self, step: int, scores: dict[str, float | None]) -> None:
        self._add_point(self.history.evaluations, step, scores)

    def close(self) -> None:
        self.bar.close()
        if self.writer:
            self.writer.close()

    def _add_point(self, curve: list[dict[str, Any]], step: int, values: dict[str, Any]) -> None:
        curve.append({'step': step, **values})
        for name, value in values.items():
            if self.writer and value is not None:
                self.writer.add_scalar(name, value, step)


def _tensorboard_writer(folder: Path, start: int) -> Any:
    try:
        from torch.utils.tensorboard import SummaryWriter
    except ImportError as error:
        raise UserError('--tensorboard needs TensorBoard: pip install tensorboard') from error
    return SummaryWriter(folder, purge_step=start + 1)
