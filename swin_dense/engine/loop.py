"""The training loop. One iteration is one optimiser step."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from mmengine.dist import all_reduce, broadcast, is_main_process
from mmengine.runner import BaseLoop, Runner

from swin_dense.engine import checkpoints
from swin_dense.engine.dataset import FolderDataset
from swin_dense.engine.loading import load, training_batches
from swin_dense.engine.log import logger
from swin_dense.engine.outputs import History, headline, log_details, write_json, write_outputs
from swin_dense.engine.plan import Plan
from swin_dense.engine.progress import Progress
from swin_dense.engine.step import Stepper
from swin_dense.engine.task import Scores
from swin_dense.errors import Stopped, UserError
from swin_dense.weights.load import load_weights
from swin_dense.weights.read import Checkpoint

_MOST_FAILURES = 5
_CHECKPOINT_MINUTES = 15


@dataclass
class TrainingJob:
    dataset: FolderDataset
    plan: Plan
    precision: str
    meta: dict[str, Any]
    options: dict[str, Any]  # the command's own choices, which a resumed run inherits
    settings: dict[str, object]  # shown in the report
    resume_from: Checkpoint | None


class TrainingLoop(BaseLoop):
    # mmengine's hooks read these. As in its own iteration-based loop, the whole run counts as one epoch.
    epoch, max_epochs = 0, 1

    def __init__(self, runner: Runner, job: TrainingJob) -> None:
        super().__init__(runner, dataloader=job.dataset)
        self.job, self.work_dir = job, Path(runner.work_dir)
        self.iter, self.max_iters = 0, job.plan.steps
        self.val_interval = runner.cfg.train_cfg.val_interval
        self.stop_training = False
        self.history = History()
        self.scores: Scores | None = None

    def run(self) -> None:
        runner, job, config = self.runner, self.job, self.runner.cfg
        self.stepper = Stepper(runner.model, runner.optim_wrapper, job.plan, job.precision, runner.seed)
        # last.pth is written before each validation, so a run that resumes from there repeats that validation.
        pending = job.resume_from and job.resume_from.content['training']['validation_due']
        if job.resume_from:
            self._resume(job.resume_from)
            job.resume_from = None  # frees its memory
        if (config.get('patience') or 0) >= max((self.max_iters - 1) // self.val_interval, 1):
            logger.warning(
                f'--patience {config.patience} cannot end this run early: it validates only every {self.val_interval} '
                'steps. Lower that with --cfg-options train_cfg.val_interval=N.'
            )
        runner.call_hook('before_train')
        runner.call_hook('before_train_epoch')
        order = training_batches(job.plan, job.dataset.groups(), runner.seed, runner.rank, self.iter)
        tensorboard = self.work_dir / 'tensorboard' if config.get('tensorboard') else None
        with (
            closing(Progress(self.history, self.iter, self.max_iters, tensorboard)) as self.progress,
            closing(load(job.dataset, order, config.train_dataloader.num_workers, self.stepper.device)) as batches,
        ):
            if pending or self.iter == self.max_iters:
                self._validate()
            while self.iter < self.max_iters and not self.stop_training:
                self._train_until_validation(batches)
                self._validate()
        runner.call_hook('after_train_epoch')
        runner.call_hook('after_train')
        assert self.scores is not None
        log_details(self.scores)

    def _train_until_validation(self, batches: Iterator[dict]) -> None:
        self.runner.model.train()
        interval, saved = 60 * self.runner.cfg.get('checkpoint_minutes', _CHECKPOINT_MINUTES), time.monotonic()
        with _deferred_stop_signals() as received:
            while True:
                self._step(batches)
                # The processes must agree, and their clocks and signals need not.
                wishes = torch.tensor([max(received, default=0), time.monotonic() - saved >= interval])
                all_reduce(wishes, 'max')
                stop_signal, time_to_save = wishes.tolist()
                due = self._validation_is_due() or self.stop_training
                if due or stop_signal or (time_to_save and not self.stepper.failures):
                    self._save_last(validation_due=due)
                    saved = time.monotonic()
                if stop_signal := stop_signal or (max(received, default=0) if due else 0):
                    raise Stopped(stop_signal, f'Saved at step {self.iter}. Add --resume to the command to go on.')
                if due:
                    return

    def _step(self, batches: Iterator[dict]) -> None:
        started, rate = time.monotonic(), self.runner.optim_wrapper.param_groups[-1]['lr']
        parts = list(islice(batches, self.job.plan.accumulation))
        self.runner.call_hook('before_train_iter', batch_idx=self.iter, data_batch=parts[0])
        terms = self.stepper(self.iter, parts)
        self.runner.call_hook('after_train_iter', batch_idx=self.iter, data_batch=parts[-1], outputs=terms)
        self.iter += 1
        self.progress.add_step(self.iter, terms, rate, time.monotonic() - started)
        if self.stepper.failures >= min(_MOST_FAILURES, self.max_iters):
            raise self._diverged()

    def _validation_is_due(self) -> bool:
        return self.iter % self.val_interval == 0 or self.iter == self.max_iters

    def _validate(self) -> None:
        # Every process must evaluate the statistics that the first one saves.
        for buffer in self.runner.model.buffers():
            broadcast(buffer)
        evaluation = self.runner.val_loop.run()
        scores = self.scores = evaluation.scores
        self.progress.add_evaluation(self.iter, {name: scores.metrics[name] for name in scores.headline})
        waited = self.history.evaluations_since_best()
        logger.info(
            f'step {self.iter}: {headline(scores)}' + ('' if waited else f'  (best so far: {checkpoints.BEST})')
        )
        if is_main_process():
            if not waited:
                self._save(checkpoints.BEST)
            write_json(self.work_dir / 'history.json', asdict(self.history), indent=None)
            write_outputs(self.work_dir, evaluation, self.history, self.job.settings | {'step': self.iter})
        if 0 < (self.runner.cfg.get('patience') or 0) <= waited and self.iter < self.max_iters:
            logger.info(f'Stopping early: {waited} evaluations in a row brought no improvement.')
            self.stop_training = True

    def _save_last(self, validation_due: bool) -> None:
        weights = [tensor for tensor in self.stepper.module.state_dict().values() if tensor.is_floating_point()]
        if self.stepper.failures > 1 or not torch.nn.utils.get_total_norm(weights).isfinite():
            raise self._diverged()
        if is_main_process():
            training = {
                'step': self.iter,
                'validation_due': validation_due,
                'images': self.job.plan.images,
                'optimizer': self.runner.optim_wrapper.optimizer.state_dict()['state'],
                'scaler': self.stepper.scaler.state_dict(),
                'history': asdict(self.history),
                'options': self.job.options,
            }
            self._save(checkpoints.LAST, training=training)

    def _save(self, name: str, **more: Any) -> None:
        content = {'state_dict': dict(self.stepper.module.state_dict()), 'meta': self.job.meta | {'step': self.iter}}
        self.runner.call_hook('before_save_checkpoint', checkpoint=content)
        checkpoints.save(content | more, self.work_dir / name)

    def _resume(self, checkpoint: Checkpoint) -> None:
        training, optimizer = checkpoint.content['training'], self.runner.optim_wrapper.optimizer
        self.runner.call_hook('after_load_checkpoint', checkpoint=checkpoint.content)
        load_weights(self.stepper.module, checkpoint, 'exact')
        optimizer.load_state_dict(optimizer.state_dict() | {'state': training['optimizer']})
        if training['scaler']:
            self.stepper.scaler.load_state_dict(training['scaler'])
        self.iter, self.history = training['step'], History(**training['history'])
        # Replaying the schedule, where restoring it would not, also gives a lengthened run its proper rates.
        for _ in range(self.iter):
            for scheduler in self.runner.param_schedulers:
                scheduler.step()
        logger.info(f'Resumed at step {self.iter} of {self.max_iters}.')

    def _diverged(self) -> UserError:
        return UserError(
            f'Training diverged at step {self.iter}: the loss or the weights are no longer finite. No checkpoint was '
            'overwritten. Lower optim_wrapper.optimizer.lr, try --precision fp32, or check the images in the log.'
        )


@contextmanager
def _deferred_stop_signals() -> Iterator[list[int]]:
    """Collect SIGINT and SIGTERM instead of obeying them. A second Ctrl-C is obeyed."""
    received: list[int] = []

    def note(number: int, frame: Any) -> None:
        # torchrun passes on a Ctrl-C that its workers have already had from the terminal.
        if number == signal.SIGINT and number in received and not torch.distributed.is_initialized():
            raise KeyboardInterrupt
        received.append(int(number))

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, note) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
