"""Box and mask AP beside mmdet's `CocoMetric`, which is pycocotools. Both start from run-length masks."""

import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
from pycocotools import mask as coco_mask

from swin_dense.benchmark.timing import OURS, Settings, Work, time_in_turn
from swin_dense.data.spec import Instance, Sample
from swin_dense.det.metric import DetectionMetric
from swin_dense.engine.log import quieten_mmengine
from swin_dense.inference.result import Result

_HEIGHT, _WIDTH, _OBJECTS, _DETECTIONS = 480, 640, 7, 100  # about COCO's averages
_CLASSES = [str(label) for label in range(80)]
_STATISTICS = [f'{kind}_mAP{part}' for kind in ('bbox', 'segm') for part in ('', '_50', '_75', '_s', '_m', '_l')]


def evaluation(settings: Settings) -> Iterator[dict]:
    images = settings.images or 5000
    work = {OURS: partial(_ours, images), 'stock': partial(_stock, images, settings.scratch)}

    def agreement(ours: list, stock: list) -> str:
        return f'largest difference {np.abs(np.subtract(ours, stock)).max():.0e}'

    title = f'Box and mask AP, {images} images of {_DETECTIONS} detections'
    yield time_in_turn(title, work, 1, agreement, warm_up=False)


def _scenes(images: int) -> tuple[list[Sample], list[Result]]:
    """Elliptical objects, and detections scattered around them, some with another class."""
    rng, turn = np.random.default_rng(0), np.linspace(0, 2 * np.pi, 16, endpoint=False)

    def shapes(centres: np.ndarray, radii: np.ndarray) -> tuple[np.ndarray, list[list[float]]]:
        outlines = centres[:, None] + radii[:, None] * np.stack([np.cos(turn), np.sin(turn)], 1)
        return np.hstack([centres - radii, centres + radii]), outlines.reshape(len(centres), -1).tolist()

    samples, results = [], []
    for number in range(images):
        centres, radii = rng.uniform(110, 370, (_OBJECTS, 2)), np.exp(rng.uniform(2, 4.6, (_OBJECTS, 2)))
        labels = rng.choice(rng.integers(len(_CLASSES), size=3), _OBJECTS)
        objects = [
            Instance(int(label), tuple(box.tolist()), float(np.pi * radius.prod()), segmentation=[outline])
            for label, radius, box, outline in zip(labels, radii, *shapes(centres, radii), strict=True)
        ]
        samples.append(Sample(number + 1, Path(), _WIDTH, _HEIGHT, objects))
        near, error = rng.integers(_OBJECTS, size=_DETECTIONS), rng.uniform(0.02, 0.6, (_DETECTIONS, 1))
        boxes, outlines = shapes(centres[near] + error * radii[near] * rng.normal(size=(_DETECTIONS, 2)), radii[near])
        rles = [rle | {'counts': rle['counts'].decode()} for rle in coco_mask.frPyObjects(outlines, _HEIGHT, _WIDTH)]
        guesses = np.where(rng.random(_DETECTIONS) < 0.7, labels[near], rng.integers(len(_CLASSES), size=_DETECTIONS))
        scores = (rng.random(_DETECTIONS) * (1 - error[:, 0])).astype(np.float32)
        results.append(
            Result(class_names=_CLASSES, boxes=boxes.astype(np.float32), scores=scores, labels=guesses, rles=rles)
        )
    return samples, results


def _ours(images: int) -> Work:
    samples, results = _scenes(images)
    metric = DetectionMetric(['bbox', 'segm'], classes=_CLASSES)
    return Work(
        lambda _: metric.score(samples, results), digest=lambda found: [found.metrics[key] for key in _STATISTICS]
    )


def _stock(images: int, scratch: Path) -> Work:
    from mmdet.evaluation.metrics import coco_metric

    quieten_mmengine()
    samples, results = _scenes(images)
    truth = DetectionMetric(['bbox', 'segm'], classes=_CLASSES).ground_truth(samples)
    (scratch / 'truth.json').write_text(json.dumps(truth | {'info': {}}))
    metric = coco_metric.CocoMetric(str(scratch / 'truth.json'), ['bbox', 'segm'], proposal_nums=(1, 10, 100))
    metric.dataset_meta = {'classes': _CLASSES}
    coco_metric.round = lambda value, digits: value  # It would report three digits, too few to compare.
    predictions: list[tuple[dict, dict]] = [
        ({}, dict(img_id=sample.id, bboxes=found.boxes, scores=found.scores, labels=found.labels, masks=found.rles))
        for sample, found in zip(samples, results, strict=True)
    ]
    return Work(lambda _: metric.compute_metrics(predictions), digest=lambda found: [found[key] for key in _STATISTICS])
