"""Whole models with our heads against the same weights in mmdet's and mmseg's, on a GPU in float32."""

import numpy as np
import pytest
import torch
from mmdet.testing import demo_mm_inputs

from swin_dense.apis.build import build_model
from swin_dense.benchmark.stock import with_stock_heads
from swin_dense.det import roi_extractor, task
from swin_dense.settings import sections
from tests.det.test_heads import steady
from tests.helpers import assert_near
from tests.reduced import reduced_config
from tests.test_configs import batch as labelled_batch

DETECTORS = ['mask_rcnn_swin_t_coco', 'cascade_swin_t_coco', 'htcpp_swin_b_coco', 'atss_swin_t_coco']


@pytest.fixture(autouse=True)
def quick_under_the_interpreter(device, monkeypatch):
    """Its RoIAlign would take minutes for each model, and test_operators.py covers that."""
    if device == 'cpu':
        monkeypatch.setattr(roi_extractor, 'runs_kernels', lambda maps: False)


def pair(name, device):
    config = reduced_config(name)
    config.model.backbone.attention = 'torch'
    for section in sections(config.model):
        if section.get('type') == 'RandomSampler':
            section['num'] = 20_000  # The two sides draw their lots differently, so both take everything.
        if 'dropout_ratio' in section:
            section['dropout_ratio'] = 0
    if 'atss' in name:  # On a 1x1 map, 32 groups would normalise pairs of values, which magnifies rounding.
        config.model.bbox_head.norm_cfg = dict(type='GN', num_groups=2)
    ours, stock = steady(build_model(config)), build_model(with_stock_heads(config))
    stock.load_state_dict(ours.state_dict())
    return ours.to(device), stock.to(device)


def batch(name, objects=(3, 0)):
    np.random.seed(0)  # for the stuff maps
    torch.manual_seed(0)
    if 'upernet' in name:
        return labelled_batch('mmseg')
    options = dict(num_classes=3, sem_seg_output_strides=1, with_mask=True, with_semantic=True)
    return demo_mm_inputs(2, [(3, 96, 128), (3, 61, 90)], list(objects), **options)


@pytest.mark.parametrize('objects', [(3, 0), (2, 5), (0, 0)])
@pytest.mark.parametrize('name', [*DETECTORS, 'upernet_swin_t_ade20k'])
def test_losses_gradients_and_statistics(device, name, objects):
    losses = []
    for model in (models := pair(name, device)):
        total, terms = model.parse_losses(model(**model.data_preprocessor(batch(name, objects), True), mode='loss'))
        total.backward()
        losses.append(terms)
    assert losses[0].keys() == losses[1].keys()
    for key, value in losses[1].items():
        assert_near(losses[0][key], value)
    for ours, stock in zip(*(model.parameters() for model in models), strict=True):
        assert (ours.grad - stock.grad).norm() <= 2e-3 * stock.grad.norm() + 1e-6
    for ours, stock in zip(*(model.buffers() for model in models), strict=True):
        assert_near(ours.float(), stock.float())


@pytest.mark.parametrize('name', DETECTORS)
@torch.no_grad()
def test_detections(device, name):
    ours, stock = ([task.to_result(x, []) for x in model.eval().test_step(batch(name))] for model in pair(name, device))
    for found, expected in zip(ours, stock, strict=True):
        assert len(expected.boxes)
        np.testing.assert_allclose(found.boxes, expected.boxes, atol=0.01)
        np.testing.assert_allclose(found.scores, expected.scores, atol=1e-4)
        np.testing.assert_array_equal(found.labels, expected.labels)
        if expected.rles is not None:
            assert (found.masks != expected.masks).sum() <= 1e-3 * expected.masks.sum() > 0


@torch.no_grad()
def test_no_detections(device):
    ours, _ = pair('cascade_swin_t_coco', device)
    ours.roi_head.test_cfg.score_thr = 1.0
    results = [task.to_result(x, []) for x in ours.eval().test_step(batch('cascade'))]
    assert [(len(result.boxes), result.rles) for result in results] == [(0, [])] * 2


@torch.no_grad()
def test_label_maps(device):
    ours, stock = (model.eval().test_step(batch('upernet')) for model in pair('upernet_swin_t_ade20k', device))
    for found, expected in zip(ours, stock, strict=True):
        assert (found.pred_sem_seg.data != expected.pred_sem_seg.data).float().mean() < 1e-3
