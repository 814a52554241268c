import json
import shutil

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
def test_low_precision_trains_with_float32_predictions(tiny, trained, tmp_path, task, precision):
    train(work_dir=tmp_path, iters=8 if precision == 'fp16' else 1, precision=precision, **tiny[task])
    losses = [json.loads((run / 'history.json').read_text())['training'][0] for run in (tmp_path, trained[task])]
    assert losses[0]['loss'] != losses[1]['loss']
    if losses[0]['step'] == 1:  # fp16 may spend its first steps on finding a scale
        assert losses[0]['loss'] == pytest.approx(losses[1]['loss'], rel=0.1)
    assert read(tmp_path / 'last.pth')['training']['optimizer']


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


def test_a_damaged_image_is_named_from_inside_a_worker(tiny, tmp_path, monkeypatch):
    from swin_dense.apis import train as module

    data, plan = shutil.copytree(tiny['seg']['data'], tmp_path / 'data'), module.plan_length
    image = sorted(data.glob('images/training/*'))[0]
    monkeypatch.setattr(module, 'plan_length', lambda *arguments: (image.write_bytes(b''), plan(*arguments))[1])
    with pytest.raises(UserError, match=image.name) as caught:
        train(
            tiny['seg']['config'], tmp_path / 'run', data=data, iters=5, cfg_options={'train_dataloader.num_workers': 1}
        )
    assert 'Traceback' not in str(caught.value)


def test_running_out_of_memory_names_remedies():
    with pytest.raises(UserError, match='with_cp'), explain_memory_errors():
        torch.empty(2**55)
