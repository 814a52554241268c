"""COCO's average precision and recall for boxes and masks, on hotcoco."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import hotcoco
import numpy as np
from mmdet.datasets.api_wrappers import COCO
from mmdet.evaluation import CocoMetric
from mmengine.registry import METRICS
from pycocotools.mask import area

from swin_dense.data.images import image_size
from swin_dense.data.spec import Instance, Sample
from swin_dense.det.analysis import analyse, image_rows, weakest_class
from swin_dense.det.matching import Matches, as_xywh
from swin_dense.det.task import to_result
from swin_dense.engine.metric import Metric, Scores
from swin_dense.errors import UserError, logger
from swin_dense.inference.result import Result
from swin_dense.report.advice import NEXT_TO_NOTHING, SMALL_OBJECT, Miss
from swin_dense.report.content import Advice, Example, Suspect
from swin_dense.report.draw import close_up, draw_instances
from swin_dense.rle import to_rle

COCO_MAX_DETECTIONS = 100
_SIZE_BANDS = {'_s': 1, '_m': 2, '_l': 3}
_AP_NAMES = {'box AP': 'bbox_AP', 'mask AP': 'segm_AP'}


@METRICS.register_module()
class DetectionMetric(Metric):
    """Scores exactly the images that it is given, by label, so ids and their order in a file cannot mislead it.

    `metric` is 'bbox', 'segm' or both. By default masks are scored where they are both predicted and labelled.
    """

    def __init__(
        self, metric: str | Sequence[str] | None = None, max_detections: int = COCO_MAX_DETECTIONS, **options: Any
    ) -> None:
        super().__init__(**options)
        self.kinds, self.max_detections = [metric] if isinstance(metric, str) else list(metric or ()), max_detections
        if not set(self.kinds) <= {'bbox', 'segm'}:
            raise UserError(f"DetectionMetric scores 'bbox' and 'segm', not {metric!r}. Use CocoMetric for others.")
        self.with_masks = 'segm' in self.kinds

    def take(self, index: int, prediction: Any) -> Result | None:
        return to_result(prediction, self.classes) if 'pred_instances' in prediction else None

    def sample_from(self, index: int, info: dict[str, Any]) -> Sample:
        sample = super().sample_from(index, info)
        if not sample.width:
            sample.width, sample.height = image_size(sample.path)
        for item in info.get('instances', []):
            x1, y1, x2, y2 = box = item['bbox']
            mask = to_rle(item['mask'], sample.height, sample.width) if item.get('mask') else None
            size = float(area(mask)) if mask else (x2 - x1) * (y2 - y1)
            sample.instances.append(Instance(item['bbox_label'], box, size, bool(item.get('ignore_flag')), mask))
        return sample

    def check(self, others: Sequence[Any]) -> None:
        samples = getattr(self.dataset, 'samples', [])
        for other in [other for other in others if type(other) is CocoMetric]:
            self._prepare_stock(other, samples)
        counts = [sum(not item.crowd for item in sample.instances) for sample in samples]
        if crowded := sum(count > self.max_detections for count in counts):
            logger.warning(
                f'{crowded} validation images hold more than {self.max_detections} objects (up to {max(counts)}), but '
                f'only that many detections are kept and scored. Raise that with --max-detections {2 * max(counts)}.'
            )

    def _prepare_stock(self, stock: Any, samples: Sequence[Sample]) -> None:
        """Give mmdet's metric the folder's annotations, with their own ids and areas, or check those that it has."""
        if self.max_detections > COCO_MAX_DETECTIONS:
            logger.warning("CocoMetric's mAP counts 100 detections in an image. DetectionMetric counts them all.")
        if stock._coco_api is not None:
            images = {self.dataset.get_data_info(index).get('img_id') for index in range(len(self.dataset))}
            if not images <= stock._coco_api.imgs.keys():
                raise UserError("The evaluator's ann_file lacks images of the data set. Give both the same file.")
        elif samples:
            self.with_masks, ids = 'segm' in stock.metrics, self.dataset.spec.category_ids
            stock.img_ids, stock.cat_ids = (
                [sample.id for sample in samples],
                ids or list(range(1, len(self.classes) + 1)),
            )
            stock._coco_api = COCO()
            stock._coco_api.dataset = self.ground_truth(samples, stock.img_ids, stock.cat_ids) | {'info': {}}
            stock._coco_api.createIndex()

    def score(self, samples: Sequence[Sample], records: Sequence[Result]) -> Scores:
        labelled = any(item.segmentation for sample in samples for item in sample.instances)
        self.with_masks = labelled and any(record.rles is not None for record in records)
        kinds = self.kinds or ['bbox', 'segm'][: 1 + self.with_masks]
        self.with_masks &= 'segm' in kinds
        truth = hotcoco.COCO(self.ground_truth(samples))
        counts = np.bincount(
            [item.label for sample in samples for item in sample.instances if not item.crowd],
            minlength=len(self.classes),
        )
        scores = Scores({}, {name: {'objects': int(count)} for name, count in zip(self.classes, counts, strict=True)})
        for kind in kinds:
            if kind == 'segm' and not self.with_masks:
                raise UserError("The evaluator's metric 'segm' needs a model that predicts masks, and labelled masks.")
            evaluator = hotcoco.COCOeval(truth, _detections(truth, records, kind), kind)
            evaluator.params.max_dets = sorted({1, 10, self.max_detections})
            evaluator.evaluate()
            evaluator.accumulate()
            assert evaluator.eval
            self._summarise(scores, kind, evaluator.eval, evaluator.params.max_dets)
        self.matches = Matches(samples, records, len(self.classes))
        analyse(scores, self.matches, self.classes)
        return scores

    def ground_truth(
        self, samples: Sequence[Sample], image_ids: Sequence[int] = (), category_ids: Sequence[int] = ()
    ) -> dict[str, Any]:
        """A COCO file's content. Images and classes are numbered from 1 unless their ids are given."""
        images = dict(zip(image_ids or range(1, len(samples) + 1), samples, strict=True))
        ids = category_ids or range(1, len(self.classes) + 1)
        annotations: list[dict[str, Any]] = []
        for image_id, sample in images.items():
            for item in sample.instances:
                x1, y1, x2, y2 = item.box
                entry = dict(id=len(annotations) + 1, image_id=image_id, category_id=ids[item.label], area=item.area)
                annotations.append(entry | dict(bbox=[x1, y1, x2 - x1, y2 - y1], iscrowd=int(item.crowd)))
                if self.with_masks:
                    annotations[-1]['segmentation'] = item.segmentation or to_rle([], sample.height, sample.width)
        return {
            'images': [dict(id=i, width=s.width, height=s.height, file_name='') for i, s in images.items()],
            'categories': [dict(id=number, name=name) for number, name in zip(ids, self.classes, strict=True)],
            'annotations': annotations,
        }

    def _summarise(self, scores: Scores, kind: str, results: dict[str, Any], caps: list[int]) -> None:
        """pycocotools' own summary assumes a cap of 100, and writes -1 where there is no ground truth."""
        cap = caps.index(self.max_detections)
        precision = np.asarray(results['precision'])[..., cap]  # IoU, recall, class, size band
        recall = np.asarray(results['recall'])  # IoU, class, size band, cap
        parts = {'mAP': precision[..., 0], 'mAP_50': precision[0, ..., 0], 'mAP_75': precision[5, ..., 0]}
        parts |= {f'mAP{name}': precision[..., band] for name, band in _SIZE_BANDS.items()}
        parts |= {f'AR@{limit}': recall[..., 0, index] for index, limit in enumerate(caps[: cap + 1])}
        parts |= {f'AR{name}': recall[..., band, cap] for name, band in _SIZE_BANDS.items()}
        scores.metrics |= {f'{kind}_{name}': _mean(part) for name, part in parts.items()}
        for label, name in enumerate(self.classes):
            curves = precision[:, :, label, 0]
            scores.per_class[name] |= {f'{kind}_AP': _mean(curves), f'{kind}_AP50': _mean(curves[0])}
            if kind == 'bbox' and curves[0, 0] >= 0:
                scores.precision_recall[name] = curves[0].tolist()

    def misses(self, zooms: Sequence[float]) -> list[Miss]:
        misses = {}
        predicted = np.bincount(np.concatenate([r.labels for r in self.records]), minlength=len(self.classes))
        for label, name in enumerate(self.classes):
            row = self.scores.per_class[name]
            scores = {word: 100 * ap for word, key in _AP_NAMES.items() if (ap := row.get(key)) is not None}
            if scores and min(scores.values()) < NEXT_TO_NOTHING:
                outcome = ', '.join(f'{word} {score:.1f}' for word, score in scores.items())
                misses[label] = Miss(name, outcome if predicted[label] else 'never predicted', least_size=SMALL_OBJECT)
        sides = defaultdict(list)
        for sample, record, zoom in zip(self.samples, self.records, zooms, strict=True) if misses else ():
            objects = [item for item in sample.instances if not item.crowd]
            # Weak detections fill any cap, so it matters only where the objects need much of it.
            is_cut = len(record.scores) >= self.max_detections and 2 * len(objects) > self.max_detections
            for item in (item for item in objects if item.label in misses):
                x1, y1, x2, y2 = item.box
                sides[item.label].append(zoom * abs((x2 - x1) * (y2 - y1)) ** 0.5)
                misses[item.label].crowd = max(misses[item.label].crowd, is_cut * len(objects))
        return [replace(miss, size=float(np.median(sides[label]))) for label, miss in misses.items()]

    @property
    def threshold(self) -> float:
        assert self.scores.analysis
        return self.scores.analysis.threshold

    def weakest(self) -> Advice | None:
        return weakest_class(self.scores)

    def image_rows(self) -> list[dict[str, Any]]:
        return image_rows(self.matches, self.threshold, self.classes)

    def errors(self, row: dict[str, Any]) -> tuple[float, str]:
        return row['missed'] + row['false'], '{found} of {objects} found, {false} false'.format(**row)

    def draw_suspect(self, suspect: Suspect, image: np.ndarray) -> Example:
        sample, names = self.samples[suspect.image], self.classes
        part, move = close_up(image, suspect.box)
        boxes = move([item.box for item in sample.instances])
        seen = np.flatnonzero(((boxes[:, 2:] > 0) & (boxes[:, :2] < part.shape[1::-1])).all(1))
        truth = draw_instances(part, boxes[seen], [sample.instances[index].label for index in seen], names)
        found = draw_instances(part, move([suspect.box]), [suspect.label], names, [suspect.score])
        labelled = 'no label' if suspect.labelled is None else f'labelled {names[suspect.labelled]}'
        words = f'{suspect.kind}? Found {names[suspect.label]} at {suspect.score:.2f}, {labelled}'
        return Example(f'{sample.path.name}: {words}', truth, found)

    def draw(self, sample: Sample, record: Result, image: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        items = sample.instances
        boxes, labels = np.reshape([item.box for item in items], (-1, 4)), np.array([item.label for item in items], int)
        rles = [to_rle(item.segmentation or [], *image.shape[:2]) for item in items] if self.with_masks else None
        truth = draw_instances(image, boxes, labels, self.classes, rles=rles)
        return truth, replace(record, image=image).draw(self.threshold)


def _detections(truth: hotcoco.COCO, results: Sequence[Result], kind: str) -> hotcoco.COCO:
    images = np.repeat(np.arange(1, len(results) + 1), [len(result.scores) for result in results])
    boxes, scores, labels = (
        np.concatenate([getattr(r, name) for r in results]) for name in ('boxes', 'scores', 'labels')
    )
    if kind == 'bbox':
        return truth.load_res(np.column_stack([images, as_xywh(boxes), scores, labels + 1]))
    # Without a box, a detection's size band follows from its mask, as in mmdet and on COCO's server.
    rles = [rle for result in results for rle in result.rles or ()]
    rows = zip(images.tolist(), (labels + 1).tolist(), scores.tolist(), rles, strict=True)
    return truth.load_res([dict(image_id=i, category_id=c, score=s, segmentation=rle) for i, c, s, rle in rows])


def _mean(values: np.ndarray) -> float | None:
    known = values[values >= 0]
    return float(known.mean()) if known.size else None
