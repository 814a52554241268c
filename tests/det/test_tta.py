from functools import cache

import numpy as np
import pytest
import torch
from mmcv.transforms import Compose
from mmdet.datasets.transforms import PackDetInputs, RandomFlip, Resize
from mmengine.dataset import pseudo_collate
from pycocotools import mask as coco_mask

from swin_dense.apis.build import build_model
from swin_dense.det.tta import DetectionTTA
from tests.reduced import reduced_config

WITH_MASKS = ['mask_rcnn_swin_t_coco', 'cascade_swin_t_coco', 'htcpp_swin_b_coco']
ALL = [*WITH_MASKS, 'atss_swin_t_coco', 'sparse_rcnn_swin_t_coco']
IMAGE = np.random.default_rng(0).integers(256, size=(50, 70, 3), dtype=np.uint8)


@cache
def detector(name, score_threshold=0.001):
    config = reduced_config(name)
    config.model.test_cfg.get('rcnn', config.model.test_cfg).score_thr = score_threshold
    torch.manual_seed(0)
    model = build_model(config).eval()
    # The default initialisation gives masks that are nearly flat.
    for key, weight in model.named_parameters():
        if 'mask_head' in key:
            torch.nn.init.kaiming_normal_(weight) if weight.ndim > 1 else torch.nn.init.zeros_(weight)
    return model


def view(image=IMAGE, side=100, flip=False):
    pipeline = Compose([Resize((side, side), keep_ratio=True), RandomFlip(float(flip)), PackDetInputs()])
    return pipeline(dict(img=np.ascontiguousarray(image), ori_shape=image.shape[:2]))


@torch.no_grad()
def plain(model, one_view):
    return model.test_step(pseudo_collate([one_view]))[0].pred_instances


@torch.no_grad()
def merged(model, *images):
    batch = pseudo_collate([{key: [one[key] for one in views] for key in views[0]} for views in images])
    return [sample.pred_instances for sample in DetectionTTA(model).test_step(batch)]


def dense(masks):
    return np.stack([coco_mask.decode(mask) if isinstance(mask, dict) else np.asarray(mask) for mask in masks]) > 0


@pytest.mark.parametrize('name', ALL)
def test_one_view_is_the_plain_test(name):
    expected, (actual,) = plain(detector(name), view()), merged(detector(name), [view()])
    assert len(expected) and set(actual.keys()) == set(expected.keys())
    for key in ('bboxes', 'scores', 'labels'):
        assert torch.equal(actual[key], expected[key])
    if name in WITH_MASKS:
        assert dense(expected.masks).any() and np.array_equal(dense(actual.masks), dense(expected.masks))


@pytest.mark.parametrize('name', ALL)
def test_a_flipped_view_is_the_mirrored_test_of_the_mirrored_image(name):
    expected = plain(detector(name), view(IMAGE[:, ::-1], side=70))
    (actual,) = merged(detector(name), [view(side=70, flip=True)])
    x1, y1, x2, y2 = expected.bboxes.T
    torch.testing.assert_close(actual.bboxes, torch.stack([70 - x2, y1, 70 - x1, y2], 1), atol=1e-3, rtol=0)
    if name in WITH_MASKS:
        assert (dense(actual.masks) != dense(expected.masks)[..., ::-1]).sum() <= 2


@pytest.mark.parametrize('name', ALL)
def test_the_order_of_views_does_not_matter_and_each_counts(name):
    def views():
        return [view(side=100), view(side=140, flip=True), view(side=80)]

    (forward,), (backward,) = merged(detector(name), views()), merged(detector(name), views()[::-1])
    torch.testing.assert_close(forward.bboxes, backward.bboxes, atol=1e-3, rtol=0)
    alone = [merged(detector(name), [one])[0] for one in views()]
    assert forward.scores[0] == max(result.scores.max() for result in alone)
    assert len(forward) == 12 and not any(torch.equal(forward.scores, result.scores) for result in alone)
    if name in WITH_MASKS:
        assert (dense(forward.masks) != dense(backward.masks)).sum() <= 2


@pytest.mark.parametrize('name', ['cascade_swin_t_coco', 'atss_swin_t_coco'])
def test_images_of_a_batch_stay_apart(name):
    images = IMAGE, IMAGE[::-1]
    together = merged(detector(name), *([view(image), view(image, flip=True)] for image in images))
    for image, actual in zip(images, together, strict=True):
        (expected,) = merged(detector(name), [view(image), view(image, flip=True)])
        torch.testing.assert_close(actual.bboxes, expected.bboxes, atol=1e-3, rtol=0)


@pytest.mark.parametrize('name', ALL[:4])
def test_no_detections(name):
    (result,) = merged(detector(name, score_threshold=1), [view(), view(flip=True)])
    assert len(result) == 0 and ('masks' in result) == (name in WITH_MASKS)
