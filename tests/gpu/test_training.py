"""Whole models on the GPU kernels. Under the interpreter a step takes seconds, so pick one test with -k."""

import json

import pytest
import torch
from mmengine import DefaultScope
from mmengine.optim import build_optim_wrapper

from swin_dense.apis.build import build_model
from swin_dense.apis.train import train
from swin_dense.engine.devices import autocast
from swin_dense.fast.choose import SWITCH
from tests.reduced import reduced_config
from tests.test_configs import PATHS, batch

STEPS = 100


@pytest.fixture
def precision(device):
    return 'fp16' if device == 'cpu' else 'bf16'  # The interpreter has no bfloat16.


@pytest.mark.parametrize('name', PATHS)
def test_every_config_takes_a_step_and_predicts(device, precision, name):
    config = reduced_config(name)
    if config.model.backbone.type == 'SwinDense':
        config.model.backbone.attention = 'triton'
    torch.manual_seed(0)
    with DefaultScope.overwrite_default_scope(config.default_scope):
        model = build_model(config)
        model.init_weights()
        model.to(device).train()
        optimizer = build_optim_wrapper(model, config.optim_wrapper)
        with autocast(torch.device(device), precision):
            losses = model(**model.data_preprocessor(batch(config.default_scope), True), mode='loss')
        model.parse_losses(losses)[0].backward()
        assert all(weight.grad.isfinite().all() for weight in model.parameters() if weight.requires_grad)
        optimizer.step()
        for way in ('fp32', precision):
            with torch.no_grad(), autocast(torch.device(device), way):
                assert len(model.eval().test_step(batch(config.default_scope))) == 2


# A detector's total loss says little at first: its box terms rise as more proposals come to match an object.
@pytest.mark.parametrize(('task', 'term'), [('det', 'loss_rpn_cls'), ('seg', 'loss')])
def test_16_bits_on_the_kernels_learn_as_well_as_plain_float32(
    device, precision, tiny, tmp_path, monkeypatch, task, term
):
    def losses(attention, precision):
        monkeypatch.setenv(SWITCH, '1' if attention == 'triton' else '0')
        # The configs' own rate is for fine-tuning, and barely moves a random detector in so few steps.
        changes = {'model.backbone.attention': attention, 'optim_wrapper.optimizer.lr': 5e-4}
        options = dict(iters=STEPS, seed=0, precision=precision, cfg_options=changes)
        train(work_dir=tmp_path / attention, device=device, **options, **tiny[task])
        history = json.loads((tmp_path / attention / 'history.json').read_text())['training']
        late = [entry[term] for entry in history if entry['step'] > 0.7 * STEPS]
        return history[0][term], sum(late) / len(late)

    (start, plain), (_, fused) = losses('torch', 'fp32'), losses('triton', precision)
    assert plain < 0.5 * start
    assert start - fused > 0.9 * (start - plain)
