"""Whole detectors with our heads against the same weights in mmdet's."""

import inspect

import numpy as np
import pytest
import torch
from mmdet.models import FCNMaskHead
from mmdet.testing import demo_mm_inputs

from swin_dense.det import task
from swin_dense.fast import conv
from swin_dense.fast.det import box_heads
from swin_dense.fast.det.mask_heads import FastFCNMaskHead
from tests.reduced import reduced_config
from tests.twins import assert_same_detections, assert_same_training, steady, twins

NAMES = ['mask_rcnn_swin_t_coco', 'cascade_swin_t_coco', 'htcpp_swin_b_coco', 'atss_swin_t_coco']


@pytest.fixture(autouse=True)
def fast_paths_at_any_size(monkeypatch):
    monkeypatch.setattr(conv, '_FEWEST_PIXELS', 1)
    monkeypatch.setattr('swin_dense.fast.cpu.conv._FEWEST_PIXELS', 1)
    monkeypatch.setattr(box_heads, '_FEWEST_VALUES', 1)


def pair(name):
    return twins(reduced_config(name))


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
    assert_same_training(*pair(name), lambda: batch(objects))


@pytest.mark.parametrize('name', NAMES)
def test_predictions_agree_and_follow_the_weights(name):
    ours, stock = pair(name)
    predict(ours)
    for model in (ours, stock):
        steady(model, seed=1)
    assert_same_detections(predict(ours), predict(stock))


def test_no_detections():
    ours, _ = pair('cascade_swin_t_coco')
    ours.roi_head.test_cfg.score_thr = 1.0
    assert [(len(result.boxes), result.rles) for result in predict(ours)] == [(0, [])] * 2


def test_the_private_method_that_we_override_is_unchanged():
    ours, stock = (
        inspect.signature(head._predict_by_feat_single).parameters for head in (FastFCNMaskHead, FCNMaskHead)
    )
    assert list(ours) == list(stock)
