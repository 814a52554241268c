"""The paths for accelerators without Triton, run on the CPU against mmcv's, mmdet's and our plain code."""

import numpy as np
import pytest
import torch
from mmcv.ops import batched_nms

from swin_dense.fast import choose
from swin_dense.fast.accelerator import masks
from swin_dense.fast.det import assignment, nms
from swin_dense.inference.result import Result
from swin_dense.ops.paste import paste
from swin_dense.rle import encode_crop, text_to_runs
from swin_dense.swin.model import SwinTransformer
from tests.gpu.test_backbone import with_gradients
from tests.gpu.test_heads import batch, pair
from tests.gpu.test_operators import random_boxes
from tests.helpers import assert_near, randomise


@pytest.fixture(autouse=True)
def the_cpu_stands_in(monkeypatch):
    monkeypatch.setitem(choose._REQUIREMENTS, 'accelerator', (lambda x: None, 'a stand-in'))
    monkeypatch.setitem(choose.PATHS, 'Swin blocks', ('accelerator',))


@pytest.mark.parametrize('size', [(19, 26), (64, 32), (3, 1)])
def test_the_backbone(size):
    images, results = torch.randn(2, 3, *size, requires_grad=True), []
    for attention in ('auto', 'torch'):
        model = randomise(SwinTransformer(16, (2, 2), (2, 4), 4, out_indices=(0, 1), attention=attention))
        assert model.choices(images)[0].path == {'auto': 'accelerator', 'torch': 'plain'}[attention]
        torch.manual_seed(0)
        results.append(with_gradients(model(images), [images, *model.parameters()]))
    for ours, plain in zip(*results, strict=True):
        assert_near(ours, plain)


@pytest.mark.parametrize('may_wait', [False, True])
@pytest.mark.parametrize(('groups', 'most'), [(3, 7), (3, 1000), (20, 7), (20, 1000)])
def test_nms_is_mmcvs_or_says_that_it_gave_up(monkeypatch, groups, most, may_wait):
    monkeypatch.setattr(nms, '_LARGEST_MATRIX', 100)
    settings, boxes = dict(type='nms', iou_threshold=0.3), random_boxes(2 * groups * 60, 100).view(2, groups, 60, 4)
    scores = torch.rand(2, groups, 60, generator=torch.Generator().manual_seed(1)) - 0.2
    found = nms.best_after_nms(boxes := boxes + 50, scores, settings, most, may_wait)
    assert found.exact == (may_wait or (groups, most) != (20, 1000))
    for index in range(2 if found.exact else 0):
        real, filled = scores[index] >= 0, found.scores[index] >= 0
        labels = real.nonzero()[:, 0]
        expected, kept = batched_nms(boxes[index][real], scores[index][real], labels, settings)
        assert torch.equal(found.boxes[index][filled], expected[:most, :4])
        assert torch.equal(found.groups[index][filled], labels[kept[:most]])


def test_a_long_chain_of_boxes_is_not_taken_for_settled():
    lefts = torch.arange(60.0)
    boxes = torch.stack([lefts, lefts * 0, lefts + 3, lefts * 0 + 1], 1)[None, None]
    arguments = (boxes, (1 - lefts / 100)[None, None], dict(iou_threshold=0.4), 60)
    assert not nms.best_after_nms(*arguments, may_wait=False).exact
    assert (nms.best_after_nms(*arguments).scores >= 0).sum() == 30


@torch.no_grad()
def test_a_detector_starts_again_when_nms_gives_up(monkeypatch):
    model = pair('mask_rcnn_swin_t_coco', 'cpu')[0].eval()
    expected = model.test_step(batch('mask_rcnn'))[0].pred_instances
    assert not model._may_wait
    monkeypatch.setattr(nms, '_ROUNDS', 1)
    found = model.test_step(batch('mask_rcnn'))[0].pred_instances
    assert model._may_wait and torch.equal(found.bboxes, expected.bboxes) and found.masks == expected.masks


@pytest.mark.parametrize('seed', range(4))
def test_masks_of_several_images_equal_pasted_ones(monkeypatch, seed):
    monkeypatch.setattr(masks, '_MOST_VALUES', 9 * 28 * 90)
    monkeypatch.setattr(masks, '_FEWEST_EDGES', 2**20 * (seed // 2))
    odd = [[-9.0, -9, 190, 190], [5.5, 5, 5.5, 9], [3, 7.2, 30, 7.2], [200, 0, 220, 9], [0, 200, 9, 220], [0, 0, 0, 0]]
    boxes = torch.cat([random_boxes(30, 80, seed), torch.tensor(odd)])
    maps = torch.rand(len(boxes), 28, 28, generator=torch.Generator().manual_seed(seed))
    maps[-6:], maps[0] = 0.9, 0
    maps = maps if seed % 2 else torch.nn.functional.avg_pool2d(maps, 9, 1, 4, count_include_pad=False)
    sizes, wrong = [[(60, 90), (75, 41)][index % 2] for index in range(len(boxes))], 0
    found = masks.paste_and_encode(maps, boxes, 0.5, sizes)
    for rle, mask, box, size in zip(found, maps.numpy(), boxes.tolist(), sizes, strict=True):
        crop, left, top = paste(mask, box, *size)
        ours, theirs = Result(class_names=[], rles=[rle, encode_crop(crop >= 0.5, left, top, *size)]).masks
        wrong += np.sum(ours != theirs)
        assert text_to_runs(rle['counts'])[1:].all()
    assert wrong <= 2


def test_crowded_batches_are_assigned_image_by_image(monkeypatch):
    assigner = pair('mask_rcnn_swin_t_coco', 'cpu')[0].rpn_head.assigner
    objects = assignment.Objects.of([random_boxes(count, 50, count) for count in (4, 0, 9)])
    arguments = (assigner, objects, random_boxes(300, 50).view(3, 100, 4), torch.rand(3, 100) > 0.1)
    expected = assignment.assign(*arguments)
    monkeypatch.setattr(assignment, '_MOST_PAIRS', 1)
    assert torch.equal(assignment.assign(*arguments), expected) and expected.max() > 0
