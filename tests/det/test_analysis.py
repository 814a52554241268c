import json
from collections import Counter
from pathlib import Path

import hotcoco
import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from swin_dense import Result
from swin_dense.data.spec import Instance, Sample
from swin_dense.det import matching
from swin_dense.det.metric import DetectionMetric
from swin_dense.det.threshold import best_cut

RECORDED = {
    'coco': ('instances_val2014_100.json', 'instances_val2014_fakebbox100_results.json'),
    **{name: (f'{name}_gt.json', f'{name}_results.json') for name in ('crowd', 'polygons', 'visdrone')},
}
TIDE = dict(wrong_class='Cls', poor_box='Loc', class_and_box='Both', duplicate='Dupe', background='Bkg', miss='Miss')


def corners(x, y, width, height):
    return x, y, x + width, y + height


def scored(truth, found):
    """Our metric, after it has scored the content of two COCO files."""
    labels = {item['id']: label for label, item in enumerate(sorted(truth['categories'], key=lambda item: item['id']))}
    metric = DetectionMetric(classes=list(map(str, labels)))
    for image in sorted(image['id'] for image in truth['images']):
        objects, entries = ([x for x in part if x['image_id'] == image] for part in (truth['annotations'], found))
        items = [Instance(labels[x['category_id']], corners(*x['bbox']), 1, bool(x.get('iscrowd'))) for x in objects]
        metric.samples.append(Sample(image, Path(), 999, 999, items))
        boxes, scores = np.reshape([corners(*x['bbox']) for x in entries], (-1, 4)), [x['score'] for x in entries]
        classes = np.array([labels[x['category_id']] for x in entries], int)
        metric.records.append(Result(class_names=[], boxes=boxes, scores=np.array(scores), labels=classes))
    metric.scores = metric.score(metric.samples, metric.records)
    return metric


def files(objects, detections, classes=3, images=1):
    """From rows of (image, class, box, iscrowd) and of (image, class, box, score)."""
    annotations = [
        dict(id=number, image_id=image, category_id=label, bbox=list(box), area=1, iscrowd=crowd)
        for number, (image, label, box, crowd) in enumerate(objects, 1)
    ]
    truth = {
        'images': [dict(id=image, width=999, height=999, file_name='') for image in range(images)],
        'categories': [dict(id=label, name=str(label)) for label in range(classes)],
    }
    found = [dict(image_id=i, category_id=label, bbox=list(box), score=score) for i, label, box, score in detections]
    return truth | {'annotations': annotations, 'info': {}}, found


def jumble(seed, crowds=0.1, grid=True):
    """Heaps of boxes with tied scores and overlaps. Some images and one class have no objects."""
    rng = np.random.default_rng(seed)

    def box():
        values = np.concatenate([rng.uniform(0, 5, 2), rng.uniform(3, 7, 2)])
        return (values.round() if grid else values).tolist()

    objects = [(int(rng.integers(9)), int(rng.integers(3)), box(), int(rng.random() < crowds)) for _ in range(60)]
    scores = rng.random(200).round(1 if grid else 6).tolist()
    return files(objects, [(int(rng.integers(1, 12)), int(rng.integers(4)), box(), x) for x in scores], 4, 12)


@pytest.fixture(params=[*RECORDED, 0, 1, 2])
def case(request):
    if request.param not in RECORDED:
        return jumble(request.param)
    folder = request.getfixturevalue('shared') / 'data/coco_eval'
    return [json.loads((folder / name).read_bytes()) for name in RECORDED[request.param]]


def pycocotools_matches(truth, found, **settings):
    """Rows of (class, score, hit, image, own id) for the detections that count, and the objects' rows by id."""
    coco = COCO()
    coco.dataset = {'info': {}} | json.loads(json.dumps(truth))
    coco.createIndex()
    evaluator = COCOeval(coco, coco.loadRes(json.loads(json.dumps(found))), 'bbox')
    vars(evaluator.params).update(iouThrs=[0.5], areaRng=[[0, 1e10]], maxDets=[1000], **settings)
    evaluator.evaluate()
    return [
        (part['category_id'], score, int(match), part['image_id'], number)
        for part in filter(None, evaluator.evalImgs)
        for score, match, number, ignored in zip(
            part['dtScores'], part['dtMatches'][0], part['dtIds'], part['dtIgnore'][0], strict=True
        )
        if not ignored
    ]


