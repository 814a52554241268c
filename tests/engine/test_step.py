import json

import pytest
import torch
from mmengine.hooks import Hook
from mmengine.registry import HOOKS

from swin_dense import UserError
from swin_dense.apis.train import train
from swin_dense.engine.devices import explain_memory_errors
from tests.processes import read


@HOOKS.register_module()
class SpoilImages(Hook):
    def __init__(self, steps):
        self.steps = steps

    def before_train_iter(self, runner, batch_idx, data_batch):
        if batch_idx in self.steps:
            data_batch['inputs'] = [image * torch.nan for image in data_batch['inputs']]


def spoiling(*steps):
    return {'custom_hooks': [dict(type='SpoilImages', steps=steps)], 'checkpoint_minutes': 0}


@pytest.mark.parametrize(('task', 'term'), [('det', 'loss_rpn_cls'), ('seg', 'decode.loss_ce')])
def test_a_bad_step_is_skipped_and_named(tiny, tmp_path, task, term):
    train(work_dir=tmp_path, iters=3, cfg_options=spoiling(1), **tiny[task])
    (line,) = [line for line in (tmp_path / 'log.txt').read_text().splitlines() if 'Skipped' in line]
    assert 'step 2' in line and term in line and '.jpg' in line
    assert all(value.isfinite().all() for value in read(tmp_path / 'last.pth')['state_dict'].values())


def test_repeated_bad_steps_stop_the_run_and_keep_the_good_checkpoint(tiny, tmp_path):
    with pytest.raises(UserError, match='diverged at step 7'):
        train(work_dir=tmp_path, iters=20, cfg_options=spoiling(*range(2, 20)), **tiny['seg'])
    assert read(tmp_path / 'last.pth')['training']['step'] == 2


@pytest.mark.parametrize('precision', ['bf16', 'fp16'])
@pytest.mark.parametrize('task', ['det', 'seg'])
def test_low_precision_has_nearly_the_first_loss_of_float32(tiny, trained, tmp_path, task, precision):
    scale = {'optim_wrapper.loss_scale': 8.0}  # With a dynamic one, fp16 would skip its first steps.
    train(work_dir=tmp_path, iters=1, precision=precision, cfg_options=scale, **tiny[task])
    low, full = (json.loads((run / 'history.json').read_text())['training'][0] for run in (tmp_path, trained[task]))
    assert low['loss'] != full['loss'] and low['loss'] == pytest.approx(full['loss'], rel=0.1)
    assert read(tmp_path / 'last.pth')['training']['optimizer']


def test_fp16_finds_its_scale_by_overflowing(tiny, tmp_path):
    scale = {'optim_wrapper.loss_scale': dict(init_scale=2.0**40, backoff_factor=2.0**-5)}
    train(work_dir=tmp_path, iters=8, precision='fp16', cfg_options=scale, **tiny['seg'])
    training = read(tmp_path / 'last.pth')['training']
    assert 0 < training['optimizer'][0]['step'] < 8 and training['scaler']['scale'] < 2**40
    assert 'Skipped' not in (tmp_path / 'log.txt').read_text()


def test_early_stopping_and_tensorboard(tiny, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    still = {'optim_wrapper.optimizer.lr': 0.0, 'train_cfg.val_interval': 1, 'model.test_cfg.rcnn.score_thr': 1.0}
    metrics = train(work_dir=tmp_path, iters=50, patience=2, tensorboard=True, cfg_options=still, **tiny['det'])
    assert metrics['bbox_mAP'] == metrics['segm_mAP'] == 0
    assert (read(tmp_path / 'best.pth')['meta']['step'], read(tmp_path / 'last.pth')['meta']['step']) == (1, 3)
    assert [event.step for event in EventAccumulator(str(tmp_path / 'tensorboard')).Reload().Scalars('loss')] == [
        1,
        2,
        3,
    ]


def test_running_out_of_memory_names_remedies():
    with pytest.raises(UserError, match='with_cp'), explain_memory_errors():
        torch.empty(2**55)
