import json
from pathlib import Path

import numpy as np
import pytest
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from swin_dense import Result
from swin_dense.benchmark import scoring
from swin_dense.data.discover import read_folder
from swin_dense.data.spec import Instance, Sample
from swin_dense.det.metric import DetectionMetric
from swin_dense.rle import to_rle

STATISTICS = 'mAP mAP_50 mAP_75 mAP_s mAP_m mAP_l AR@1 AR@10 AR@100 AR_s AR_m AR_l'.split()  # noqa: SIM905


def metric(classes, with_masks, **options):
    return DetectionMetric(['bbox', 'segm'][: 1 + with_masks], classes=classes, **options)


def corners(x, y, width, height):
    return x, y, x + width, y + height


def perfect(sample, with_masks=True):
    items = sample.instances
    return Result(
        class_names=[],
        boxes=np.reshape([item.box for item in items], (-1, 4)),
        scores=np.ones(len(items)),
        labels=np.array([item.label for item in items], int),
        rles=[to_rle(item.segmentation, sample.height, sample.width) for item in items] if with_masks else None,
    )


def without_boxes(path, samples, results, ids):
    entries = [e for sample, result in zip(samples, results, strict=True) for e in result.to_coco(sample.id, ids)]
    truth = COCO(path)
    evaluator = COCOeval(truth, truth.loadRes([{key: e[key] for key in e if key != 'bbox'} for e in entries]), 'segm')
    evaluator.evaluate()
    evaluator.accumulate()
    evaluator.summarize()
    return evaluator.stats


@pytest.mark.parametrize('number', range(6))
def test_recorded_statistics(shared, number):
    folder = shared / 'data/coco_eval'
    case = json.loads((folder / 'expected.json').read_text())['cases'][number]
    truth, found = (json.loads((folder / case[key]).read_text()) for key in ('gt', 'results'))
    labels, masks = {item['id']: label for label, item in enumerate(truth['categories'])}, case['iou_type'] == 'segm'
    samples, results = [], []
    for image in sorted(truth['images'], key=lambda image: image['id']):
        size = image['height'], image['width']
        objects = [
            Instance(
                labels[a['category_id']], corners(*a['bbox']), a['area'], bool(a.get('iscrowd')), a.get('segmentation')
            )
            for a in truth['annotations']
            if a['image_id'] == image['id']
        ]
        samples.append(Sample(image['id'], Path(), *size[::-1], objects))
        entries = [entry for entry in found if entry['image_id'] == image['id']]
        rles = [to_rle(entry['segmentation'], *size) for entry in entries] if masks else None
        boxes = map(coco_mask.toBbox, rles) if masks else (entry['bbox'] for entry in entries)
        results.append(
            Result(
                class_names=[],
                boxes=np.reshape([corners(*box) for box in boxes], (-1, 4)),
                scores=np.array([entry['score'] for entry in entries]),
                labels=np.array([labels[entry['category_id']] for entry in entries], int),
                rles=rles,
            )
        )
    metrics = metric(list(map(str, labels)), masks).score(samples, results).metrics
    stats = list(case['stats'].values())
    if masks and 'bbox' in found[0]:
        # These were recorded with each mask sized by its box. mmdet and COCO's server, like us, size it by its pixels.
        stats[3:6] = without_boxes(folder / case['gt'], samples, results, list(labels))[3:6]
    for name, expected in zip(STATISTICS, stats, strict=True):
        assert metrics[f'{case["iou_type"]}_{name}'] == (None if expected == -1 else pytest.approx(expected, abs=1e-12))


def test_equal_to_mmdet_on_pycocotools(tmp_path):
    ours, stock = (work.digest(work.run(None)) for work in (scoring._ours(12), scoring._stock(12, tmp_path)))
    assert ours == pytest.approx(stock, abs=1e-12)
    assert 0.02 < ours[0] < 0.9


def test_perfect_predictions_of_a_subset_score_one_and_none_score_zero(tiny):
    spec = read_folder(tiny['det']['data'])
    samples, scorer = spec.splits['train'][:6], metric(spec.classes, True)
    metrics = scorer.score(samples, [perfect(sample) for sample in samples]).metrics
    assert metrics['bbox_mAP'] == metrics['segm_mAP'] == pytest.approx(1)
    empty = scorer.score(samples, [perfect(sample).above(2) for sample in samples]).metrics
    assert empty == {name: None if value is None else 0 for name, value in metrics.items()} | {
        'score_threshold': 0.3,
        'precision': None,
    }


def test_each_class_gets_its_own_score():
    sample = Sample(0, Path(), 99, 99, [Instance(2, (0, 0, 9, 9), 81), Instance(0, (20, 20, 40, 40), 400)])
    result = perfect(sample, False)
    result.boxes[1] += 50
    scorer = metric(['missed', 'absent', 'found'], False)
    scores = {name: row['bbox_AP'] for name, row in scorer.score([sample], [result]).per_class.items()}
    assert scores == {'missed': 0, 'absent': None, 'found': pytest.approx(1)}


@pytest.mark.parametrize(('cap', 'expected'), [(100, 0.505), (300, 1)])
def test_the_cap_applies_to_every_statistic(cap, expected):
    sample = Sample(1, Path(), 2000, 9, [Instance(0, (10 * i, 0, 10 * i + 9, 9), 81) for i in range(200)])
    metrics = metric(['cell'], False, max_detections=cap).score([sample], [perfect(sample, False)]).metrics
    assert metrics['bbox_mAP'] == metrics['bbox_mAP_50'] == pytest.approx(expected, abs=1e-3)
