"""How much the host asks of an accelerator, and how often it waits for it. Widths change neither, and depths do."""

from contextlib import ExitStack

import numpy as np
import pytest
from mmengine.hooks import Hook
from mmengine.registry import HOOKS

import swin_dense
from swin_dense.apis.train import train
from tests.pretend.device import NAME, counting

SWIN_T = {'model.backbone.depths': (2, 2, 6, 2)}


@HOOKS.register_module()
class CountSteps(Hook):
    """From the start of one step to that of the next, so with the loading, the hooks and the log."""

    steps, stack = [], ExitStack()

    def before_train_iter(self, runner, batch_idx, data_batch):
        self.stack.close()
        self.steps.append(self.stack.enter_context(counting()))


@pytest.mark.parametrize(('task', 'most_waits'), [('det', 6), ('seg', 1)])
def test_a_whole_training_step(tiny, tmp_path, task, most_waits):
    options = SWIN_T | {'custom_hooks': [dict(type='CountSteps')], 'optim_wrapper.clip_grad': dict(max_norm=1)}
    CountSteps.steps.clear()
    with CountSteps.stack:
        train(work_dir=tmp_path, iters=5, device=NAME, cfg_options=options, **tiny[task])
    logged, usual = CountSteps.steps[2:4]
    assert len(logged.waits) <= most_waits and len(usual.waits) == len(logged.waits) - 1, (logged.waits, usual.waits)
    assert 500 < len(logged.operators) <= 3000, len(logged.operators)


@pytest.mark.parametrize('task', ['det', 'seg'])
def test_prediction_hardly_waits_and_does_not_depend_on_the_image(trained, task):
    model = swin_dense.load(trained[task] / 'last.pth', device=NAME)
    images = [np.random.default_rng(0).integers(256, size=(64, 96, 3), dtype=np.uint8), np.zeros((64, 96, 3), np.uint8)]
    model(images)  # which uploads the constants
    with counting() as batch:
        model(images)
    assert 0 < len(batch.waits) <= 2, batch.waits
    operators = []
    for image in images:
        with counting() as alone:
            model(image)
        operators.append(alone.operators)
    assert operators[0] == operators[1], set(operators[0]) ^ set(operators[1])
