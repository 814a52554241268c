import numpy as np
import pytest
import torch
from mmseg.evaluation import IoUMetric

from swin_dense.seg.metric import SemanticMetric


def score(truths, predictions, count):
    metric = SemanticMetric(classes=list(map(str, range(count))))
    return metric.score([], list(map(metric.record, truths, predictions)))


@pytest.mark.parametrize(('count', 'ignored', 'dtype'), [(6, 255, np.uint8), (300, 65535, np.uint16)])
def test_equal_to_counting_by_hand_and_to_mmseg(count, ignored, dtype):
    rng = np.random.default_rng(0)
    truths = rng.choice([*range(2, count), ignored], (3, 40, 50)).astype(dtype)  # class 0 is absent, 1 only predicted
    predictions = np.where(
        (rng.random(truths.shape) < 0.6) & (truths != ignored), truths, rng.integers(1, count, truths.shape)
    )
    scores = score(truths, predictions.astype(dtype), count)

    confusion = np.zeros((count, count), int)
    for true, predicted in zip(truths.flat, predictions.flat, strict=True):
        if true != ignored:
            confusion[true, predicted] += 1
    np.testing.assert_array_equal(scores.confusion.counts, confusion)
    areas = IoUMetric.intersect_and_union(torch.tensor(predictions), torch.tensor(truths.astype(int)), count, ignored)
    stock = IoUMetric.total_area_to_metrics(*areas, ['mIoU', 'mDice'])
    expected = {name: 100 * np.nanmean(stock[name.removeprefix('m')]) for name in ('mIoU', 'mDice', 'mAcc', 'aAcc')}
    assert scores.per_class['2']['Dice'] == pytest.approx(100 * stock['Dice'][2], abs=1e-4)
    assert scores.metrics == pytest.approx(expected, abs=1e-4)
    assert (scores.per_class['0']['IoU'], scores.per_class['1']['IoU']) == (None, 0)


def test_counts_do_not_stop_where_float32_does():
    image = np.zeros((4100, 4101), np.uint8)
    assert score([image], [image], 2).per_class['0']['pixels'] == 4100 * 4101 > 2**24


def test_the_weakest_class_and_the_row_of_each_image():
    metric = SemanticMetric(classes=['road', 'crack', 'absent'])
    pairs = [([[0, 0, 1, 1, 1, 1, 255]], [[0, 0, 0, 0, 0, 1, 1]]), ([[255]], [[0]])]
    metric.records = [metric.record(*np.uint8(pair)) for pair in pairs]
    metric.scores = metric.score([], metric.records)
    assert [list(row.values()) for row in metric.image_rows()] == [
        [6, 3, 50, pytest.approx(100 * (2 / 5 + 1 / 4) / 2), 'crack'],
        [0, 0, None, None, ''],
    ]
    assert str(metric.weakest()).startswith('Weakest class: crack (IoU 25.0)\n  Its pixels are taken for: road 75%')
