"""One optimiser step: accumulation, mixed precision, and skipping what is not finite."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine.dist import all_reduce, get_rank
from mmengine.optim import OptimWrapper
from torch import nn

from swin_dense.compat.allocator import release_free_memory
from swin_dense.engine.dataset import seed_everything
from swin_dense.engine.devices import autocast
from swin_dense.engine.log import logger
from swin_dense.engine.plan import Plan

# From this size on, a step on a CPU is limited by memory more than by time.
_LARGE_BATCH_VALUES = 2_000_000


def batch_seed(seed: int, step: int, position: int) -> int:
    """The seed of drop path, dropout and RoI sampling, for the batch at `position` among those of a step."""
    return int(np.random.SeedSequence(seed, spawn_key=(step, position)).generate_state(1)[0])


class Stepper:
    def __init__(self, model: nn.Module, optim_wrapper: OptimWrapper, plan: Plan, precision: str, seed: int) -> None:
        self.model, self.optim_wrapper, self.plan, self.precision, self.seed = (
            model,
            optim_wrapper,
            plan,
            precision,
            seed,
        )
        self.module: Any = getattr(model, 'module', model)
        self.device = next(model.parameters()).device
        # Walking the model takes a millisecond, which a step on a GPU would notice.
        self.parameters = list(model.parameters())
        self.statistics = [buffer for buffer in model.buffers() if buffer.is_floating_point()]
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=precision == 'fp16')
        self.failures = 0  # steps in a row that were not finite

    def __call__(self, step: int, batches: Sequence[dict]) -> dict[str, float]:
        """Return this process's loss terms, or nothing if the step was skipped."""
        before = [buffer.clone() for buffer in self.statistics]
        terms = [self._backward(step, index, batch) for index, batch in enumerate(batches)]
        self.scaler.unscale_(self.optim_wrapper.optimizer)
        gradients = [parameter.grad for parameter in self.parameters if parameter.grad is not None]
        losses = torch.stack([torch.stack(list(part.values())) for part in terms])
        checks = torch.stack([losses.sum(), torch.nn.utils.get_total_norm(gradients)])
        all_reduce(checks)
        finite_loss, finite_gradients = checks.isfinite().tolist()

        logged = {}
        if finite_loss and finite_gradients:
            self.optim_wrapper.step()
            self.failures = 0
            logged = dict(zip(terms[0], losses.mean(0).tolist(), strict=True))
        else:
            # The forward pass has already moved the batch norms' running statistics.
            for buffer, value in zip(self.statistics, before, strict=True):
                buffer.copy_(value)
            # Finding its scale by overflowing is how fp16 normally works.
            if not (finite_loss and self.scaler.get_scale() > 1):
                self.failures += 1
                _report_failure(step, batches, terms, finite_loss)
        self.scaler.update()
        self.optim_wrapper.zero_grad()
        return logged

    def _backward(self, step: int, index: int, batch: dict) -> dict[str, torch.Tensor]:
        seed_everything(batch_seed(self.seed, step, index * self.plan.processes + get_rank()))
        holds_back = self.model is not self.module and index < self.plan.accumulation - 1
        with self.model.no_sync() if holds_back else nullcontext():  # type: ignore[operator]
            data = self.module.data_preprocessor(batch, True)
            large = data['inputs'].is_cpu and data['inputs'].numel() >= _LARGE_BATCH_VALUES
            if large:
                release_free_memory()
            with autocast(self.device, self.precision):
                loss, terms = self.module.parse_losses(self.model(**data, mode='loss'))
            if large:
                release_free_memory()
            self.scaler.scale(loss / self.plan.accumulation).backward()
        return {name: value.detach().float() for name, value in terms.items() if 'loss' in name}


def _report_failure(
    step: int, batches: Sequence[dict], terms: list[dict[str, torch.Tensor]], finite_loss: bool
) -> None:
    for batch, part in zip(batches, terms, strict=True):
        bad = [name for name, value in part.items() if name != 'loss' and not math.isfinite(value)]
        if bad or finite_loss:
            images = ', '.join(Path(sample.img_path).name for sample in batch['data_samples'])
            logger.warning(f'Skipped step {step + 1}: {", ".join(bad) or "a gradient"} is not finite on {images}')
