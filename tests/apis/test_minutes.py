import multiprocessing

import pytest
import torch

from swin_dense.apis import minutes
from swin_dense.apis.train import train
from swin_dense.engine import loading
from swin_dense.fast.det.mask_heads import FastFCNMaskHead
from tests.processes import read
from tests.reduced import reduced_config


@pytest.mark.parametrize(('spent', 'steps'), [(0, 40), (6, 34), (500, 30)])
def test_starting_and_validating_count_but_leave_half_for_training(monkeypatch, spent, steps):
    monkeypatch.setattr(minutes, '_time_step', lambda *_: 10)
    monkeypatch.setattr(minutes, '_time_validation', lambda *_: 200 - minutes._WRITING_SECONDS)
    monkeypatch.setattr(minutes.time, 'monotonic', lambda: 1 + 10 * spent)
    job = type('Job', (), {'loaders': {'val': None}})
    assert minutes.steps_in(10, 1, reduced_config('upernet_swin_t_lite'), job, 1) == (steps, steps)


def check_the_mask_heads_work(tiny, tmp_path, monkeypatch, device):
    rois, forward = [], FastFCNMaskHead.forward

    def counted(head, maps, *labels):
        rois.extend([len(maps)] * head.training)
        return forward(head, maps, *labels)

    monkeypatch.setattr(FastFCNMaskHead, 'forward', counted)
    options = {f'model.train_cfg.rcnn.{stage}.sampler.num': 128 for stage in range(3)}
    train(
        work_dir=tmp_path,
        minutes=1e-4,
        device=device,
        cfg_options=options | {'model.train_cfg.rpn_proposal.max_per_img': 99},
        **tiny['det'],
    )
    assert read(tmp_path / 'last.pth')['training']['step'] == 1
    assert rois[0] > 2 * rois[-3] > 0  # The first stage, on the same batch.


def test_the_timed_steps_give_the_mask_head_a_trained_models_work(tiny, tmp_path, monkeypatch):
    check_the_mask_heads_work(tiny, tmp_path, monkeypatch, 'cpu')


def test_the_timed_steps_fork_their_workers_as_training_does(tiny, tmp_path, monkeypatch):
    multiprocessing.set_start_method('forkserver', force=True)  # Python's default, which cannot send a lambda
    monkeypatch.setattr(loading, '_start_worker', lambda *_: None)
    train(work_dir=tmp_path, minutes=1e-4, device='cpu', cfg_options={'train_dataloader.num_workers': 1}, **tiny['seg'])
    assert read(tmp_path / 'last.pth')['training']['step'] == 1


@pytest.mark.parametrize(('seconds', 'images'), [(0.01, 4), (30, 1)])
def test_one_slow_image_is_enough_to_time_a_validation(monkeypatch, seconds, images):
    model, seen = torch.nn.Linear(1, 1), []
    model.val_step = seen.append
    monkeypatch.setattr(minutes.time, 'monotonic', lambda: seconds * len(seen))
    job = type('Job', (), {'model': model, 'loaders': {'val': range(10)}})
    assert minutes._time_validation(job, 300) == pytest.approx(10 * seconds)
    assert len(seen) == images


@pytest.mark.parametrize(('durations', 'expected'), [([2, 1.5, 1, 1.2, 0.8, 9], 1), ([40, 30, 9], 30)])
def test_cold_steps_count_only_where_there_is_no_time_for_others(monkeypatch, durations, expected):
    taken = []
    monkeypatch.setattr(minutes.time, 'monotonic', lambda: sum(taken))
    assert minutes._seconds(durations, taken.append, 300, minutes._COLD_STEPS) == pytest.approx(expected)
