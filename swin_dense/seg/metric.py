"""Mean intersection over union, from whole-number counts."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from swin_dense.data.spec import DatasetSpec, Sample
from swin_dense.engine.task import Scores
from swin_dense.errors import UserError
from swin_dense.inference.result import Result
from swin_dense.report.content import Confusion
from swin_dense.report.draw import draw_label_map


@dataclass
class Record:
    cells: np.ndarray  # the entries of the flattened confusion matrix that this image adds to
    counts: np.ndarray
    label_map: bytes  # compressed uint16, kept in case this image is among the worst


class SemanticMetric:
    def __init__(self, spec: DatasetSpec) -> None:
        assert spec.label_mapping
        self.classes, self.label_mapping = spec.classes, spec.label_mapping

    def record(self, sample: Sample, result: Result) -> Record:
        truth, prediction, count = self._truth(sample), result.label_map, len(self.classes)
        assert prediction is not None and prediction.shape == truth.shape and prediction.max() < count
        pairs = (np.minimum(truth, count).astype(np.int32) * count + prediction).ravel()
        counts = np.bincount(pairs)[: count * count]  # Ignored pixels fall in a row past the end.
        cells = np.flatnonzero(counts)
        return Record(cells, counts[cells], zlib.compress(prediction.astype(np.uint16).tobytes(), 1))

    def score(self, samples: Sequence[Sample], records: Sequence[Record]) -> Scores:
        confusion = np.zeros((len(self.classes),) * 2, np.int64)
        for record in records:
            confusion.flat[record.cells] += record.counts
        if not confusion.any():
            raise UserError(
                'Every pixel of the validation masks is ignored. Look at them with `swin-dense check-data`.'
            )
        correct, true, predicted = confusion.diagonal(), confusion.sum(1), confusion.sum(0)
        # As in mmseg, a class that is neither present nor predicted stays out of the means.
        with np.errstate(invalid='ignore'):
            overlap, accuracy = 100 * correct / (true + predicted - correct), 100 * correct / true
        metrics = {'mIoU': np.nanmean(overlap), 'mAcc': np.nanmean(accuracy), 'aAcc': 100 * correct.sum() / true.sum()}
        per_class = {
            name: {'IoU': _number(overlap[label]), 'accuracy': _number(accuracy[label]), 'pixels': int(true[label])}
            for label, name in enumerate(self.classes)
        }
        numbers = {name: _number(value) for name, value in metrics.items()}
        return Scores(numbers, ['mIoU'], per_class, confusion=Confusion(self.classes, confusion))

    def errors(self, sample: Sample, record: Record) -> tuple[float, str]:
        true, predicted = np.divmod(record.cells, len(self.classes))
        share = float(record.counts[true != predicted].sum() / max(record.counts.sum(), 1))
        return share, f'{share:.0%} of the labelled pixels are wrong'

    def draw(self, sample: Sample, record: Record, image: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        truth = self._truth(sample)
        prediction = np.frombuffer(zlib.decompress(record.label_map), np.uint16).reshape(truth.shape)
        return draw_label_map(image, truth, self.classes), draw_label_map(image, prediction, self.classes)

    def _truth(self, sample: Sample) -> np.ndarray:
        assert sample.mask_path
        return self.label_mapping.read(sample.mask_path)


def _number(value: np.floating) -> float | None:
    return None if np.isnan(value) else float(value)
