"""The whole trial, with real children and sabotaged kernels."""

import time
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch

from swin_dense.apis.train import train
from swin_dense.fast import choose
from swin_dense.fast.trial import children, machine
from swin_dense.fast.trial.verdicts import card_of
from tests.pretend.device import NAME
from tests.processes import read


@contextmanager
def sabotaged(folder, leap):
    """Only the verdicts keep the kernels from running. The clock leaps once a kernel hangs, and is still until then."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv('SWIN_DENSE_CACHE', str(folder))
        patch.delenv(choose.SWITCH, raising=False)
        patch.setattr(choose, '_kernel_obstacle', lambda *arguments: None)
        patch.setattr(machine, 'card_obstacle', lambda device: None)
        patch.setattr(machine, 'triton_obstacle', lambda: None)
        patch.setattr(machine, 'describe', lambda device: {'card': NAME})
        patch.setattr(machine, 'room_for_children', lambda device: 1)
        patch.setattr(children, 'CASES', 'tests.pretend.sabotage')
        clock = SimpleNamespace(monotonic=lambda: leap * (folder / 'hanging').exists(), sleep=time.sleep)
        patch.setattr(children, 'time', clock)
        try:
            yield torch.device(NAME, 0)
        finally:
            card_of.cache_clear()


def test_bad_kernels_are_rejected_and_training_goes_on(tiny, tmp_path):
    with sabotaged(tmp_path, children.PATIENCE + 1) as device:
        train(work_dir=tmp_path / 'run', iters=2, device=NAME, **tiny['det'])
        outcomes = {row: verdict.outcome for row, verdict in card_of(device).verdicts.items()}
        assert choose.choose('batch norm folding', torch.ones(1, device=device).half()).path == 'triton'
    faults = {'NMS': 'crashed', 'box coding': 'hung', 'label maps': 'wrong'}
    assert outcomes == dict.fromkeys(outcomes, 'slower') | faults | {'batch norm folding, fp16': 'passed'}, outcomes
    assert read(tmp_path / 'run' / 'last.pth')['training']['step'] == 2
    (line,) = [line for line in (tmp_path / 'run' / 'log.txt').read_text().splitlines() if 'GPU kernels' in line]
    assert 'NMS (crashed); box coding (hung); label maps (wrong)' in line


def test_what_passed_before_the_bound_counts(tmp_path):
    rows, state = ['batch norm folding, fp16', 'box coding', 'NMS'], torch.get_rng_state()
    with sabotaged(tmp_path, children.BOUND) as device:
        verdicts = dict(children.try_rows(rows, device, 1))
    assert verdicts[rows[0]].outcome == 'passed' and 'NMS' not in verdicts
    assert torch.equal(torch.get_rng_state(), state)
