"""When the trial is held, what it remembers, and how it judges. tests/pretend has it whole, with its children."""

import os
import threading
from itertools import count
from types import SimpleNamespace

import pytest
import torch
from filelock import FileLock

from swin_dense import UserError
from swin_dense.apis.doctor import examine
from swin_dense.fast import choose
from swin_dense.fast.trial import children, judge, machine
from swin_dense.fast.trial.cases import CASES
from swin_dense.fast.trial.children import Verdict
from swin_dense.fast.trial.verdicts import ROWS, Card, card_of

CPU = torch.device('cpu')


@pytest.fixture
def trial(monkeypatch, tmp_path):
    """A card on which every row passes but those in `outcomes`. `held` lists the rows of each trial."""
    trial = SimpleNamespace(held=[], outcomes={}, setup={'card': 'A', 'driver': '1'})

    def try_rows(rows, device, count):
        trial.held.append(rows)
        return [(row, Verdict(trial.outcomes.get(row, 'passed'), '1 ms against 2 ms')) for row in rows]

    monkeypatch.setenv('SWIN_DENSE_CACHE', str(tmp_path / 'cache'))
    monkeypatch.delenv(choose.SWITCH, raising=False)
    monkeypatch.setattr(children, 'try_rows', try_rows)
    monkeypatch.setattr(machine, 'describe', lambda device: dict(trial.setup))
    for name, answer in dict(card_obstacle=None, triton_obstacle=None, room_for_children=1).items():
        monkeypatch.setattr(machine, name, lambda *arguments, answer=answer: answer)
    yield trial
    card_of.cache_clear()


def allowed(card, operation='NMS', dtype=torch.float32):
    return card.objection(operation, dtype) is None


def test_every_kernel_has_rows_and_cases():
    kernels = {operation for operation, paths in choose.PATHS.items() if 'triton' in paths}
    assert kernels == CASES.keys() == {operation for operation, _ in ROWS.values()}


def test_verdicts_last_until_the_machine_changes(trial):
    trial.outcomes = {'RoIAlign, fp16': 'wrong', 'NMS': 'postponed'}
    card = Card(CPU)
    assert allowed(card, 'RoIAlign', torch.bfloat16) and allowed(card, 'box coding', torch.bfloat16)
    assert not (allowed(card, 'RoIAlign', torch.float16) or allowed(card))
    trial.outcomes = {}
    assert allowed(Card(CPU)) and not allowed(Card(CPU), 'RoIAlign', torch.float16)
    trial.setup['driver'] = '2'
    assert allowed(Card(CPU), 'RoIAlign', torch.float16)
    assert trial.held == [list(ROWS), ['NMS'], list(ROWS)]


@torch.no_grad()
def test_only_a_long_prediction_waits_for_the_trial(trial):
    card = Card(CPU)
    assert not any(allowed(card, 'Swin blocks') for _ in range(100)) and not trial.held
    assert any(allowed(card, 'Swin blocks') for _ in range(1000))
    assert allowed(Card(CPU), 'Swin blocks') and len(trial.held) == 1


@pytest.mark.parametrize('content', [b'', b'\xff', b'[]', b'{"verdicts": {"NMS": 3}}', b'{"verdicts": {"NMS": "no"}}'])
def test_a_damaged_cache_is_replaced(trial, content):
    path = Card(CPU).path
    path.parent.mkdir(parents=True)
    path.write_bytes(content)
    assert allowed(Card(CPU)) and allowed(Card(CPU)) and trial.held == [list(ROWS)]


def test_a_cache_that_cannot_be_written_does_no_harm(trial, tmp_path):
    (tmp_path / 'cache').touch()
    assert allowed(Card(CPU))


