"""One optimiser step: accumulation, mixed precision, and skipping what is not finite."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from mmengine.dist import all_reduce
from mmengine.optim import OptimWrapper
from mmengine.registry import OPTIM_WRAPPERS
from torch import Tensor, nn
from torch._utils import _flatten_dense_tensors, _unflatten_dense_tensors

from swin_dense.compat.allocator import release_free_memory
from swin_dense.engine.devices import autocast
from swin_dense.ops.tf32 import true_float32


@OPTIM_WRAPPERS.register_module()
class GuardedOptimWrapper(OptimWrapper):
    """Takes the place of `OptimWrapper` and `AmpOptimWrapper`, on any device. `loss_scale` is as in the latter.

    With a fused Adam or AdamW the device decides whether to skip a step, so the host need not wait for it. `checks`
    tells what happened: the step's loss, the norm of its gradients, and fp16's scale unless that is fixed.
    """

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
        self.checks: dict[str, Tensor] = {}  # of the step that was just taken
        self.saves_memory = False  # for a step that is limited by memory more than by time
        self._skips_by_itself = _can_skip(self.optimizer, self.device)
        self._losses: list[Tensor] = []
        self._statistics: list[list[Tensor]] | None = None
        self._saved: list[Tensor] = []

    @contextmanager
    def optim_context(self, model: nn.Module) -> Iterator[None]:
        if self._statistics is None:
            self._statistics = _stored_buffers(model)
        if not self._losses:
            self.checks, self._saved = {}, [_flatten_dense_tensors(group).clone() for group in self._statistics]
        if self.saves_memory:
            release_free_memory()
        with super().optim_context(model), autocast(self.device, self.precision):
            yield

    def backward(self, loss: Tensor, **options: Any) -> None:
        if self.saves_memory:
            release_free_memory()
        self._losses.append(loss.detach().float())
        with true_float32(self.device):
            super().backward(self.loss_scaler.scale(loss), **options)

    @torch.no_grad()
    def step(self, **options: Any) -> None:
        self.loss_scaler.unscale_(self.optimizer)
        gradients = [gradient for parameter in self.parameters if (gradient := parameter.grad) is not None]
        order = float((self.clip_grad_kwargs or {}).get('norm_type', 2))
        norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients, order)), order)
        checks = torch.stack([sum(self._losses[1:], self._losses[0]), norm])
        all_reduce(checks, 'mean')
        self.checks = dict(zip(('loss', 'grad_norm'), checks, strict=True))
        if self.loss_scaler.is_enabled() and not self.fixed_scale:
            self.checks['scale'] = self.loss_scaler.scale(norm.new_ones(()))
        spoilt = (checks * 0).sum() != 0  # NaN if either is not finite
        # The forward pass has already moved the batch norms' running statistics.
        for group, saved in zip(self._statistics or [], self._saved, strict=True):
            kept = torch.where(spoilt, saved, _flatten_dense_tensors(group))
            torch._foreach_copy_(group, _unflatten_dense_tensors(kept, group))
        if self._skips_by_itself:
            self.optimizer.found_inf = spoilt.float()  # type: ignore[attr-defined]
        if self._skips_by_itself or not spoilt:
            self._clip(gradients, norm)
            self.optimizer.step(**options)
        self.loss_scaler.update(self.fixed_scale)
        self._losses.clear()

    def _clip(self, gradients: list[Tensor], norm: Tensor) -> None:
        if self.clip_grad_kwargs and self.grad_name == 'grad_norm':
            torch._foreach_mul_(gradients, (self.clip_grad_kwargs['max_norm'] / (norm + 1e-6)).clamp_(max=1))
        elif self.clip_grad_kwargs:
            self._clip_grad()


def _stored_buffers(model: nn.Module) -> list[list[Tensor]]:
    """The buffers that checkpoints hold, in lists of one type."""
    stored = {id(value) for value in model.state_dict(keep_vars=True).values()}
    groups: dict[tuple, list[Tensor]] = {}
    for buffer in model.buffers():
        if id(buffer) in stored:
            groups.setdefault((buffer.dtype, buffer.device), []).append(buffer)
    return list(groups.values())


def _can_skip(optimiser: torch.optim.Optimizer, device: torch.device) -> bool:
    """Whether it obeys `found_inf`. That is tried, because a device's kernel may accept the flag and ignore it."""
    kind = type(optimiser)
    if kind not in (torch.optim.Adam, torch.optim.AdamW) or not all(group['fused'] for group in optimiser.param_groups):
        return False
    weight = torch.ones(1, device=device, requires_grad=True)
    probe: Any = kind([weight], lr=1, fused=True)
    weight.grad, probe.found_inf = torch.ones_like(weight), weight.new_ones(())
    try:
        probe.step()
    except RuntimeError:
        return False
    return weight.item() == 1
