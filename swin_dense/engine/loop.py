"""The training loop, for recipes in epochs and in iterations alike."""

import math
import re
import signal
import threading
import traceback
from bisect import bisect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any

import torch
from mmengine.dist import get_dist_info
from mmengine.hooks import DistSamplerSeedHook, IterTimerHook, RuntimeInfoHook
from mmengine.registry import LOOPS
from mmengine.runner import BaseLoop, Runner
from mmengine.runner.utils import calc_dynamic_intervals
from torch import nn
from torch.utils.data import DataLoader

from swin_dense.engine.dataset import seed_everything
from swin_dense.engine.devices import largest_of_all
from swin_dense.engine.loading import MODEL, VALIDATION, seeds, stop_workers
from swin_dense.engine.outcomes import Outcome, as_number, fetch
from swin_dense.errors import Stopped, UserError, logger

_MOST_FAILURES = 5
_LEAVE_DATA_ALONE = (DistSamplerSeedHook, IterTimerHook, RuntimeInfoHook)
_LAG = 10  # steps that an accelerator takes before the host asks what became of them
# These act after a step without looking at its losses.
_LEAVE_LOSSES_ALONE = (
    *('RuntimeInfoHook', 'IterTimerHook', 'ParamSchedulerHook', 'EMAHook', 'SyncBuffersHook'),
    *('DetVisualizationHook', 'SegVisualizationHook'),
)
# From this size on, a step on a CPU is limited by memory more than by time.
_LARGE_BATCH_VALUES = 2_000_000