def with_fresh_ids(truth):
    """pycocotools takes a match with the object of id 0 for no match."""
    return truth | {'annotations': [item | {'id': number} for number, item in enumerate(truth['annotations'], 1)]}


def test_precision_recall_and_the_best_threshold_follow_from_pycocotools_matches(case, monkeypatch):
    monkeypatch.setattr(matching, '_BLOCK', 7)
    metric, truth = scored(*case), with_fresh_ids(case[0])
    rows, analysis = np.array(pycocotools_matches(truth, case[1])), metric.scores.analysis
    objects = np.array([x['category_id'] for x in truth['annotations'] if not x.get('iscrowd')])

    def rates(threshold, ids):
        hits = rows[np.isin(rows[:, 0], ids) & (rows[:, 1] >= threshold), 2] > 0
        with np.errstate(invalid='ignore'):
            return hits.sum() / np.array([len(hits), count := np.isin(objects, ids).sum(), (len(hits) + count) / 2])

    everything = list(map(int, metric.classes))
    for row, ids in enumerate([*([number] for number in everything), everything]):
        ours = np.transpose([values[row, ::5] for values in analysis.curves.values()])
        np.testing.assert_allclose(ours, [rates(threshold, ids) for threshold in analysis.thresholds[::5]])
        figures = [*metric.scores.per_class.values(), metric.scores.metrics][row]
        ours = np.array([figures[key] for key in ('precision', 'recall', 'F1')], float)
        np.testing.assert_allclose(ours, rates(analysis.threshold, ids))
        if (best := figures.get('best_threshold', analysis.threshold)) is not None:
            assert rates(best, ids)[2] == max(rates(score, ids)[2] for score in rows[np.isin(rows[:, 0], ids), 1])

    kept = rows[rows[:, 1] >= analysis.threshold]
    for sample, row in zip(metric.samples, metric.image_rows(), strict=True):
        hits = kept[kept[:, 3] == sample.id, 2] > 0
        assert (row['found'], row['false'], row['missed']) == (hits.sum(), (~hits).sum(), row['objects'] - hits.sum())
        assert set(filter(None, row['false_classes'].split(', '))) == {
            str(int(number)) for number in kept[kept[:, 3] == sample.id, 0][~hits]
        }


def test_the_confusion_matrix_follows_from_pycocotools_matches(case):
    """It matches by class, and then what is left over without regard to class."""
    metric, truth = scored(*case), with_fresh_ids(case[0])
    found = [x for x in case[1] if x['score'] >= metric.threshold]
    classes = {x['id']: x['category_id'] for x in truth['annotations'] if not x.get('iscrowd')}
    rows = pycocotools_matches(truth, found)
    expected = Counter((classes.pop(match), label) for label, _, match, *_ in rows if match)
    if left := [found[number - 1] for number in sorted(row[4] for row in rows if not row[2])]:
        # With one class for all, pycocotools keeps the order of the files where scores or overlaps tie.
        rest = [x | {'category_id': 1} for x in truth['annotations'] if x['id'] in classes]
        rest = truth | {'annotations': rest, 'categories': [{'id': 1}]}
        rows = pycocotools_matches(rest, [x | {'category_id': 1} for x in left])
        expected.update((classes.pop(match, None), left[number - 1]['category_id']) for _, _, match, _, number in rows)
    expected.update((label, None) for label in classes.values())
    counts, ids = metric.scores.confusion.counts, [*map(int, metric.classes), None]
    assert {(ids[i], ids[j]): counts[i, j] for i, j in np.argwhere(counts)} == expected


