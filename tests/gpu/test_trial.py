"""The trial's own cases, on which every kernel must be right. The interpreter takes one awkward case of each."""

import pytest
import torch
from filelock import FileLock

from swin_dense.fast.choose import PATHS
from swin_dense.fast.trial import judge
from swin_dense.fast.trial.cases import CASES
from swin_dense.fast.trial.verdicts import ROWS


@pytest.mark.parametrize('row', ROWS)
def test_the_kernel_is_found_right(device, row, tmp_path, monkeypatch):
    operation, dtype = ROWS[row]
    if device == 'cpu' and dtype != torch.float32:
        pytest.skip('the interpreter is too slow for every type')
    torch.manual_seed(0)
    cases = list(CASES[operation](torch.device(device)))
    if device == 'cpu':
        cases = [cases[-2 if operation == 'Swin blocks' else -1]]
        monkeypatch.setitem(PATHS, 'Swin blocks', ('triton',))
        monkeypatch.setattr(judge, '_seconds', lambda *arguments: 1)
    verdict = judge.judge(cases, torch.device(device), dtype, FileLock(tmp_path / 'lock'))
    assert verdict.outcome in ('passed', 'slower'), verdict
