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

from swin_dense import UserError, load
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
        return training(tiny[task], folder, '--iters', 5 * KILLS, '--resume', '--cfg-options', *options)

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
