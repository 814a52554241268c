"""Intersection over union and Dice, from whole-number counts."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np
from mmengine.registry import METRICS

from swin_dense.data.spec import Sample
from swin_dense.engine.metric import Metric, Scores, number
from swin_dense.errors import UserError
from swin_dense.report.advice import NEXT_TO_NOTHING, THIN_REGION, Miss
from swin_dense.report.content import Advice, Confusion
from swin_dense.report.draw import draw_label_map
from swin_dense.seg.task import to_result

_MEASURED_IMAGES = 3  # for each class that was never found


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
            dice = 200 * correct / (true + predicted)
        metrics = {'mIoU': np.nanmean(overlap), 'mDice': np.nanmean(dice), 'mAcc': np.nanmean(accuracy)}
        metrics['aAcc'] = 100 * correct.sum() / true.sum()
        columns = {'IoU': overlap, 'Dice': dice, 'accuracy': accuracy}
        per_class = {
            name: {key: number(values[label]) for key, values in columns.items()} | {'pixels': int(true[label])}
            for label, name in enumerate(self.classes)
        }
        numbers = {name: number(value) for name, value in metrics.items()}
        return Scores(numbers, per_class, confusion=Confusion(self.classes, confusion))

    def misses(self, zooms: Sequence[float]) -> list[Miss]:
        assert self.scores.confusion
        counts, misses = self.scores.confusion.counts, []
        for label, name in enumerate(self.classes):
            row, overlap = counts[label], self.scores.per_class[name]['IoU'] or 0
            if row.any() and overlap < NEXT_TO_NOTHING:
                outcome = f'IoU {overlap:.1f}' if counts[:, label].any() else 'never predicted'
                if (other := row.argmax()) != label:
                    outcome += f', {row[other] / row.sum():.0%} of it taken for {self.classes[other]}'
                misses.append(Miss(name, outcome, self._thickness(label, zooms), THIN_REGION, row.sum() / counts.sum()))
        return misses

    def _thickness(self, label: int, zooms: Sequence[float]) -> float:
        """Twice the area of the class's regions over their outline, which is the width of a line."""
        holding = (i for i, record in enumerate(self.records) if label in record.cells // len(self.classes))
        widths = []
        for index in islice(holding, _MEASURED_IMAGES):
            mask = np.pad(self._kept_truth(self.samples[index], self.records[index]) == label, 1)
            outline = np.count_nonzero(mask[1:] != mask[:-1]) + np.count_nonzero(mask[:, 1:] != mask[:, :-1])
            widths.append(zooms[index] * 2 * np.count_nonzero(mask) / max(int(outline), 1))
        return float(np.median(widths))

    def weakest(self) -> Advice | None:
        assert self.scores.confusion
        counts = self.scores.confusion.counts
        overlaps = [self.scores.per_class[name]['IoU'] or 0 for name in self.classes]
        label = min(np.flatnonzero(counts.any(1)), key=overlaps.__getitem__)
        findings = []
        for line, words in ((counts[label], 'Its pixels are taken for'), (counts[:, label], 'What is taken for it is')):
            largest = [other for other in np.argsort(-line)[:4] if line[other] and line[other] >= 0.005 * line.sum()]
            shares = ', '.join(f'{self.classes[other]} {line[other] / line.sum():.0%}' for other in largest)
            findings += [f'{words}: {shares}.'] * bool(largest)
        summary = f'Weakest class: {self.classes[label]} (IoU {overlaps[label]:.1f})'
        return Advice(summary, findings, []) if overlaps[label] < 100 else None

    def image_rows(self) -> list[dict[str, Any]]:
        return list(map(self._image_row, self.records))

    def _image_row(self, record: Record) -> dict[str, Any]:
        true, predicted = np.divmod(record.cells, len(self.classes))
        wrong = record.counts * (true != predicted)
        correct, missed, false = (
            np.bincount(labels, counts, len(self.classes))
            for labels, counts in ((true, record.counts - wrong), (true, wrong), (predicted, wrong))
        )
        union, pixels = correct + missed + false, int(record.counts.sum())
        return {
            'pixels': pixels,
            'wrong_pixels': int(wrong.sum()),
            'accuracy': float(100 * correct.sum() / pixels) if pixels else None,
            'mIoU': float(100 * np.mean(correct[union > 0] / union[union > 0])) if pixels else None,
            'most_missed_class': self.classes[missed.argmax()] if missed.any() else '',
        }

    def errors(self, row: dict[str, Any]) -> tuple[float, str]:
        share = row['wrong_pixels'] / max(row['pixels'], 1)
        return share, f'{share:.0%} of the labelled pixels are wrong'

    def draw(self, sample: Sample, record: Record, image: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        truth, prediction = self._kept_truth(sample, record), _unpack(record.label_map, record.shape)
        return draw_label_map(image, truth, self.classes), draw_label_map(image, prediction, self.classes)

    def _kept_truth(self, sample: Sample, record: Record) -> np.ndarray:
        return _unpack(record.truth, record.shape) if record.truth else self._truth(sample)

    def _truth(self, sample: Sample) -> np.ndarray:
        assert sample.mask_path
        return self.dataset.spec.label_mapping.read(sample.mask_path)


def _pack(labels: np.ndarray) -> bytes:
    return zlib.compress(labels.astype(np.uint16).tobytes(), 1)


def _unpack(packed: bytes, shape: tuple[int, ...]) -> np.ndarray:
    return np.frombuffer(zlib.decompress(packed), np.uint16).reshape(shape)
