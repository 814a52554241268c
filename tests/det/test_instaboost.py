import copy

import numpy as np
import pytest
from pycocotools import mask as coco_mask

from swin_dense.det.instaboost import InstaBoost

HEIGHT, WIDTH = 120, 160


def rectangle(channel, x1, y1, x2, y2, rle=False, **extra):
    mask = [[x1, y1, x2, y1, x2, y2, x1, y2]]
    if rle:
        (mask,) = coco_mask.frPyObjects(mask, HEIGHT, WIDTH)
    return dict(bbox=[x1, y1, x2, y2], bbox_label=channel, ignore_flag=0, mask=mask) | extra


def pixels(instance):
    mask = instance['mask']
    rle = mask if isinstance(mask, dict) else coco_mask.merge(coco_mask.frPyObjects(mask, HEIGHT, WIDTH))
    return coco_mask.decode(rle).astype(bool)


def scene(*instances):
    """Each object is painted in the colour channel that its label names."""
    image = np.zeros((HEIGHT, WIDTH, 3), np.uint8)
    for instance in instances:
        x1, y1, x2, y2 = instance['bbox']
        image[y1:y2, x1:x2, instance['bbox_label']] = 255
    return dict(img=image, instances=list(instances))


def jitter(results, seed=0, **options):
    np.random.seed(seed)
    return InstaBoost(**dict(prob=1, color_prob=0) | options)(dict(results))


@pytest.mark.parametrize('rle', [False, True])
@pytest.mark.parametrize('seed', range(8))
def test_masks_and_boxes_follow_the_pixels(rle, seed):
    before = scene(rectangle(0, 0, 10, 70, 90, rle), rectangle(1, 82, 30, 130, 120, rle))
    original = copy.deepcopy(before)
    after = jitter(before, seed, shift=0.25, degrees=15)
    assert before['instances'] == original['instances'] and np.array_equal(before['img'], original['img'])
    assert len(after['instances']) == 2 and not np.logical_and(*map(pixels, after['instances'])).any()
    for old, new in zip(before['instances'], after['instances'], strict=True):
        mask, painted = pixels(new), after['img'][..., new['bbox_label']] > 127
        assert (mask ^ painted).sum() < 0.02 * mask.sum() < (mask ^ pixels(old)).sum()
        rows, columns = np.nonzero(mask)
        assert new['bbox'] == [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]


def test_polygons_stay_polygons_until_they_are_covered():
    behind, front = rectangle(0, 20, 20, 80, 100), rectangle(1, 81, 40, 110, 70)
    after = jitter(scene(behind, front), scale=(1.2, 1.2), shift=0, degrees=0)['instances']
    assert isinstance(after[0]['mask'], dict)
    np.testing.assert_allclose(after[1]['mask'], [[78.1, 37, 112.9, 37, 112.9, 73, 78.1, 73]])


def test_overlapping_objects_move_together():
    table, cup = jitter(scene(rectangle(0, 30, 30, 110, 90), rectangle(1, 30, 30, 50, 50)), shift=0.2)['instances']
    assert table['mask'][0][:2] == cup['mask'][0][:2] != [30, 30]


def test_crowds_bare_boxes_and_what_they_overlap_stay():
    bare = dict(bbox=[100, 60, 140, 100], bbox_label=2, ignore_flag=0)
    crowd = rectangle(0, 10, 10, 60, 60, rle=True, ignore_flag=1)
    before = scene(crowd, rectangle(1, 50, 50, 80, 80), bare, rectangle(1, 5, 100, 5, 100))
    after = jitter(before)
    assert after['instances'] == before['instances'] and np.array_equal(after['img'], before['img'])


def test_hidden_objects_are_removed():
    before = scene(rectangle(0, 40, 30, 100, 90), rectangle(1, 102, 50, 105, 53), rectangle(2, 104, 50, 108, 53))
    before['instances'][2]['ignore_flag'] = 1
    after = jitter(before, scale=(1.5, 1.5), shift=0)
    assert [instance['bbox_label'] for instance in after['instances']] == [0]


def test_the_seed_decides_everything():
    before = scene(rectangle(0, 30, 30, 110, 90))
    first, again, other = (jitter(before, seed, color_prob=1) for seed in (1, 1, 2))
    assert np.array_equal(first['img'], again['img']) and first['instances'] == again['instances'] != other['instances']
    assert jitter(before, prob=0)['img'] is before['img']
    assert jitter(scene())['instances'] == []