def test_a_second_process_takes_the_verdicts_of_the_first(trial, monkeypatch):
    first, second = Card(CPU), Card(CPU)
    waiting, other = threading.Event(), threading.Thread(target=second.settle)
    monkeypatch.setattr('swin_dense.errors.logger.info', lambda line: waiting.set())

    def try_rows(rows, device, count):
        other.start()
        assert waiting.wait(60)
        yield 'NMS', Verdict('passed', '')

    monkeypatch.setattr(children, 'try_rows', try_rows)
    first.settle()
    other.join()
    assert second.verdicts == first.verdicts and allowed(second) and not allowed(second, 'label maps')


def test_ranks_keep_what_passed_on_all(trial):
    card = Card(CPU)
    card.settle()
    card.agree([dict(card.verdicts), card.verdicts | {'NMS': Verdict('slower', '')}])
    assert not allowed(card) and allowed(card, 'label maps')
    card.agree([{}])
    assert not allowed(card, 'label maps')


def test_a_missing_compiler_costs_one_line_and_is_not_remembered(trial, monkeypatch):
    lines = []
    with monkeypatch.context() as patch:
        patch.setattr('swin_dense.errors.logger.warning', lines.append)
        patch.setattr(machine, 'triton_obstacle', lambda: 'no C compiler')
        card = Card(CPU)
        assert not (allowed(card) or allowed(card, 'RoIAlign') or trial.held)
    assert lines == ['Running without the GPU kernels: no C compiler'] and allowed(Card(CPU))


def test_the_switch_overrides_the_trial(trial, monkeypatch):
    monkeypatch.setenv('TRITON_INTERPRET', '1')
    trial.outcomes = {'NMS': 'wrong'}

    def kernels():
        return [choose.choose(operation, torch.ones(1)).path == 'triton' for operation in ('NMS', 'label maps')]

    for switch, expected in [('1', [True, True]), ('0', [False, False]), ('', [False, True])]:
        assert not trial.held
        monkeypatch.setenv(choose.SWITCH, switch)
        assert kernels() == expected
    monkeypatch.setenv(choose.SWITCH, 'off')
    with pytest.raises(UserError, match=choose.SWITCH):
        kernels()


def test_doctor_prints_the_verdicts_and_can_try_again(trial, capsys):
    for again, outcome in [(False, 'hung'), (True, 'slower')]:
        trial.outcomes = {'NMS': outcome}
        assert examine('cpu', again)
        assert f'NMS {outcome} 1 ms against 2 ms' in ' '.join(capsys.readouterr().out.split())


@pytest.mark.parametrize(
    'spoil',
    [
        lambda values, gradient, labels: (values, gradient * 1.01, labels),
        lambda values, gradient, labels: (values.index_fill(0, labels[-1:], torch.nan), gradient, labels),
        lambda values, gradient, labels: (values, gradient, labels.clamp(max=97)),
        lambda values, gradient, labels: (values[None], gradient, labels),
    ],
)
def test_a_fault_on_an_awkward_shape_alone_is_found(monkeypatch, tmp_path, spoil):
    monkeypatch.setenv(choose.SWITCH, '')
    monkeypatch.setattr(judge, 'count_launches', count().__next__)
    results = torch.randn(100), torch.randn(100), torch.arange(100)
    odd = {'0': results, '1': spoil(*results)}
    cases = [('ordinary', lambda: results), ('odd', lambda: odd[os.environ[choose.SWITCH]])]
    verdict = judge.judge(cases, CPU, torch.float32, FileLock(tmp_path / 'lock'))
    assert verdict.outcome == 'wrong' and verdict.detail.startswith('odd')


def test_a_kernel_that_did_not_run_does_not_pass(monkeypatch, tmp_path):
    monkeypatch.setenv(choose.SWITCH, '')
    monkeypatch.delenv('TRITON_INTERPRET', raising=False)
    verdict = judge.judge(CASES['box coding'](CPU), CPU, torch.float32, FileLock(tmp_path / 'lock'))
    assert verdict == ('failed', '5000 boxes: no kernel ran')
