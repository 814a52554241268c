"""A run that never found a class says so, with the remedies that its evidence calls for and no others."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

from swin_dense.apis.evaluate import evaluate
from swin_dense.data.spec import Instance, Sample
from swin_dense.det.metric import DetectionMetric
from swin_dense.inference.result import Result
from swin_dense.report.advice import Miss, Training, advise
from swin_dense.seg.metric import SemanticMetric, _pack

FALLING = np.linspace(2, 0.5, 100)


@pytest.mark.parametrize(
    ('evidence', 'training', 'remedy'),
    [
        (dict(training_images=3), {}, 'Label more training images of cat'),
        (dict(size=4, least_size=16), {}, '--image-size about 4 times'),
        (dict(size=4, least_size=16), dict(is_tiled=True), 'check-data'),
        (dict(crowd=150), {}, '--max-detections 300'),
        (dict(share=0.01), dict(is_balanced=False), 'class_weight'),
        ({}, dict(steps=300), '--minutes: the model is only at step 300'),
        ({}, dict(scores=[10, 20]), '--minutes: the score was still rising'),
        ({}, dict(scores=[40, 1]), 'Use best.pth'),
        ({}, dict(losses=FALLING[::-1]), 'lower --lr'),
        ({}, dict(losses=[1] * 100), 'higher --lr'),
        (dict(training_images=50, size=40, least_size=16, share=0.01), {}, 'check-data'),
    ],
)
def test_each_piece_of_evidence_has_its_remedy(evidence, training, remedy):
    run = Training(**dict(steps=5000, losses=FALLING, scores=[30, 30]) | training)
    (given,) = advise([Miss('cat', 'IoU 0.0', **evidence)], 2, run).remedies
    assert remedy in given


def test_every_missed_class_is_named_and_a_good_run_gets_no_advice():
    text = str(advise([Miss(f'c{number}', '') for number in range(30)], 40, Training(1)))
    assert text.startswith('Never found: 30 of 40 classes') and len(set(re.findall(r'c\d+', text))) == 30
    assert advise([], 40, Training(1)) is None


def test_detection_misses():
    metric = DetectionMetric(classes=['found', 'silent', 'misplaced', 'absent'], max_detections=3)
    boxes = [(0, 0, 50, 50), (60, 0, 80, 20), (0, 60, 80, 140)]
    metric.samples = [Sample(1, Path(), 200, 200, [Instance(i, box, 400) for i, box in enumerate(boxes)])]
    found = np.float32([boxes[0], boxes[1], boxes[1]])
    metric.records = [Result(class_names=metric.classes, boxes=found, scores=np.ones(3), labels=np.array([0, 2, 3]))]
    metric.scores = metric.score(metric.samples, metric.records)
    assert [(miss.name, miss.outcome, miss.size, miss.is_tiny, miss.crowd) for miss in metric.misses([0.25])] == [
        ('silent', 'never predicted', 5, True, 3),
        ('misplaced', 'box AP 0.0', 20, False, 3),
    ]


def test_a_crack_that_was_taken_for_road():
    metric, truth = SemanticMetric(classes=['road', 'crack', 'absent']), np.zeros((400, 400), np.uint8)
    truth[100:104] = 1
    metric.samples, metric.records = [None], [metric.record(truth, np.zeros_like(truth))]
    metric.records[0].truth, metric.scores = _pack(truth), metric.score([], metric.records)
    (miss,) = metric.misses([0.5])
    assert (miss.name, miss.outcome, miss.share) == ('crack', 'never predicted, 100% of it taken for road', 0.01)
    assert miss.size == pytest.approx(2, abs=0.05)


def test_train_and_test_end_with_the_advice_and_the_report_opens_with_it(tiny, trained, tmp_path):
    shrunk = {'test_dataloader.dataset.pipeline.1.scale': (24, 16)}
    evaluate(trained['det'] / 'config.py', trained['det'] / 'last.pth', tmp_path, cfg_options=shrunk)
    for folder in (trained['det'], tmp_path):
        classes = json.loads((folder / 'per_class.json').read_text())
        missed = [name for name, row in classes.items() if row['objects'] and row['segm_AP'] < 0.02]
        ending = (folder / 'log.txt').read_text().partition('Never found')[2]
        opening = (folder / 'report.html').read_text().partition('<section')[0]
        for text in (ending, opening):
            assert missed and all(f'{name}: ' in text for name in missed) and 'only at step 4' in text
            assert ('Label more' in text, '--image-size' in text) == (folder != tmp_path, folder == tmp_path)