@pytest.mark.parametrize('seed', range(3))
def test_the_ap_lost_is_that_of_hotcocos_tide(seed):
    truth, found = jumble(seed, crowds=0, grid=False)
    coco = hotcoco.COCO(truth)
    evaluator = hotcoco.COCOeval(coco, coco.load_res(found), 'bbox')
    evaluator.evaluate()
    expected, lost = evaluator.tide_errors()['delta_ap'], scored(truth, found).scores.analysis.ap_lost
    assert lost == pytest.approx({ours: expected[theirs] for ours, theirs in TIDE.items()})
    assert sum(value > 0 for value in lost.values()) >= 4


@pytest.mark.parametrize(
    ('label', 'box', 'cause', 'suspect'),
    [
        (1, (100, 0, 20, 20), 'wrong_class', ('wrong class', 1, 0)),
        (0, (110, 0, 20, 20), 'poor_box', ('poor box', 0, 0)),
        (0, (1, 0, 20, 20), 'duplicate', None),
        (0, (500, 0, 20, 20), 'background', ('missing label', 0, None)),
        (0, (210, 0, 20, 20), 'class_and_box', None),
    ],
)
def test_one_sure_error_is_named_as_the_cause(label, box, cause, suspect):
    places = [(0, 0), (0, 100), (1, 200), (1, 300), (1, 400)]
    objects = [(0, number, (x, 0, 20, 20), 0) for number, x in places]
    found = [
        (0, number, (x, 0, 20, 20), 0.6 + 0.3 * (x == 0)) for number, x in places if x != 100 or abs(box[0] - x) > 10
    ]
    metric = scored(*files(objects, [*found, (0, label, box, 0.8)]))
    lost = metric.scores.analysis.ap_lost_by_class['0']
    assert max(lost, key=lost.get) == cause
    assert [(x.kind, x.label, x.labelled) for x in metric.scores.analysis.suspects] == [suspect] * bool(suspect)
    advice = metric.weakest()
    assert advice.summary.startswith('Weakest class: 0 ') and f'{100 * lost[cause]:.1f} to ' in str(advice)
    assert ('1 taken for 1' in advice.findings[0]) == (cause == 'wrong_class')


def test_a_model_that_finds_nothing_and_images_that_hold_nothing():
    thing = (0, 1, (0, 0, 9, 9), 0)
    blind, empty, neither = (scored(*files(*rows)) for rows in (([thing], []), ([], [(*thing[:3], 0.9)]), ([], [])))
    keys = ('score_threshold', 'precision', 'recall', 'F1')
    assert [[metric.scores.metrics[key] for key in keys] for metric in (blind, empty, neither)] == [
        [0.3, None, 0, 0],
        [0.3, 0, None, 0],
        [0.3, None, None, None],
    ]
    assert blind.scores.analysis.ap_lost == dict.fromkeys(TIDE, 0) | {'miss': 1}
    assert '100.0 to misses' in str(blind.weakest())
    assert empty.weakest() is neither.weakest() is None


def test_detections_past_the_cap_of_ap_count_for_the_threshold():
    """An image that is predicted in tiles keeps them all, so a threshold for its first 100 would drop the rest."""
    boxes = [(10 * number, 0, 9, 9) for number in range(300)]
    found = [(0, 0, box, 0.9 - number / 1000) for number, box in enumerate(boxes)]
    metric = scored(*files([(0, 0, box, 0) for box in boxes], [*found, (0, 0, (0, 50, 9, 9), 0.2)]))
    assert (metric.threshold, metric.scores.metrics['F1']) == (0.4, 1)


def test_a_threshold_parts_the_closest_scores_and_no_equal_ones():
    high = np.float32(0.7)
    scores = np.array([high, np.nextafter(high, np.float32(0))])
    assert (scores >= best_cut(scores, np.array([True, False]), 1)).tolist() == [True, False]
    tied = np.float32([0.9, 0.5, 0.5, 0.5, 0.5])
    assert best_cut(tied, np.array([True, True, False, False, False]), 2) == 0.7
