"""What our two metrics share: each image counts once, and more is kept than the figures, for the report."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from mmengine.dist import all_gather_object, broadcast_object_list, is_main_process
from mmengine.evaluator import BaseMetric
from mmengine.structures import BaseDataElement

from swin_dense.data.spec import Sample
from swin_dense.report.advice import Miss
from swin_dense.report.content import Advice, Analysis, Confusion, Example, Suspect


@dataclass
class Scores:
    """One evaluation. None stands for a statistic with no ground truth behind it."""

    metrics: dict[str, float | None] = field(default_factory=dict)
    per_class: dict[str, dict[str, float | None]] = field(default_factory=dict)
    precision_recall: dict[str, list[float]] = field(default_factory=dict)
    confusion: Confusion | None = None
    analysis: Analysis | None = None


def number(value: Any) -> float | None:
    return None if math.isnan(value) else float(value)


class Metric(BaseMetric):
    """After `evaluate`, the first process has the `samples` that were predicted, their `records` and the `scores`."""

    default_prefix = ''

    def __init__(self, classes: Sequence[str] = (), prefix: str | None = None) -> None:
        super().__init__(prefix=prefix)
        self.classes = list(classes)
        self.results: list[tuple[int, Any]] = []
        self.dataset: Any = None  # The runner sets it.
        self.silent = False  # whether it serves the report alone, beside the config's own metrics
        self.samples: list[Sample] = []
        self.records: list[Any] = []
        self.scores = Scores()

    def take(self, index: int, prediction: BaseDataElement) -> Any:
        """What scoring needs of one prediction, small enough to keep for a whole data set. None if it is of no use."""
        raise NotImplementedError

    def check(self, others: Sequence[Any]) -> None:
        """Say before the work starts what will spoil the scores on this data set, ours or those of the `others`."""

    def score(self, samples: Sequence[Sample], records: Sequence[Any]) -> Scores:
        raise NotImplementedError

    def misses(self, zooms: Sequence[float]) -> list[Miss]:
        """The classes that the last evaluation never found. Each sample was resized by its zoom for the model."""
        return []

    def weakest(self) -> Advice | None:
        """The class that the last evaluation scored lowest, and why."""
        raise NotImplementedError

    def image_rows(self) -> list[dict[str, Any]]:
        """The figures of each image in the last evaluation."""
        raise NotImplementedError

    def errors(self, row: dict[str, Any]) -> tuple[float, str]:
        """How bad one of those rows is, as a number to sort by and in words."""
        raise NotImplementedError

    def draw_suspect(self, suspect: Suspect, image: np.ndarray) -> Example:
        raise NotImplementedError

    def draw(self, sample: Sample, record: Any, image: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Pictures of the ground truth and of the prediction."""
        raise NotImplementedError

    def sample(self, index: int) -> Sample:
        """An image of any data set, as a folder would describe it."""
        if hasattr(self.dataset, 'samples'):
            return self.dataset.samples[index]
        return self.sample_from(index, self.dataset.get_data_info(index))

    def sample_from(self, index: int, info: dict[str, Any]) -> Sample:
        return Sample(info.get('img_id', index), Path(info['img_path']), info.get('width', 0), info.get('height', 0))

    def process(self, data_batch: Any, data_samples: Sequence[dict]) -> None:
        inputs = data_batch['data_samples']
        for source, output in zip(inputs[0] if isinstance(inputs[0], Sequence) else inputs, data_samples, strict=True):
            nested = ('pred', 'gt', 'seg_logits')
            fields = {key: BaseDataElement(**x) if key.startswith(nested) else x for key, x in output.items()}
            self.results.append((source.sample_idx, self.take(source.sample_idx, BaseDataElement(**fields))))

    def compute_metrics(self, results: list) -> dict[str, float | None]:
        # Samplers repeat images to give the processes equal shares.
        records = {index: record for index, record in results if record is not None}
        self.samples, self.records = list(map(self.sample, sorted(records))), [records[i] for i in sorted(records)]
        self.scores = self.score(self.samples, self.records) if records else Scores()
        return self.scores.metrics

    def evaluate(self, size: int) -> dict[str, float | None]:
        """Unlike mmengine's, this needs no folder that the processes share."""
        results, self.results = list(chain(*all_gather_object(self.results))), []
        shared = [self.compute_metrics(results) if is_main_process() else {}]
        broadcast_object_list(shared)
        self.scores.metrics = shared[0]
        prefix = f'{self.prefix}/' if self.prefix else ''
        return {} if self.silent else {prefix + name: value for name, value in shared[0].items()}
