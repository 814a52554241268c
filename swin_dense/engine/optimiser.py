"""One optimiser step: accumulation, mixed precision, and skipping what is not finite."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from mmengine.dist import all_reduce
from mmengine.optim import OptimWrapper
from mmengine.registry import OPTIM_WRAPPERS
from torch import Tensor, nn

from swin_dense.compat.allocator import release_free_memory
from swin_dense.engine.devices import autocast


@OPTIM_WRAPPERS.register_module()
class GuardedOptimWrapper(OptimWrapper):
    """Takes the place of `OptimWrapper` and `AmpOptimWrapper`, on any device. `loss_scale` is as in the latter."""

    def __init__(self, precision: str = 'fp32', loss_scale: Any = 'dynamic', **options: Any) -> None:
        super().__init__(**options)
        self.precision = precision
        # Walking the model takes a millisecond, which a step on a GPU would notice.
        self.parameters = [parameter for group in self.optimizer.param_groups for parameter in group['params']]
        self.device = self.parameters[0].device
        self.fixed_scale = float(loss_scale) if isinstance(loss_scale, int | float) else None
        scaling = (
            {'init_scale': self.fixed_scale} if self.fixed_scale else {} if loss_scale == 'dynamic' else loss_scale
        )
        self.loss_scaler = torch.amp.GradScaler(self.device.type, **{'enabled': precision == 'fp16', **scaling})
        self.skipped = False  # whether the last step was
        self.failures = 0  # steps in a row that were not finite
        self.saves_memory = False  # for a step that is limited by memory more than by time
        self._losses: list[Tensor] = []
        self._statistics: list[Tensor] | None = None
        self._saved: list[Tensor] = []

    @contextmanager
    def optim_context(self, model: nn.Module) -> Iterator[None]:
        if self._statistics is None:
            self._statistics = [buffer for buffer in model.buffers() if buffer.is_floating_point()]
        if not self._losses:
            self._saved = [buffer.clone() for buffer in self._statistics]
        if self.saves_memory:
            release_free_memory()
        with super().optim_context(model), autocast(self.device, self.precision):
            yield

    def backward(self, loss: Tensor, **options: Any) -> None:
        if self.saves_memory:
            release_free_memory()
        self._losses.append(loss.detach().float())
        super().backward(self.loss_scaler.scale(loss), **options)

    def step(self, **options: Any) -> None:
        self.loss_scaler.unscale_(self.optimizer)
        gradients = [parameter.grad for parameter in self.parameters if parameter.grad is not None]
        norm = torch.nn.utils.get_total_norm(gradients)
        checks = torch.stack([sum(self._losses, norm.new_zeros(())), norm])
        all_reduce(checks)
        finite_loss, finite_gradients = checks.isfinite().tolist()
        self.skipped = not (finite_loss and finite_gradients)
        if self.skipped:
            # The forward pass has already moved the batch norms' running statistics.
            for buffer, value in zip(self._statistics or [], self._saved, strict=True):
                buffer.copy_(value)
            # Finding its scale by overflowing is how fp16 normally works.
            self.failures += not (finite_loss and self.loss_scaler.get_scale() > 1 and not self.fixed_scale)
        else:
            super().step(**options)
            self.failures = 0
        self.loss_scaler.update(self.fixed_scale)
        self._losses.clear()
