import json
import os
import random
import resource
import shutil
import signal
import time
from pathlib import Path

import pytest
import torch
from mmdet.registry import HOOKS as DET_HOOKS
from mmengine.hooks import Hook
from mmseg.registry import HOOKS as SEG_HOOKS
from PIL import Image

from swin_dense import UserError
from swin_dense.apis.evaluate import evaluate
from swin_dense.apis.train import train
from swin_dense.engine import checkpoints
from tests.processes import assert_identical, finish, read, start, training

KILLS = int(os.environ.get('SWIN_DENSE_KILLS', 4))


def wait_until(condition, process):
    deadline = time.monotonic() + 120
    while process.is_alive() and not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


def saved_at(folder):
    return (folder / 'last.pth').stat().st_mtime_ns if (folder / 'last.pth').exists() else 0


@pytest.mark.parametrize('task', ['det', 'seg'])
def test_killed_runs_end_with_the_same_bits(tiny, tmp_path, task):
    def command(folder, workers):
        options = ['train_cfg.val_interval=7', 'checkpoint_minutes=0', f'train_dataloader.num_workers={workers}']
        return training(
            tiny[task] | {'config': config}, folder, '--iters', 5 * KILLS, '--resume', '--cfg-options', *options
        )

    config = tmp_path / 'averaged.py'
    hooks = [dict(type='EMAHook', momentum=0.2, begin_epoch=2)] * (task == 'seg')
    config.write_text(f'_base_ = {str(tiny[task]["config"])!r}\ncustom_hooks = {hooks}')
    whole, broken, chance = tmp_path / 'whole', tmp_path / 'broken', random.Random(0)
    reference, during_saves = start(*command(whole, 0)), 0
    for kill in range(KILLS):
        before, process = saved_at(broken), start(*command(broken, chance.choice([0, 2])))
        if kill:
            wait_until(lambda before=before: saved_at(broken) != before, process)
        time.sleep(chance.uniform(0, 0.1))
        if kill % 2:
            wait_until(lambda pid=process.pid: (broken / f'last.pth.{pid}.partial').exists(), process)
        wait_until(lambda pid=process.pid: os.getpgid(pid) == pid, process)
        os.killpg(process.pid, signal.SIGKILL)
        assert finish(process) == [-signal.SIGKILL]
        during_saves += (broken / f'last.pth.{process.pid}.partial').exists()
    assert finish(start(*command(broken, 2)), reference) == [0, 0]

    assert during_saves
    assert not list(broken.glob('*.pth.*'))
    for name in ('last.pth', 'best.pth'):
        assert_identical(whole / name, broken / name)
    assert (whole / 'history.json').read_text() == (broken / 'history.json').read_text()


@pytest.mark.parametrize('number', [signal.SIGTERM, signal.SIGINT])
def test_a_signal_saves_and_exits(tiny, tmp_path, number):
    process = start(
        *training(tiny['seg'], tmp_path, '--iters', 9999, '--cfg-options', 'train_dataloader.num_workers=1')
    )
    log = tmp_path / 'log.txt'
    wait_until(lambda: log.exists() and 'step 3/' in log.read_text(), process)
    with pytest.raises(UserError, match='Another run'):
        train(work_dir=tmp_path, **tiny['seg'])
    os.killpg(process.pid, number)
    assert finish(process) == [128 + number]
    assert 3 <= read(tmp_path / 'last.pth')['training']['step'] < 9999


def test_a_run_of_some_minutes_is_timed_once(tiny, tmp_path):
    train(work_dir=tmp_path / 'timed', minutes=0.05, **tiny['seg'])
    steps = read(tmp_path / 'timed/last.pth')['training']['step']
    train(tmp_path / 'timed/config.py', tmp_path / 'repeated')
    assert_identical(tmp_path / 'timed/last.pth', tmp_path / 'repeated/last.pth')
    train(work_dir=tmp_path / 'timed', minutes=0.1, resume=True, **tiny['seg'])
    assert read(tmp_path / 'timed/last.pth')['training']['step'] == 2 * steps


