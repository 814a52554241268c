"""What detection and segmentation each supply to the code that serves both."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
from mmengine.config import Config
from torch import nn

from swin_dense.data.spec import DatasetSpec, Kind, Sample
from swin_dense.inference.export.graph import Graph
from swin_dense.inference.result import Result
from swin_dense.report.content import Confusion


@dataclass
class Scores:
    """One evaluation. None stands for a statistic with no ground truth behind it."""

    metrics: dict[str, float | None]
    headline: list[str]  # the statistics to quote; their mean picks the best checkpoint
    per_class: dict[str, dict[str, float | None]]
    precision_recall: dict[str, list[float]] = field(default_factory=dict)
    confusion: Confusion | None = None


class Metric(Protocol):
    def record(self, sample: Sample, result: Result) -> Any:
        """What scoring needs of one prediction, small enough to keep for a whole data set."""

    def score(self, samples: Sequence[Sample], records: Sequence[Any]) -> Scores: ...

    def errors(self, sample: Sample, record: Any) -> tuple[float, str]:
        """How bad a prediction is, as a number to sort by and in words."""

    def draw(self, sample: Sample, record: Any, image: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Pictures of the ground truth and of the prediction."""


class Task(Protocol):
    """Implemented by the modules `swin_dense.det.task` and `swin_dense.seg.task`."""

    def kind(self, config: Config) -> Kind: ...

    def default_classes(self, config: Config) -> list[str]:
        """Names for the classes of a checkpoint that holds none."""

    def fit_classes(self, config: Config, count: int) -> None: ...

    def fit_training_data(self, config: Config, spec: DatasetSpec) -> None:
        """Switch off the parts of the model that the data cannot train."""

    def fit_weights(self, config: Config, weights: Mapping[str, Any]) -> None:
        """Switch off the parts of the model that `fit_training_data` switched off for these weights."""

    def check_batch(self, config: Config, batch_size: int, synchronised: bool) -> None: ...

    def metric(self, config: Config, spec: DatasetSpec) -> Metric: ...

    def with_tta(self, model: nn.Module) -> nn.Module:
        """A model whose `test_step` merges several views of each image."""

    def to_result(self, prediction: Any, class_names: Sequence[str]) -> Result: ...

    def export_graph(self, model: nn.Module) -> Graph:
        """The model in a form that can be traced at a free size. Refuses a model that has none."""
