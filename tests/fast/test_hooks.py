"""Hooks and adapters on any layer take effect as they do in the stock model, one layer at a time."""

import random
from functools import cache

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize

from swin_dense.fast import conv
from swin_dense.fast.det import box_heads
from swin_dense.swin.model import SwinTransformer
from tests.helpers import assert_near, randomise
from tests.reduced import reduced_config
from tests.test_configs import batch
from tests.twins import twins

NAMES = ['htcpp_swin_b_coco', 'upernet_swin_t_ade20k']


@pytest.fixture(autouse=True)
def fast_paths_at_any_size(monkeypatch):
    monkeypatch.setattr(conv, '_FEWEST_PIXELS', 1)
    monkeypatch.setattr(box_heads, '_FEWEST_VALUES', 1)


@cache
def pair(name):
    config = reduced_config(name)
    config.model.backbone.depths = (2, 1, 1, 1)
    return twins(config)


def run(model, training):
    """The losses, or the predicted scores or labels."""
    torch.manual_seed(0)
    np.random.seed(0)
    data = batch('mmseg' if hasattr(model, 'decode_head') else 'mmdet')
    if training:
        return model.train().parse_losses(model(**model.data_preprocessor(data, True), mode='loss'))[0]
    with torch.no_grad():
        return model.eval().test_step(data)


def roles(model):
    """The names of all modules, grouped by their role, such as every `qkv`.

    Hooking all at once would not do: one hook switches a whole path off, and hides that another layer is not watched.
    """
    groups = {}
    for name, _ in list(model.named_modules())[1:]:
        groups.setdefault(name.rpartition('.')[2], []).append(name)
    return groups.values()


@pytest.mark.parametrize('training', [False, True])
@pytest.mark.parametrize('name', NAMES)
def test_every_module_that_stock_calls_is_called_once_it_has_a_hook(name, training):
    def called(model, names, register):
        seen = set()
        handles = [register(model.get_submodule(key), lambda *_, key=key: seen.add(key)) for key in names]
        run(model, training)
        for handle in handles:
            handle.remove()
        return seen

    (ours, stock), choose = pair(name), random.Random(0)
    everything = [key for key, _ in stock.named_modules()]
    expected = called(stock, everything, nn.Module.register_forward_hook)
    assert len(expected) > 50
    for names in roles(stock):
        if wanted := expected.intersection(names):
            register = choose.choice([nn.Module.register_forward_hook, nn.Module.register_forward_pre_hook])
            assert called(ours, wanted, register) == wanted


@pytest.mark.parametrize('name', NAMES)
def test_a_hook_on_all_modules_sees_all_that_it_sees_in_stock(name):
    seen = []
    for model in pair(name):
        names, found = {module: key for key, module in model.named_modules()}, set()
        with nn.modules.module.register_module_forward_hook(lambda module, *_: found.add(names[module])):  # noqa: B023
            run(model, False)
            run(model, True)
        seen.append(found)
    assert seen[0] == seen[1]


class Halved(nn.Module):
    def __init__(self, layer=None):
        super().__init__()
        self.layer = layer or nn.Identity()

    def forward(self, x):
        return self.layer(x) / 2


def wrap(model, key):
    model.set_submodule(key, Halved(model.get_submodule(key)))


def patch_forward(model, key):
    layer = model.get_submodule(key)
    layer.forward = lambda x, forward=layer.forward: forward(x) / 2


def reparametrise(model, key):
    parametrize.register_parametrization(model.get_submodule(key), 'weight', Halved())


def hook_output(model, key):
    model.get_submodule(key).register_forward_hook(lambda layer, inputs, output: output / 2)


def hook_gradient(model, key):
    model.get_submodule(key).register_full_backward_pre_hook(lambda layer, gradients: (gradients[0] * -3,))


@pytest.mark.parametrize('change', [wrap, patch_forward, reparametrise, hook_output, hook_gradient])
def test_adapters_change_losses_and_gradients_as_in_stock(change):
    keys = [
        *('backbone.layers.0.downsample.reduction', 'backbone.layers.1.blocks.0.attn.qkv', 'neck.fpn_convs.0.conv'),
        *('neck.lateral_convs.1.conv', 'rpn_head.rpn_cls', 'roi_head.bbox_head.0.shared_convs.1.conv'),
    ]
    losses, gradients = [], []
    for model in pair.__wrapped__('cascade_swin_t_coco'):
        for key in keys:
            if not (change is hook_gradient and 'lateral' in key):  # which PyTorch refuses: FPN adds to it in place
                change(model, key)
        losses.append(run(model, True))
        gradients.append(torch.autograd.grad(losses[-1], model.backbone.patch_embed.proj.weight)[0])
    assert_near(*losses)
    assert_near(*gradients, 2e-3)


def test_second_derivatives_on_the_plain_path():
    model = randomise(SwinTransformer(4, (2, 1), (1, 1), 2, out_indices=[1], attention='torch')).eval()

    def curvature(images):
        (gradient,) = torch.autograd.grad(model(images)[0].sin().sum(), images, create_graph=True)
        return torch.autograd.grad(gradient.square().sum(), images)[0]

    images = torch.randn(1, 3, 16, 20, generator=torch.Generator().manual_seed(0))
    single = curvature(images.requires_grad_())
    model.double()
    assert_near(single, curvature(images.double()), 1e-3)