def test_a_moved_run_goes_on_with_a_longer_schedule(tiny, trained, tmp_path):
    moved = shutil.copytree(trained['seg'], tmp_path / 'moved')
    train(moved / 'config.py', moved, resume=True, iters=8)
    rates = {point['step']: point['lr'] for point in json.loads((moved / 'history.json').read_text())['training']}
    assert list(rates) == list(range(1, 9))
    assert rates[5] == pytest.approx(1e-4 / 2)  # half-way down the new cosine


@pytest.mark.parametrize(
    ('change', 'named'),
    [
        (dict(resume=False), 'already holds a run'),
        (dict(batch_size=4), 'total batch size'),
        (dict(seed=1), 'seed'),
        (dict(iters=2), 'Raise --iters'),
        (dict(cfg_options={'optim_wrapper.optimizer.lr': 1.0}), 'optimizer.lr'),
    ],
)
def test_changes_are_refused_by_name_and_nothing_is_overwritten(tiny, trained, tmp_path, change, named):
    folder = shutil.copytree(trained['seg'], tmp_path / 'run')
    with pytest.raises(UserError, match=named):
        train(work_dir=folder, **tiny['seg'] | dict(resume=True) | change)
    for name in ('last.pth', 'best.pth', 'config.py'):
        assert (folder / name).read_bytes() == (trained['seg'] / name).read_bytes()


def test_a_run_with_a_stock_head_resumes_with_the_fast_one(tiny, tmp_path):
    train(work_dir=tmp_path, iters=1, cfg_options={'model.roi_head.type': 'CascadeRoIHead'}, **tiny['det'])
    train(work_dir=tmp_path, iters=2, resume=True, **tiny['det'])
    meta = read(tmp_path / 'last.pth')['meta']
    assert (meta['step'], meta['config']['model']['roi_head']['type']) == (2, 'CascadeRoIHead')


def test_a_full_disk_leaves_the_previous_checkpoint(tmp_path):
    checkpoints.save({'weight': torch.ones(3)}, tmp_path / 'last.pth')
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        with pytest.raises(UserError, match=r'Cannot write .*last\.pth'):
            checkpoints.save({'weight': torch.zeros(10**6)}, tmp_path / 'last.pth')
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [path.name for path in tmp_path.iterdir()] == ['last.pth']
    assert read(tmp_path / 'last.pth')['weight'].tolist() == [1, 1, 1]


def test_lengthening_a_finished_run_keeps_its_best_checkpoint(tiny, trained, tmp_path):
    folder = shutil.copytree(trained['seg'], tmp_path / 'run')
    train(work_dir=folder, resume=True, iters=6, **tiny['seg'])
    scores = {
        point['step']: point['mIoU'] for point in json.loads((folder / 'history.json').read_text())['evaluations']
    }
    assert list(scores) == [4, 6]
    assert read(folder / 'best.pth')['meta']['step'] == max(scores, key=scores.get)


@DET_HOOKS.register_module()
@SEG_HOOKS.register_module()
class Mishap(Hook):
    """After step 2, empties the files in `paths`, or else kills the loader's workers."""

    def __init__(self, paths=()):
        self.paths = paths

    def after_train_iter(self, runner, batch_idx, data_batch, outputs):
        if runner.iter == 1:
            for path in self.paths:
                Path(path).write_bytes(b'')
            for worker in [] if self.paths else runner.train_loop._iterator._workers:
                worker.kill()


