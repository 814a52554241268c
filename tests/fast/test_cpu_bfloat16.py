"""Our necks and heads under bfloat16 autocast on a CPU, against the stock ones in float32."""

from functools import cache

import pytest
import torch

from swin_dense.fast.cpu import conv
from swin_dense.fast.det.stages import mask_probabilities
from swin_dense.fast.layers import Twin
from tests.helpers import assert_near, gradients
from tests.reduced import reduced_config
from tests.twins import twins

DETECTORS = ['cascade_swin_t_lite', 'cascade_swin_t_coco', 'mask_rcnn_swin_t_coco']


@pytest.fixture(autouse=True)
def transforms_at_any_size(monkeypatch):
    monkeypatch.setattr(conv, '_FEWEST_PIXELS', 1)
    monkeypatch.setitem(conv._FEWEST_CHANNELS, torch.bfloat16, 1)
    torch.manual_seed(0)


@cache
def pair(name):
    return [model.eval() for model in twins(reduced_config(name))]


def outputs(model, images, rois):
    """What the layers give, before any choice among boxes or classes that rounding could tip."""
    levels = model.extract_feat(images)
    if hasattr(model, 'decode_head'):
        return [model.decode_head(levels)]
    (scores, deltas), heads = model.rpn_head(levels), model.roi_head
    boxes = heads._bbox_forward(*[0] * hasattr(heads, 'num_stages'), levels, rois)
    masks = mask_probabilities(heads, levels, rois, torch.arange(len(rois)) % 3, {})
    return [*levels, scores[0], deltas[0], boxes['cls_score'], boxes['bbox_pred'], masks.logit(1e-6)]


@pytest.mark.parametrize('trained', [False, True])
@pytest.mark.parametrize('name', [*DETECTORS, 'upernet_swin_t_ade20k'])
def test_outputs_and_gradients(name, trained):
    (ours, stock), images, corners = pair(name), torch.randn(2, 3, 96, 128), torch.rand(20, 2) * 60
    rois = torch.cat([torch.randint(2, (20, 1)), corners, corners + 4 + torch.rand(20, 2) * 60], 1)
    with torch.set_grad_enabled(trained):
        expected = outputs(stock, images.requires_grad_(trained), rois)
        with torch.autocast('cpu'):
            found = outputs(ours, images, rois)
    for actual, wanted in zip(found, expected, strict=True):
        assert (actual - wanted).norm() <= 0.03 * wanted.norm()
    if trained:
        (actual,), (wanted,) = (gradients(results, [images]) for results in (found, expected))
        assert (actual - wanted).norm() <= 0.1 * wanted.norm()


@torch.no_grad()
@pytest.mark.parametrize('settings', [{}, {'one_mask_head': True}, {'mask_head': {'class_agnostic': True}}], ids=str)
def test_each_objects_own_mask_in_float32(settings):
    config = reduced_config('cascade_swin_t_lite')
    config.merge_from_dict({'model': {'roi_head': settings}})
    levels = [torch.randn(1, 64, 32 >> level, 32 >> level) for level in range(4)]
    rois, labels = torch.tensor([[0, 3, 4, 50, 60], [0, 10, 2, 120, 127.0]]), torch.tensor([2, 1])
    assert_near(*(mask_probabilities(model.roi_head.eval(), levels, rois, labels, {}) for model in twins(config)))


@pytest.mark.parametrize('name', ['cascade_swin_t_coco', 'upernet_swin_t_ade20k'])
def test_autocast_keeps_the_paths_of_float32(name):
    def paths():
        parts = [part for part in pair(name)[0].modules() if isinstance(part, Twin)]
        return [choice[:2] for part in parts for choice in part.choices(torch.zeros(1))]

    with torch.autocast('cpu'):
        narrow = paths()
    assert narrow == paths()
    assert sum(path == 'cpu' for _, path in narrow) > 10
