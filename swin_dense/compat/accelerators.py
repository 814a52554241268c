"""Repairs for mmengine on accelerators: it knows only some by name, and makes the host wait for each upload."""

from typing import Any, Union

import torch
from mmengine.model import BaseDataPreprocessor, BaseModel
from mmengine.structures import BaseDataElement, instance_data
from torch import Tensor, nn


class _OfType(type):
    """A class of this kind stands for the tensors of its `dtype`, on any device."""

    dtype: torch.dtype

    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, Tensor) and value.dtype == cls.dtype


def repair_data_elements() -> None:
    """Let `InstanceData` take indices from any device, and a loader pin the labels as it pins the images."""
    masks, places = (_OfType('Indices', (), {'dtype': dtype}) for dtype in (torch.bool, torch.int64))
    instance_data.BoolTypeTensor = Union[instance_data.BoolTypeTensor, masks]  # noqa: UP007
    instance_data.IndexType = Union[instance_data.IndexType, masks, places]  # noqa: UP007
    BaseDataElement.pin_memory = _pin  # type: ignore[attr-defined]


def _pin(element: BaseDataElement) -> BaseDataElement:
    for name, value in list(element.items()):
        if isinstance(value, Tensor | BaseDataElement):
            setattr(element, name, value.pin_memory())
        elif isinstance(getattr(value, 'tensor', None), Tensor):  # mmdet's boxes
            value.tensor = value.tensor.pin_memory()
    return element


def spare_the_host(model: nn.Module) -> None:
    """Queue the model's uploads behind the device's work, and add up its losses in few operators."""
    for module in model.modules():
        if isinstance(module, BaseDataPreprocessor):
            module.register_forward_pre_hook(_queue_uploads)
    if getattr(type(model), 'parse_losses', None) is BaseModel.parse_losses:
        model.parse_losses = _parse_losses  # type: ignore[assignment]


def _queue_uploads(preprocessor: Any, inputs: tuple) -> None:
    # Apple's queue may read a batch after the host has freed it.
    preprocessor._non_blocking = preprocessor.device.type not in ('cpu', 'mps')


def _parse_losses(losses: dict[str, Any]) -> tuple[Tensor, dict[str, Tensor]]:
    """mmengine takes the mean of each single number, and adds them one by one."""
    terms = {name: _total(value if isinstance(value, list) else [value]) for name, value in losses.items()}
    loss = _total([value for name, value in terms.items() if 'loss' in name])
    return loss, {'loss': loss} | terms


def _total(values: list[Tensor]) -> Tensor:
    means = [value.mean() if value.dim() else value for value in values]
    if len(means) > 1 and len({value.device for value in means}) == 1:
        return torch.stack(means).sum()
    return sum(means[1:], means[0]) if means else torch.zeros(())