@LOOPS.register_module()
class StepLoop(BaseLoop):
    """An iteration is one step of the optimiser, however many batches it accumulates. Epochs are always counted.

    It takes the settings of mmengine's two training loops, and adds three stages for hooks: `after_step`, once all
    others are done with a step; `after_outcome`, when its losses have reached the host, which may be a few steps later;
    and `before_stop`, when the run must end early and can still be saved.
    """

    def __init__(
        self,
        runner: Runner,
        dataloader: DataLoader,
        max_epochs: int | None = None,
        max_iters: int = 0,
        val_interval: int = 1,
        val_begin: int = 1,
        dynamic_intervals: list[tuple[int, int]] | None = None,
    ) -> None:
        super().__init__(runner, dataloader)
        self.batches = self.dataloader.batch_sampler
        self.steps_per_epoch, self.by_epoch = self.batches.steps_per_epoch, max_epochs is not None
        self.max_iters = max_epochs * self.steps_per_epoch if max_epochs else max_iters
        self.max_epochs = math.ceil(self.max_iters / self.steps_per_epoch)
        self.val_interval, self.val_begin = val_interval, val_begin
        self._milestones, self._intervals = calc_dynamic_intervals(val_interval, dynamic_intervals)
        self.iter = self.epoch = 0
        self.stop_training = self.validation_due = False
        self.failures = 0  # steps in a row that were not finite, as far as the host knows
        self.device = next(runner.model.parameters()).device
        self._unread: list[Outcome] = []
        self._lags = False
        self._iterator: Any = None
        self._signals: list[int] = []
        runner.visualizer.dataset_meta = getattr(self.dataloader.dataset, 'metainfo', None)

    @property
    def can_save(self) -> bool:
        """Gradients that `accumulative_counts` holds over several iterations would be lost."""
        wrapper = self.runner.optim_wrapper
        return wrapper.should_update() if hasattr(wrapper, 'should_update') else True

    def run(self) -> nn.Module:
        runner, parts = self.runner, self.batches.accumulation
        runner.optim_wrapper.initialize_count_status(runner.model, self.iter * parts, self.max_iters * parts)
        runner.call_hook('before_train')
        self._lags = self.device.type != 'cpu' and not self._hooks_may_read_losses()
        try:
            # last.pth is written before each validation, so a run that resumes from there repeats that validation.
            if self.validation_due or self.iter == self.max_iters:
                self._validate()
            with _deferred_stop_signals(self._signals):
                while self.iter < self.max_iters and not self.stop_training:
                    self.run_epoch()
        finally:
            stop_workers(self._iterator)
        runner.call_hook('after_train')
        return runner.model

    def run_epoch(self) -> None:
        runner, end = self.runner, min((self.epoch + 1) * self.steps_per_epoch, self.max_iters)
        runner.call_hook('before_train_epoch')
        runner.model.train()
        if self.iter not in self.batches.steps:
            self._start_loading(end if self._hooks_may_change_data() else self.max_iters)
        while self.iter < end and not self.stop_training:
            self.run_iter(self._next_batches())
            if self.iter == end or self.stop_training:
                runner.call_hook('after_train_epoch')
                self.epoch += 1
            self.validation_due = self._is_time_to_validate()
            if self.validation_due:
                self.catch_up()
            runner.call_hook('after_step')
            self._obey_signals()
            if self.validation_due:
                with _deferred_stop_signals(None):
                    self._validate()
                runner.model.train()

    def run_iter(self, batches: Sequence[Any]) -> None:
        runner, wrapper, (rank, processes) = self.runner, self.runner.optim_wrapper, get_dist_info()
        index = self.iter % self.steps_per_epoch if self.by_epoch else self.iter
        parts = []
        for number, batch in enumerate(batches):
            seed_everything(seeds(self.batches.seed, MODEL, self.iter, number * processes + rank)[0], self.device)
            if not number:
                runner.call_hook('before_train_iter', batch_idx=index, data_batch=batch)
            wrapper.saves_memory = self.device.type == 'cpu' and is_large_batch(batch)
            terms = runner.model.train_step(batch, optim_wrapper=wrapper)
            parts.append({name: as_number(value) for name, value in terms.items()})
        rate, checks = wrapper.param_groups[-1]['lr'], getattr(wrapper, 'checks', {})
        self._unread.append(outcome := Outcome(self.iter + 1, rate, parts, checks, list(map(_image_paths, batches))))
        outputs = None
        if not self._lags:
            fetch([outcome])
            outputs = {name: torch.tensor(value) for name, value in outcome.means.items()}
            if outcome.checks and not outcome.skipped and wrapper.clip_grad_kwargs:
                runner.message_hub.update_scalar('train/grad_norm', outcome.checks['grad_norm'])
        runner.call_hook('after_train_iter', batch_idx=index, data_batch=batches[-1], outputs=outputs)
        self.iter += 1
        # The first steps are read at once, as an early sign of life.
        if not self._lags or self.iter <= 3 or len(self._unread) == _LAG:
            self.catch_up()

    def catch_up(self) -> None:
        """Wait for the device, report the steps that it has taken since the last time, and stop if they diverged."""
        outcomes, self._unread = self._unread, []
        fetch(outcomes)
        for outcome in outcomes:
            if outcome.failed:
                outcome.report_failure()
                self.failures += 1
            elif outcome.checks and not outcome.skipped:
                self.failures = 0
            self.runner.call_hook('after_outcome', outcome=outcome)
            if self.failures >= min(_MOST_FAILURES, self.max_iters):
                raise diverged(outcome.step)

    def _hooks_may_read_losses(self) -> bool:
        """Others' hooks expect a step's losses, as outputs or in the message hub, as soon as it is over."""
        hooks = [hook for hook in self.runner.hooks if not hook.__module__.startswith('swin_dense.')]
        hooks = [hook for hook in hooks if type(hook).__name__ not in _LEAVE_LOSSES_ALONE]
        return any(stage.startswith('after_') for hook in hooks for stage in hook.get_triggered_stages())

    def _hooks_may_change_data(self) -> bool:
        """If none can, the workers read on across the end of an epoch, which on a small data set comes very often."""
        hooks = [hook for hook in self.runner.hooks if type(hook) not in _LEAVE_DATA_ALONE]
        return any('before_train_epoch' in hook.get_triggered_stages() for hook in hooks)

    def _start_loading(self, end: int) -> None:
        self.batches.steps = range(self.iter, end)
        previous, self._iterator = self._iterator, iter(self.dataloader)
        if previous is not self._iterator:
            stop_workers(previous)
        # PyTorch would report a lost worker from this signal, in the middle of a step. The loader notices by itself.
        if self.dataloader.num_workers and hasattr(signal, 'SIGCHLD') and _handles_signals():
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)

    def _next_batches(self) -> list[Any]:
        """The batches of the next step. If any process cannot get them, all save and stop."""
        batches, failure = [], None
        try:
            with plain_worker_errors():
                batches = list(islice(self._iterator, self.batches.accumulation))
        except Exception as error:
            failure = error
        if not largest_of_all(failure is not None):
            return batches
        if self.iter and self.can_save:
            self.runner.call_hook('before_stop')
            logger.info(f'Saved at step {self.iter}. Put the cause right, then add --resume to the command to go on.')
        raise failure or UserError('Another process could not load its images.')

    def _obey_signals(self) -> None:
        # The processes must agree, and their signals need not.
        number = largest_of_all(max(self._signals, default=0))
        if number and self.can_save:
            self.runner.call_hook('before_stop')
            raise Stopped(number, f'Saved at step {self.iter}. Add --resume to the command to go on.')

    def _is_time_to_validate(self) -> bool:
        if self.iter == self.max_iters or self.stop_training:
            return True
        now, rest = divmod(self.iter, self.steps_per_epoch if self.by_epoch else 1)
        self.val_interval = self._intervals[bisect(self._milestones, now + 1) - 1]
        return not rest and now >= self.val_begin and now % self.val_interval == 0

    def _validate(self) -> None:
        if self.runner.val_loop is not None:
            seed_everything(seeds(self.batches.seed, VALIDATION)[0], self.device)
            self.runner.val_loop.run()
        self.validation_due = False


