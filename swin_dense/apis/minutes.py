"""How many steps fit into a given time."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any

import numpy as np
import torch
from mmengine.config import Config
from mmengine.dist import all_gather_object
from mmengine.optim import build_optim_wrapper
from mmengine.utils.dl_utils import set_multi_processing
from torch import Tensor

from swin_dense.apis.build import build_loaders, building
from swin_dense.engine.devices import agree_on_kernels
from swin_dense.engine.loading import stop_workers
from swin_dense.engine.loop import plain_worker_errors
from swin_dense.engine.param_groups import optimiser_settings
from swin_dense.engine.runner import Job
from swin_dense.errors import logger

_TIMED_STEPS = 12
_COLD_STEPS = 2  # The second is the first beside the optimiser's state, and still has to fetch memory.
_TIMING_SHARE = 0.02  # of the time, after which fewer steps must do
_VALIDATION_SHARE = 0.03  # for all validations but the last
_LEAST_SHARE = 0.5  # for training, however long a download or the validation takes
_WRITING_SECONDS = 3  # for the scores, the checkpoints and the report of a validation
_PROPOSALS_PER_OBJECT = 8  # that fit it, once the model has learnt


def steps_in(minutes: float, started: float, config: Config, job: Job, accumulation: int) -> tuple[int, int]:
    """The steps that end the run `minutes` after it `started`, and the fewest steps between validations."""
    budget = 60 * minutes
    with building(config, 'env_cfg'):  # Workers start as the runner's will. Python's own way runs the script again.
        set_multi_processing(**config.get('env_cfg', {}).get('mp_cfg', {}))
    step = accumulation * _time_step(config, job, budget)
    validation = _WRITING_SECONDS + (_time_validation(job, budget) if 'val' in job.loaders else 0)
    step, validation, spent = all_gather_object((step, validation, time.monotonic() - started))[0]
    more = min(int(_VALIDATION_SHARE * budget / validation), 4)
    rest = spent + (more + 1) * validation
    steps = max(1, int(max(budget - rest, _LEAST_SHARE * budget) / step))
    logger.info(
        f'Time: {steps} steps of {step:.2f} s, {spent:.0f} s to start and about {rest - spent:.0f} s to validate and '
        f'save make {(steps * step + rest) / 60:.1f} minutes.'
    )
    return steps, -(-steps // (more + 1))


def _time_step(config: Config, job: Job, budget: float) -> float:
    """The seconds that a training batch takes. The model is left as it was."""
    model: Any = job.model
    agree_on_kernels(model)
    device = next(model.parameters()).device
    weights = {key: value.to('cpu', copy=True) for key, value in model.state_dict().items()}
    (loader,) = build_loaders(config, {'train': job.loaders['train'].dataset._dataset}, device).values()  # type: ignore[attr-defined]
    loader.batch_sampler.steps = range(_TIMED_STEPS + 1)  # type: ignore[union-attr]
    with building(config, 'optim_wrapper'):
        wrapper = build_optim_wrapper(model, optimiser_settings(config, job.precision))
    for group in wrapper.param_groups:
        group['lr'] *= 1e-3  # as in warm-up

    batches = iter(loader)
    try:
        with plain_worker_errors(), _proposing_as_if_trained(model):
            return _seconds(batches, lambda batch: model.train().train_step(batch, wrapper), budget, _COLD_STEPS)
    finally:
        stop_workers(batches)
        model.zero_grad()
        model.load_state_dict(weights)


@contextmanager
def _proposing_as_if_trained(model: Any) -> Iterator[None]:
    """A mask head works on the proposals that fit an object. An untrained model has few, so its steps are quicker."""
    rpn: Any = getattr(model, 'rpn_head', None)
    if not (hasattr(rpn, 'rpn_cls') and hasattr(model, 'roi_head')):
        yield
        return

    def loss_and_predict(pyramid: Any, samples: list, **options: Any) -> Any:
        losses, proposals = type(rpn).loss_and_predict(rpn, pyramid, samples, **options)
        for found, sample in zip(proposals, samples, strict=True):
            found.bboxes = _with_fitting(found.bboxes, sample)
        return losses, proposals

    def batched_loss(pyramid: Any, boxes: Tensor, allowed: Tensor, samples: list, limits: Tensor) -> Any:
        boxes = torch.stack(list(map(_with_fitting, boxes, samples)))
        return type(model.roi_head).batched_loss(model.roi_head, pyramid, boxes, allowed, samples, limits)

    # The proposals pass through the first on a CPU, and through the second on an accelerator.
    rpn.loss_and_predict, model.roi_head.batched_loss = loss_and_predict, batched_loss
    try:
        yield
    finally:
        del rpn.loss_and_predict, model.roi_head.batched_loss


def _with_fitting(proposals: Tensor, sample: Any) -> Tensor:
    fitting = sample.gt_instances.bboxes.repeat(_PROPOSALS_PER_OBJECT, 1)[: len(proposals)]
    return torch.cat([fitting.to(proposals), proposals[len(fitting) :]])


def _time_validation(job: Job, budget: float) -> float:
    model: Any = job.model
    # An image in tiles may take a CPU half a minute, beside which the first one's preparations count for nothing.
    loader, fewest = job.loaders['val'], 1 if next(model.parameters()).is_cpu else 2
    with torch.no_grad(), plain_worker_errors():
        return len(loader) * _seconds(islice(loader, 4), model.eval().val_step, budget / 3, fewest=fewest)


def _seconds(batches: Iterable, work: Callable[[Any], object], budget: float, cold: int = 1, fewest: int = 2) -> float:
    """The mean time of `work` on a batch, loading included. The `cold` ones start workers and pick kernels."""
    clock = [time.monotonic()]
    for batch in batches:
        work(batch)
        clock.append(time.monotonic())
        # The processes must stop together.
        if len(clock) > fewest and any(all_gather_object(clock[-1] - clock[0] > _TIMING_SHARE * budget)):
            break
    return float(np.diff(clock)[min(cold, len(clock) - 2) :].mean())
