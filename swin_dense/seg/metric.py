"""Mean intersection over union, from whole-number counts."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from mmengine.registry import METRICS

from swin_dense.data.spec import Sample
from swin_dense.engine.metric import Metric, Scores
from swin_dense.errors import UserError
from swin_dense.report.content import Confusion
from swin_dense.report.draw import draw_label_map
from swin_dense.seg.task import to_result


@dataclass
class Record:
    cells: np.ndarray  # the entries of the flattened confusion matrix that this image adds to
    counts: np.ndarray
    label_map: bytes  # compressed uint16, kept in case this image is among the worst
    shape: tuple[int, ...]
    truth: bytes | None  # likewise, where it cannot be read again from a folder


@METRICS.register_module()
class SemanticMetric(Metric):
    def take(self, index: int, prediction: Any) -> Record | None:
        if 'pred_sem_seg' not in prediction:
            return None
        labels = to_result(prediction, self.classes).label_map
        assert labels is not None
        if hasattr(self.dataset, 'spec'):
            return self.record(self._truth(self.sample(index)), labels)
        if 'gt_sem_seg' not in prediction:
            return None
        truth = prediction.gt_sem_seg.data[0].cpu().numpy()
        return replace(self.record(truth, labels), truth=_pack(truth))

    def record(self, truth: np.ndarray, prediction: np.ndarray) -> Record:
        count = len(self.classes)
        if prediction.shape != truth.shape:
            raise UserError('The labels were resized with the image. In a test pipeline, load them after the resize.')
        assert prediction.max() < count
        pairs = (np.minimum(truth, count).astype(np.int32) * count + prediction).ravel()
        counts = np.bincount(pairs)[: count * count]  # Ignored pixels fall in a row past the end.
        cells = np.flatnonzero(counts)
        return Record(cells, counts[cells], _pack(prediction), truth.shape, None)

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
        return Scores(numbers, per_class, confusion=Confusion(self.classes, confusion))

    def errors(self, sample: Sample, record: Record) -> tuple[float, str]:
        true, predicted = np.divmod(record.cells, len(self.classes))
        share = float(record.counts[true != predicted].sum() / max(record.counts.sum(), 1))
        return share, f'{share:.0%} of the labelled pixels are wrong'

    def draw(self, sample: Sample, record: Record, image: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        truth = _unpack(record.truth, record.shape) if record.truth else self._truth(sample)
        prediction = _unpack(record.label_map, record.shape)
        return draw_label_map(image, truth, self.classes), draw_label_map(image, prediction, self.classes)

    def _truth(self, sample: Sample) -> np.ndarray:
        assert sample.mask_path
        return self.dataset.spec.label_mapping.read(sample.mask_path)


def _pack(labels: np.ndarray) -> bytes:
    return zlib.compress(labels.astype(np.uint16).tobytes(), 1)


def _unpack(packed: bytes, shape: tuple[int, ...]) -> np.ndarray:
    return np.frombuffer(zlib.decompress(packed), np.uint16).reshape(shape)


def _number(value: np.floating) -> float | None:
    return None if np.isnan(value) else float(value)
