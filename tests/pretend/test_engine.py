"""On an accelerator the engine hears of its steps late, and must still do all that it does on a CPU."""

import json

import pytest
import torch
from mmengine.hooks import Hook
from mmengine.registry import HOOKS

from swin_dense import UserError
from swin_dense.apis.train import train
from tests.apis.test_minutes import check_the_mask_heads_work
from tests.engine.test_step import spoiling
from tests.pretend.device import NAME
from tests.processes import assert_identical, read


def curve(run):
    return json.loads((run / 'history.json').read_text())['training']


@HOOKS.register_module()
class KeepState(Hook):
    states = []

    def before_train_iter(self, runner, batch_idx, data_batch):
        moments = [value for state in runner.optim_wrapper.optimizer.state.values() for value in state.values()]
        self.states.append([x.cpu().clone() for x in (*runner.model.state_dict().values(), *moments)])


@pytest.mark.parametrize('optimiser', ['AdamW', 'RMSprop'])
def test_a_bad_step_changes_nothing_and_is_named(tiny, tmp_path, optimiser):
    options = {'custom_hooks': [*spoiling(3)['custom_hooks'], dict(type='KeepState')]}
    options['optim_wrapper.optimizer'] = dict(_delete_=True, type=optimiser, lr=1e-4, weight_decay=0.1)
    options['optim_wrapper.clip_grad'] = dict(max_norm=1)
    KeepState.states.clear()
    train(work_dir=tmp_path, iters=6, device=NAME, cfg_options=options, **tiny['seg'])
    before, after, later = KeepState.states[3:]
    assert all(map(torch.equal, before, after)) and not all(map(torch.equal, after, later))
    assert 'Skipped step 4: decode.loss_ce' in (tmp_path / 'log.txt').read_text()
    assert [point['step'] for point in curve(tmp_path)] == [1, 2, 3, 5, 6]


def test_divergence_is_noticed_late_but_saves_nothing(tiny, tmp_path):
    options = {'custom_hooks': spoiling(*range(4, 40))['custom_hooks'], 'train_cfg.val_interval': 4}
    with pytest.raises(UserError, match='diverged at step 8'):
        train(work_dir=tmp_path, iters=40, device=NAME, cfg_options=options, **tiny['seg'])
    assert read(tmp_path / 'last.pth')['training']['step'] == 4


@HOOKS.register_module()
class Crash(Hook):
    def before_train_iter(self, runner, batch_idx, data_batch):
        if runner.iter == 5:
            raise ZeroDivisionError


def test_a_resumed_run_equals_an_unbroken_one(tiny, tmp_path):
    options = dict(iters=7, device=NAME, precision='bf16', **tiny['seg'])
    train(work_dir=tmp_path / 'whole', **options)
    crash = {'custom_hooks': [dict(type='Crash')], 'checkpoint_minutes': 0}
    with pytest.raises(ZeroDivisionError):
        train(work_dir=tmp_path / 'broken', cfg_options=crash, **options)
    train(work_dir=tmp_path / 'broken', resume=True, **options)
    assert_identical(tmp_path / 'whole' / 'last.pth', tmp_path / 'broken' / 'last.pth')
    assert curve(tmp_path / 'whole') == curve(tmp_path / 'broken')


@HOOKS.register_module()
class ReadLosses(Hook):
    losses = []

    def after_train_iter(self, runner, batch_idx, data_batch, outputs):
        self.losses.append((outputs['loss'].item(), runner.message_hub.get_scalar('train/grad_norm').current()))


def test_a_users_hook_has_each_loss_at_once(tiny, tmp_path):
    options = {'custom_hooks': [dict(type='ReadLosses')], 'optim_wrapper.clip_grad': dict(max_norm=1)}
    train(work_dir=tmp_path, iters=5, device=NAME, cfg_options=options, **tiny['seg'])
    losses, norms = zip(*ReadLosses.losses, strict=True)
    assert losses == pytest.approx([point['loss'] for point in curve(tmp_path)]) and len(set(norms)) == 5


def test_the_timed_steps_give_the_mask_head_a_trained_models_work(tiny, tmp_path):
    with pytest.MonkeyPatch.context() as monkeypatch:
        check_the_mask_heads_work(tiny, tmp_path, monkeypatch, NAME)