@pytest.mark.parametrize('task', ['det', 'seg'])
@pytest.mark.parametrize(('workers', 'remedy'), [(0, 'replace'), (1, 'remove')])
def test_a_bad_image_is_named_after_saving_and_the_run_goes_on(tiny, tmp_path, task, workers, remedy):
    data, run = shutil.copytree(tiny[task]['data'], tmp_path / 'data'), tmp_path / 'run'
    image = sorted(path for path in data.rglob('*.jpg') if 'train' in path.parent.name)[0]
    content, options = image.read_bytes(), dict(config=tiny[task]['config'], data=data, iters=10, resume=True)
    mishap = {'train_dataloader.num_workers': workers, 'custom_hooks': [dict(type='Mishap', paths=[str(image)])]}
    with pytest.raises(UserError, match=image.name) as caught:
        train(work_dir=run, cfg_options=mishap, **options)
    assert 'Traceback' not in str(caught.value) and 2 <= read(run / 'last.pth')['training']['step'] < 10
    assert 'does not hold the state of: Mishap' in (run / 'log.txt').read_text()

    image.write_bytes(content) if remedy == 'replace' else image.unlink()
    train(work_dir=run, **options)
    if remedy == 'replace':
        train(work_dir=tmp_path / 'whole', **options)
        assert_identical(run / 'last.pth', tmp_path / 'whole/last.pth')
    else:
        assert '1 of the training images are gone' in (run / 'log.txt').read_text()
        assert read(run / 'last.pth')['training']['step'] == 10


def test_a_run_that_loses_a_worker_saves_first(tiny, tmp_path):
    mishap = {'train_dataloader.num_workers': 1, 'custom_hooks': [dict(type='Mishap')]}
    with pytest.raises(UserError, match='num_workers=0'):
        train(work_dir=tmp_path, iters=50, cfg_options=mishap, **tiny['seg'])
    assert 2 <= read(tmp_path / 'last.pth')['training']['step'] < 50


def test_changed_labels_are_noticed_and_the_best_checkpoint_is_scored_afresh(tiny, trained, tmp_path):
    data, run = (
        shutil.copytree(tiny['seg']['data'], tmp_path / 'data'),
        shutil.copytree(trained['seg'], tmp_path / 'run'),
    )
    for path in data.glob('annotations/validation/*.png'):
        Image.open(path).transpose(Image.Transpose.FLIP_LEFT_RIGHT).save(path)
    before = json.loads((run / 'metrics.json').read_text())['mIoU']
    afresh = evaluate(run / 'config.py', run / 'best.pth', tmp_path / 'test', data=data)['mIoU']
    train(run / 'config.py', run, data=data, resume=True, iters=6)
    assert 'The val labels have changed' in (run / 'log.txt').read_text()
    assert json.loads((run / 'history.json').read_text())['evaluations'][0] == {'step': 4, 'mIoU': afresh}
    assert afresh != before


def test_a_made_split_is_kept_after_the_data_has_moved_and_grown(tiny, tmp_path):
    data, run = tmp_path / 'data', tmp_path / 'run'
    shutil.copytree(tiny['seg']['data'], data, ignore=shutil.ignore_patterns('validation'))
    metrics = train(tiny['seg']['config'], run, data=data, iters=1)
    moved = data.rename(tmp_path / 'moved')
    for path in list(moved.glob('*/training/*')):
        shutil.copy(path, path.with_stem(f'new{path.stem}'))
    assert evaluate(run / 'config.py', run / 'best.pth', tmp_path / 'test', data=moved) == metrics


def test_what_the_config_now_says_wins_over_the_first_runs_options(tiny, trained, tmp_path):
    run, data = (
        shutil.copytree(trained['seg'], tmp_path / 'run'),
        shutil.copytree(tiny['seg']['data'], tmp_path / 'new'),
    )
    text = (run / 'config.py').read_text().replace('max_iters=4', 'max_iters=5')
    (run / 'config.py').write_text(text.replace(str(tiny['seg']['data']), str(data)))
    train(run / 'config.py', resume=True)
    meta = read(run / 'last.pth')['meta']
    assert (meta['step'], meta['config']['data']['root']) == (5, str(data))


def test_without_its_ema_hook_a_run_goes_on_from_the_live_weights(tiny, tmp_path):
    flat = {'param_scheduler': []}
    train(work_dir=tmp_path / 'a', iters=2, cfg_options=flat | {'custom_hooks': [dict(type='EMAHook')]}, **tiny['seg'])
    for name in 'ab':
        train(work_dir=tmp_path / name, iters=3, resume=True, cfg_options=flat, **tiny['seg'])
    assert_identical(tmp_path / 'a/last.pth', tmp_path / 'b/last.pth')
