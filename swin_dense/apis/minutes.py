"""How many steps fit into a given time."""

import time
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import numpy as np
import torch
from mmengine.config import Config
from mmengine.dist import all_gather_object
from mmengine.optim import build_optim_wrapper

from swin_dense.apis.build import build_loaders, building
from swin_dense.engine.loading import stop_workers
from swin_dense.engine.loop import plain_worker_errors
from swin_dense.engine.param_groups import optimiser_settings
from swin_dense.engine.runner import Job
from swin_dense.errors import logger

_TIMED_STEPS = 8
_TIMING_SHARE = 0.03  # of the time, after which fewer steps must do
_VALIDATION_SHARE = 0.08  # for all validations but the last


def steps_in(minutes: float, config: Config, job: Job, accumulation: int) -> tuple[int, int]:
    """The number of steps, and the fewest steps between validations. The model is left as it was."""
    model: Any = job.model
    start, budget, device = time.monotonic(), 60 * minutes, next(model.parameters()).device
    weights = {key: value.to('cpu', copy=True) for key, value in model.state_dict().items()}
    (loader,) = build_loaders(config, {'train': job.loaders['train'].dataset._dataset}, device).values()  # type: ignore[attr-defined]
    loader.batch_sampler.steps = range(_TIMED_STEPS + 1)  # type: ignore[union-attr]
    with building(config, 'optim_wrapper'):
        wrapper = build_optim_wrapper(model, optimiser_settings(config, job.precision))
    for group in wrapper.param_groups:
        group['lr'] *= 1e-3  # as in warm-up

    batches = iter(loader)
    try:
        with plain_worker_errors():
            step = accumulation * _seconds(batches, lambda batch: model.train().train_step(batch, wrapper), budget)
    finally:
        stop_workers(batches)
    model.zero_grad()
    model.load_state_dict(weights)
    validation = 0.0
    if 'val' in job.loaders:
        with torch.no_grad(), plain_worker_errors():
            batches = islice(job.loaders['val'], 3)  # type: ignore[assignment]
            validation = len(job.loaders['val']) * _seconds(batches, model.eval().val_step, budget / 3, warm_up=0)

    # The last validation is part of the time, unless it would take more than a quarter.
    left = budget - (time.monotonic() - start) - min(validation, budget / 4)
    step, validation, left = all_gather_object((step, validation, left))[0]
    more = min(int(_VALIDATION_SHARE * budget / max(validation, 1e-3)), 4)
    steps = max(1, int((left - more * validation) / step))
    logger.info(
        f'{minutes:g} minutes hold {steps} steps of {step:.2f} s, and a validation takes about {validation:.0f} s.'
    )
    return steps, -(-steps // (more + 1))


def _seconds(batches: Iterator, work: Callable[[Any], object], budget: float, warm_up: int = 1) -> float:
    """The mean time of `work` on a batch, loading included. The first also starts workers and picks kernels."""
    clock = [time.monotonic()]
    for batch in batches:
        work(batch)
        clock.append(time.monotonic())
        # The processes must stop together.
        if len(clock) > 2 * warm_up + 1 and any(all_gather_object(clock[-1] - clock[0] > _TIMING_SHARE * budget)):
            break
    return float(np.diff(clock)[warm_up:].mean())
