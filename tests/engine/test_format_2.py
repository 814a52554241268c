"""Runs in checkpoint format 2. They are never regenerated: they stand for the ones that users keep."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from swin_dense import load
from swin_dense.apis.evaluate import evaluate
from swin_dense.apis.train import train
from tests.processes import read

KEPT = Path(__file__).with_name('format_2')


@pytest.fixture(params=['det', 'seg'])
def run(request, tmp_path):
    folder = shutil.copytree(KEPT / request.param, tmp_path / request.param)
    (folder / 'config.txt').rename(folder / 'config.py')
    return folder


@pytest.mark.parametrize(('name', 'with_config'), [('best.pth', False), ('last.pth', True)])
def test_they_open_whole_and_predict_the_same(run, name, with_config):
    expected, stored, seen = np.load(run / 'predicted.npz'), read(run / name), []
    model = load(run / name, run / 'config.py' if with_config else None, device='cpu')
    assert stored['meta']['format_version'] == 2
    assert list(model.class_names) == stored['meta']['dataset_meta']['classes']
    assert all(torch.equal(value, stored['state_dict'][key]) for key, value in model.network.state_dict().items())
    model.network.backbone.register_forward_hook(lambda module, inputs, maps: seen.append(maps[0]))
    result = model(expected['image'])
    for part in set(expected) - {'image'}:
        found = seen[0] if part == 'features' else getattr(result, part)
        np.testing.assert_allclose(np.asarray(found, float), expected[part], atol=2e-3)


def test_they_are_tested_and_resumed(run, tiny):
    data, stored = tiny[run.name]['data'], read(run / 'last.pth')['training']
    tested = evaluate(run / 'config.py', run / 'last.pth', run / 'test', data=data)
    recorded = json.loads((KEPT / run.name / 'scores.json').read_bytes())
    assert {name: tested[name] for name in recorded} == pytest.approx(recorded, abs=1e-3)
    train(run / 'config.py', run, resume=True, data=data, iters=4, device='cpu')
    training = read(run / 'last.pth')['training']
    assert [point['step'] for point in training['history']['training']] == [1, 2, 3, 4]
    assert training['optimizer'].keys() == stored['optimizer'].keys()
    assert {float(state['step']) for state in training['optimizer'].values()} == {4}
