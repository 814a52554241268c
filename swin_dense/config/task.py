"""What detection and segmentation each supply to the code that serves both."""

from collections.abc import Mapping, Sequence
from importlib import import_module
from typing import Any, Protocol, cast

from mmengine.config import Config
from torch import nn

from swin_dense.data.spec import DatasetSpec, Kind
from swin_dense.errors import UserError
from swin_dense.inference.result import Result

_PACKAGES = {'mmdet': 'det', 'mmseg': 'seg'}


class Task(Protocol):
    """Implemented by the modules `swin_dense.det.task` and `swin_dense.seg.task`."""

    def kind(self, config: Config) -> Kind: ...

    def default_classes(self, config: Config) -> list[str]:
        """Names for the classes of a checkpoint that holds none."""

    def default_category_ids(self, class_names: Sequence[str]) -> list[int] | None:
        """For a checkpoint that holds no ids: those of the published data set with these classes, if there is one."""

    def fit_classes(self, config: Config, count: int) -> None: ...

    def fit_training_data(self, config: Config, spec: DatasetSpec) -> None:
        """Switch off the parts of the model that the data cannot train."""

    def fit_weights(self, config: Config, weights: Mapping[str, Any]) -> None:
        """Switch off the parts of the model that `fit_training_data` switched off for these weights."""

    def detection_cap(self, config: Config) -> int | None:
        """The most objects that the model gives for an image, where the config says."""

    def to_result(self, prediction: Any, class_names: Sequence[str]) -> Result: ...

    def export_graph(self, model: nn.Module) -> Any:
        """The model in a form that can be traced at a free size. Refuses a model that has none."""


def task_of(config: Config) -> Task:
    """Import the config's task, which registers its parts. Detection never imports mmseg."""
    scope = config.get('default_scope')
    if not isinstance(scope, str) or scope not in _PACKAGES:
        raise UserError(f"The config's default_scope is {scope!r}. It must be 'mmdet' or 'mmseg'.")
    return cast(Task, import_module(f'swin_dense.{_PACKAGES[scope]}.task'))
