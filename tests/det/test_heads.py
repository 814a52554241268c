"""Whole detectors with our heads against the same weights in mmdet's."""

import inspect

import numpy as np
import pytest
import torch
from mmdet.models import FCNMaskHead
from mmdet.testing import demo_mm_inputs

from swin_dense.apis.build import build_model
from swin_dense.benchmark.stock import with_stock_heads
from swin_dense.det import box_heads, task
from swin_dense.det.mask_heads import FastFCNMaskHead
from swin_dense.ops import conv
from tests.helpers import assert_near, randomise
from tests.reduced import reduced_config

NAMES = ['mask_rcnn_swin_t_coco', 'cascade_swin_t_coco', 'htcpp_swin_b_coco', 'atss_swin_t_coco']


@pytest.fixture(autouse=True)
def fast_paths_at_any_size(monkeypatch):
    monkeypatch.setattr(conv, '_FEWEST_PIXELS', 1)
    monkeypatch.setattr(box_heads, '_FEWEST_VALUES', 1)


@torch.no_grad()
def steady(model, seed=0):
    """Random weights with which rounding stays rounding: it neither flips a ReLU nor moves the next stage's boxes."""
    for name, value in randomise(model, seed).named_parameters():
        if name.endswith(('.bn.bias', '.gn.bias')):
            value.copy_(value.sign() * 8)
        elif 'shared_fcs' in name or name.endswith(('fc_reg.weight', 'rpn_reg.weight')):
            value.mul_(0.1)
        elif name.endswith('conv_logits.bias'):
            value.abs_()
    return model


def pair(name):
    config = reduced_config(name)
    if 'atss' in name:  # On a 1x1 map, 32 groups would normalise pairs of values, which magnifies rounding.
        config.model.bbox_head.norm_cfg = dict(type='GN', num_groups=2)
    ours, stock = steady(build_model(config)), build_model(with_stock_heads(config))
    stock.load_state_dict(ours.state_dict())
    assert type(ours.neck[-1] if 'htc' in name else ours.neck).__name__ == 'FastFPN'
    assert not any(type(module).__name__.startswith('Fast') for module in stock.modules())
    return ours, stock


def batch(objects=(3, 0)):
    np.random.seed(0)  # for the stuff maps
    shapes = [(3, 96, 128)] * 2
    return demo_mm_inputs(
        2, shapes, list(objects), num_classes=3, sem_seg_output_strides=1, with_mask=True, with_semantic=True
    )


def predict(model):
    with torch.no_grad():
        return [task.to_result(sample, []) for sample in model.eval().test_step(batch())]


@pytest.mark.parametrize('objects', [(3, 0), (0, 0)])
@pytest.mark.parametrize('name', NAMES)
def test_losses_gradients_and_statistics(name, objects):
    losses = []
    for model in (models := pair(name)):
        torch.manual_seed(0)
        total, terms = model.parse_losses(model(**model.data_preprocessor(batch(objects), True), mode='loss'))
        total.backward()
        losses.append(terms)
    for key, value in losses[1].items():
        assert_near(losses[0][key], value)
    for ours, stock in zip(*(model.parameters() for model in models), strict=True):
        assert (ours.grad - stock.grad).norm() <= 2e-3 * stock.grad.norm() + 1e-6
    for ours, stock in zip(*(model.buffers() for model in models), strict=True):
        assert_near(ours.float(), stock.float())


@pytest.mark.parametrize('name', NAMES)
def test_predictions_agree_and_follow_the_weights(name):
    ours, stock = pair(name)
    predict(ours)
    for model in (ours, stock):
        steady(model, seed=1)
    for found, expected in zip(predict(ours), predict(stock), strict=True):
        assert len(expected.boxes)
        np.testing.assert_allclose(found.boxes, expected.boxes, atol=0.01)
        np.testing.assert_allclose(found.scores, expected.scores, atol=1e-4)
        np.testing.assert_array_equal(found.labels, expected.labels)
        if expected.rles is not None:
            assert (found.masks != expected.masks).sum() <= 1e-3 * expected.masks.sum() > 0


def test_no_detections():
    ours, _ = pair('cascade_swin_t_coco')
    ours.roi_head.test_cfg.score_thr = 1.0
    assert [(len(result.boxes), result.rles) for result in predict(ours)] == [(0, [])] * 2


def test_the_private_method_that_we_override_is_unchanged():
    ours, stock = (
        inspect.signature(head._predict_by_feat_single).parameters for head in (FastFCNMaskHead, FCNMaskHead)
    )
    assert list(ours) == list(stock)
