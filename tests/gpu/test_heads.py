"""Whole models with our heads against the same weights in mmdet's and mmseg's, on a GPU in float32."""

import numpy as np
import pytest
import torch
from mmdet.testing import demo_mm_inputs

from swin_dense.config.tree import sections
from swin_dense.det import task
from swin_dense.fast.choose import PATHS, SWITCH
from tests.reduced import reduced_config
from tests.test_configs import batch as labelled_batch
from tests.twins import assert_same_detections, assert_same_training, twins

DETECTORS = ['mask_rcnn_swin_t_coco', 'cascade_swin_t_coco', 'htcpp_swin_b_coco', 'atss_swin_t_coco']


@pytest.fixture(autouse=True, params=['1', '0'], ids=['kernels', 'no kernels'])
def paths(request, device, monkeypatch):
    """The interpreter's RoIAlign would take minutes for each model, and test_operators.py covers that."""
    monkeypatch.setenv(SWITCH, request.param)
    if device == 'cpu' and request.param == '0':
        pytest.skip('needs a GPU')
    if device == 'cpu':
        monkeypatch.setitem(PATHS, 'RoIAlign', ('cpu',))


def pair(name, device):
    config = reduced_config(name)
    config.model.backbone.attention = 'torch' if device == 'cpu' else 'auto'
    for section in sections(config.model):
        if section.get('type') == 'RandomSampler':
            section['num'] = 20_000  # The two sides use other random numbers, so both take everything.
        if 'dropout_ratio' in section:
            section['dropout_ratio'] = 0
    return [model.to(device) for model in twins(config)]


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
    assert_same_training(*pair(name, device), lambda: batch(name, objects))


@pytest.mark.parametrize('name', DETECTORS)
@torch.no_grad()
def test_detections(device, name):
    ours, stock = ([task.to_result(x, []) for x in model.eval().test_step(batch(name))] for model in pair(name, device))
    assert_same_detections(ours, stock)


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
        assert (found.pred_sem_seg.data != expected.pred_sem_seg.data.cpu()).float().mean() < 1e-3