def diverged(step: int) -> UserError:
    return UserError(
        f'Training diverged at step {step}: the loss or the weights are no longer finite. No checkpoint was '
        'overwritten. Lower optim_wrapper.optimizer.lr, try --precision fp32, or check the images in the log.'
    )


@contextmanager
def plain_worker_errors() -> Iterator[None]:
    """Take a message for the user out of the traceback in which PyTorch brings it from a worker."""
    try:
        yield
    except UserError as error:
        if 'in DataLoader worker process' not in str(error):
            raise
        raise UserError(re.split(r'^swin_dense\.[\w.]+: ', str(error), flags=re.M)[-1].strip()) from None
    except (RuntimeError, OSError, EOFError) as error:
        # A batch that a dead worker had sent cannot be fetched from it any more.
        unfetched = any('resource_sharer' in frame.filename for frame in traceback.extract_tb(error.__traceback__))
        if not (unfetched or str(error).startswith('DataLoader worker')):
            raise
        raise UserError(
            'A process that loads images was lost, most likely for lack of memory. Use fewer of them: --cfg-options '
            'train_dataloader.num_workers=0'
        ) from error


def is_large_batch(batch: Any) -> bool:
    images = batch.get('inputs') if isinstance(batch, dict) else None
    return isinstance(images, list) and sum(x.numel() for x in images if torch.is_tensor(x)) >= _LARGE_BATCH_VALUES


def _image_paths(batch: Any) -> list[str | None]:
    samples = batch.get('data_samples') if isinstance(batch, dict) else None
    return [getattr(sample, 'img_path', None) for sample in samples or []]


def _handles_signals() -> bool:
    return threading.current_thread() is threading.main_thread()


@contextmanager
def _deferred_stop_signals(received: list[int] | None) -> Iterator[None]:
    """Collect SIGINT and SIGTERM instead of obeying them, or with None obey them again. A second Ctrl-C is obeyed."""

    def note(number: int, frame: Any) -> None:
        if received is None and number == signal.SIGTERM:
            raise Stopped(number, 'Stopped while validating. Add --resume to the command to go on.')
        # torchrun passes on a Ctrl-C that its workers have already had from the terminal.
        if received is None or (number == signal.SIGINT in received and not torch.distributed.is_initialized()):
            raise KeyboardInterrupt
        received.append(int(number))

    numbers = (signal.SIGINT, signal.SIGTERM) if _handles_signals() else ()
    previous = {number: signal.signal(number, note) for number in numbers}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
