"""What a task hands over for export, the parts that all graphs share, and the graph of a backbone alone."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor, nn

from swin_dense.errors import UserError
from swin_dense.inference.export.layers import recordable

Run = Callable[..., dict[str, np.ndarray]]  # the exported graph on some images, from other inputs to its outputs
Axes = dict[int, str]  # the names of a tensor's free axes

# Rounding alone leaves two runtimes about 1e-5 apart, as a share of the largest value.
_TOLERANCE = 1e-3


@dataclass
class Graph:
    """`module` takes (B, H, W, C) images as `Reader.scale` gives them, then the `extra_inputs`, given as examples."""

    module: nn.Module
    outputs: dict[str, Axes]
    reference: Callable[[np.ndarray], Any]  # what the plain model makes of some images
    compare: Callable[[Run, Any], str]  # says how a run agrees with that, or raises `Mismatch`
    batched: bool = True
    extra_inputs: dict[str, Tensor] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)  # fields of the file's `Description`
    notes: list[str] = field(default_factory=list)  # how the graph departs from the config


class Mismatch(Exception):
    """A runtime and PyTorch disagree."""


def refuse(part: str, cause: Exception | None = None) -> NoReturn:
    raise UserError(
        f"Cannot export a model with {part}. docs/export.md lists what can be. --backbone exports any model's "
        'backbone alone.'
    ) from cause


def stock_class(module: object) -> type:
    """Its class, or the one that it is a fast twin of."""
    return next(kind for kind in type(module).__mro__ if not kind.__module__.startswith('swin_dense.'))


def require(module: object, *kinds: type) -> None:
    """Refuse any other class than these and their fast twins: a subclass may predict in its own way."""
    if stock_class(module) not in kinds:
        refuse(stock_class(module).__name__)


class Normalise(nn.Module):
    """The arithmetic of a data preprocessor, from (B, H, W, C) levels to (B, C, H, W) floats."""

    def __init__(self, preprocessor: Any) -> None:
        super().__init__()
        # mmdet's and mmseg's differ in this name.
        self.swap = any(getattr(preprocessor, name, False) for name in ('_channel_conversion', 'channel_conversion'))
        self.mean, self.std = getattr(preprocessor, 'mean', 0.0), getattr(preprocessor, 'std', 1.0)

    def forward(self, images: Tensor) -> Tensor:
        maps = images.float().permute(0, 3, 1, 2)
        return ((maps.flip(1) if self.swap else maps) - self.mean) / self.std


def as_batch(images: np.ndarray) -> dict[str, Any]:
    """Images as a data preprocessor takes them."""
    return {'inputs': list(torch.from_numpy(images).permute(0, 3, 1, 2))}


def compare_maps(run: Run, expected: Mapping[str, Tensor]) -> str:
    actual, errors = run(), []
    for name, tensor in expected.items():
        if actual[name].shape != tensor.shape:
            raise Mismatch(f'{name} has the shape {actual[name].shape}, not {tuple(tensor.shape)}')
        errors.append(np.abs(actual[name] - tensor.numpy()).max() / max(float(tensor.abs().max()), 1e-30))
        if not errors[-1] <= _TOLERANCE:
            raise Mismatch(f'{name} is off by {errors[-1]:.1e} of its largest value')
    return f'{", ".join(expected)} within {max(errors):.0e} of the largest value'


def backbone_graph(network: Any) -> Graph:
    normalise, stages = Normalise(network.data_preprocessor), network.backbone.out_indices
    outputs = {f'stage{index}': {0: 'batch', 2: f'height{index}', 3: f'width{index}'} for index in stages}

    def reference(images: np.ndarray) -> dict[str, Tensor]:
        # A detector's preprocessor pads, which a backbone has no need of.
        inputs = network.data_preprocessor(as_batch(images) | {'data_samples': None})['inputs']
        return dict(zip(outputs, network.backbone(inputs[..., : images.shape[1], : images.shape[2]]), strict=True))

    return Graph(nn.Sequential(normalise, recordable(network.backbone)), outputs, reference, compare_maps)
