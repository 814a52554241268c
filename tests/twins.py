"""A model with our heads beside the same weights in the stock ones."""

import numpy as np
import torch
from mmengine import Config

from swin_dense.apis.build import build_model
from swin_dense.fast.layers import Twin
from tests.helpers import assert_near, randomise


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


def plain(config):
    return Config(config.to_dict() | {'fast': False})


def twins(config):
    if (
        config.model.type == 'ATSS'
    ):  # On a 1x1 map, 32 groups would normalise pairs of values, which magnifies rounding.
        config.model.bbox_head.norm_cfg = dict(type='GN', num_groups=2)
    ours, stock = steady(build_model(config)), build_model(plain(config))
    stock.load_state_dict(ours.state_dict())
    fast = [any(isinstance(module, Twin) for module in model.modules()) for model in (ours, stock)]
    assert fast == [True, False]
    return ours, stock


def assert_same_training(ours, stock, make_batch):
    """Losses, gradients and running statistics."""
    losses = []
    for model in (models := (ours, stock)):
        torch.manual_seed(0)
        total, terms = model.parse_losses(model(**model.data_preprocessor(make_batch(), True), mode='loss'))
        total.backward()
        losses.append(terms)
    assert losses[0].keys() == losses[1].keys()
    for key, value in losses[1].items():
        assert_near(losses[0][key], value)
    for found, expected in zip(*(model.parameters() for model in models), strict=True):
        assert (found.grad - expected.grad).norm() <= 2e-3 * expected.grad.norm() + 1e-6
    for found, expected in zip(*(model.buffers() for model in models), strict=True):
        assert_near(found.float(), expected.float())


def assert_same_detections(ours, stock):
    for found, expected in zip(ours, stock, strict=True):
        assert len(expected.boxes)
        np.testing.assert_allclose(found.boxes, expected.boxes, atol=0.01)
        np.testing.assert_allclose(found.scores, expected.scores, atol=1e-4)
        np.testing.assert_array_equal(found.labels, expected.labels)
        if expected.rles is not None:
            assert (found.masks != expected.masks).sum() <= 1e-3 * expected.masks.sum() > 0
