"""Files that release 0.1 wrote. They are never regenerated: they stand for the ones that users keep."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from mmengine import Config

from swin_dense import load
from swin_dense.apis.evaluate import evaluate
from swin_dense.apis.train import train
from swin_dense.config.write import write_config
from tests.processes import read

KEPT = Path(__file__).with_name('format_1')


@pytest.fixture(params=['det', 'seg'])
def run(request, tmp_path):
    """The segmenter was trained with EMAHook, and with a `bgr_to_rgb=True` that swapped its colours."""
    folder = shutil.copytree(KEPT / request.param, tmp_path / request.param)
    (folder / 'config.txt').rename(folder / 'config.py')
    return folder


@pytest.mark.parametrize('with_config', [False, True])
def test_they_predict_the_same(run, with_config):
    expected, seen = np.load(run / 'predicted.npz'), []
    model = load(run / 'last.pth', run / 'config.py' if with_config else None, device='cpu')
    model.network.backbone.register_forward_hook(lambda module, inputs, maps: seen.append(maps[0]))
    result = model(expected['image'])
    for name in set(expected) - {'image'}:
        found = seen[0] if name == 'features' else getattr(result, name)
        np.testing.assert_allclose(np.asarray(found, float), expected[name], atol=2e-3)


def test_they_are_tested_and_resumed(run, tiny):
    data, stored = tiny[run.name]['data'], read(run / 'last.pth')
    tested = evaluate(run / 'config.py', run / 'last.pth', run / 'test', data=data)
    assert train(run / 'config.py', run, resume=True, data=data, device='cpu') == tested
    train(run / 'config.py', run, resume=True, data=data, iters=4, device='cpu')
    assert not (run / 'config.resumed.py').exists()
    training = read(run / 'last.pth')['training']
    assert [point['step'] for point in training['history']['training']] == [1, 2, 3, 4]
    assert training['optimizer'].keys() == stored['training']['optimizer'].keys()
    assert {float(state['step']) for state in training['optimizer'].values()} == {4}


def test_the_first_one_opens_whole_and_resumes(tiny, tmp_path):
    old = Path(shutil.copy(KEPT / 'first.pth', tmp_path / 'last.pth'))
    content, model = read(old), load(old, device='cpu')
    assert model.class_names == ['background', 'disc', 'square', 'star']
    assert all(torch.equal(value, content['state_dict'][key]) for key, value in model.network.state_dict().items())
    write_config(Config(content['meta']['config']), tmp_path / 'config.py')
    train(tmp_path / 'config.py', tmp_path, resume=True, data=tiny['seg']['data'], iters=4, device='cpu')
    assert [point['step'] for point in read(old)['training']['history']['training']] == [1, 2, 3, 4]


def test_the_split_beside_a_checkpoint_is_the_one_that_is_scored(tiny, tmp_path):
    run = shutil.copytree(KEPT / 'seg', tmp_path / 'run')
    data = shutil.copytree(tiny['seg']['data'], tmp_path / 'data', ignore=shutil.ignore_patterns('validation'))
    held_out = [str(Path('data', path.relative_to(data)).resolve()) for path in sorted(data.rglob('*.jpg'))[:7]]
    (run / 'split.json').write_text(json.dumps({'val': held_out}))
    evaluate(shutil.move(run / 'config.txt', run / 'config.py'), run / 'last.pth', tmp_path / 'test', data=data)
    assert '7 val images' in (tmp_path / 'test/log.txt').read_text()
