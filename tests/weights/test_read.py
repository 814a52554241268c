import argparse
import io
import random
import sys
import types
import zipfile

import numpy as np
import pytest
import torch
from mmengine.config import ConfigDict
from mmengine.logging import HistoryBuffer, MessageHub
from safetensors.torch import save, save_file
from torch.serialization import get_safe_globals, safe_globals
from torch.utils.serialization import config as serialization_config

from swin_dense.errors import UserError
from swin_dense.weights.read import FORMAT_VERSION, read_checkpoint

WEIGHTS = {'backbone.weight': torch.arange(6.0)}


@pytest.fixture
def path(tmp_path):
    return tmp_path / 'checkpoint.pth'


class Call:
    """Pickles as a call of `function`."""

    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


@pytest.mark.parametrize(
    ('content', 'classes'),
    [
        (WEIGHTS, None),
        ({'model': WEIGHTS, 'epoch': 3}, None),
        ({'state_dict': WEIGHTS, 'meta': None}, None),
        ({'state_dict': WEIGHTS, 'meta': {'CLASSES': ('wall', 'bed ')}}, ['wall', 'bed']),
        ({'state_dict': WEIGHTS, 'meta': {'dataset_meta': {'classes': 'person'}}}, ['person']),
        ({'state_dict': WEIGHTS, 'meta': {'format_version': 1, 'dataset_meta': {'classes': ['a']}}}, ['a']),
    ],
)
def test_containers(path, content, classes):
    torch.save(content, path)
    checkpoint = read_checkpoint(path)
    torch.testing.assert_close(checkpoint.state_dict, WEIGHTS)
    assert (checkpoint.classes, checkpoint.source, set(checkpoint.content)) == (classes, str(path), set(content))


def test_safetensors_in_a_folder(tmp_path):
    save_file(WEIGHTS, tmp_path / 'model.safetensors')
    torch.testing.assert_close(read_checkpoint(tmp_path).state_dict, WEIGHTS)


@pytest.mark.parametrize('zipped', [True, False])
def test_training_files_of_other_libraries(path, zipped, monkeypatch):
    yacs = types.ModuleType('yacs.config')
    yacs.CfgNode = type('CfgNode', (dict,), {'__module__': 'yacs.config'})
    monkeypatch.setitem(sys.modules, 'yacs', types.ModuleType('yacs'))
    monkeypatch.setitem(sys.modules, 'yacs.config', yacs)
    config = yacs.CfgNode(MODEL=yacs.CfgNode(NAME='swin'))
    config.__dict__['__immutable__'] = True
    hub = MessageHub('saved')
    hub.update_scalar('train/loss', 0.5)
    hub.update_info('best_score', np.float64(44.5))
    meta = {'dataset_meta': ConfigDict(classes=('a', 'b'), palette=np.zeros((2, 3), np.uint8))}
    content = dict(
        state_dict=WEIGHTS, meta=meta, message_hub=hub.state_dict(), config=config, args=argparse.Namespace()
    )
    torch.save(content, path, _use_new_zipfile_serialization=zipped)

    allowed, statistics = set(get_safe_globals()), dict(HistoryBuffer._statistics_methods)
    checkpoint = read_checkpoint(path)
    torch.testing.assert_close(checkpoint.state_dict, WEIGHTS)
    assert checkpoint.classes == ['a', 'b']
    assert (set(get_safe_globals()), HistoryBuffer._statistics_methods) == (allowed, statistics)
    with pytest.raises(Exception, match=r'Weights only load failed|Cannot use ``weights_only=True``'):
        torch.load(path, weights_only=True)


def test_files_pickled_with_numpy_1(path):
    stream = io.BytesIO()
    torch.save({'state_dict': WEIGHTS, 'meta': {'score': np.float32(1), 'palette': np.ones(3)}}, stream)
    with zipfile.ZipFile(stream) as new, zipfile.ZipFile(path, 'w') as old:
        for name in new.namelist():
            old.writestr(name, new.read(name).replace(b'numpy._core', b'numpy.core'))
    torch.testing.assert_close(read_checkpoint(path).state_dict, WEIGHTS)


@pytest.mark.parametrize('zipped', [True, False])
@pytest.mark.parametrize('kind', ['exec', 'open', 'getattr'])
def test_planted_calls_are_refused_even_when_the_process_allows_them(path, tmp_path, monkeypatch, kind, zipped):
    marker = tmp_path / 'ran'
    call = {
        'exec': Call(exec, f'open({str(marker)!r}, "w").close()'),
        'open': Call(open, str(marker), 'w'),
        'getattr': Call(getattr, HistoryBuffer, '__init__'),
    }[kind]
    torch.save({'state_dict': WEIGHTS, 'meta': {'note': call}}, path, _use_new_zipfile_serialization=zipped)
    monkeypatch.setenv('TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD', '1')
    with safe_globals([exec, open, getattr]):
        with pytest.raises(UserError, match=f'would run code .*{kind}'):
            read_checkpoint(path)
        assert getattr in get_safe_globals()
    assert not marker.exists()


@pytest.mark.filterwarnings('ignore:Detected pickle protocol')
@pytest.mark.parametrize('name', ['a.pth', 'a.safetensors'])
def test_truncated_and_foreign_files(tmp_path, name):
    stream = io.BytesIO()
    torch.save(WEIGHTS, stream)
    whole = stream.getvalue() if name.endswith('.pth') else save(WEIGHTS)
    chance = random.Random(0)
    cut = [whole[: chance.randrange(len(whole))] for _ in range(20)]
    noise = [chance.randbytes(64) for _ in range(20)]
    for content in [b'', b'<!DOCTYPE html><html>', b'class,score\ncat,1\n', *cut, *noise]:
        (tmp_path / name).write_bytes(content)
        with pytest.raises(UserError, match=f'{name} is cut short, damaged, or not a checkpoint'):
            read_checkpoint(tmp_path / name)


@pytest.mark.filterwarnings('ignore:Detected pickle protocol')
def test_the_format_before_zip_files(path):
    whole = torch.arange(12.0)
    weights = dict(a=whole.view(3, 4).T, b=whole[5:], c=whole.half(), d=torch.tensor(3), e=whole[:0].clone())
    torch.save({'state_dict': weights}, path, _use_new_zipfile_serialization=False)
    torch.testing.assert_close(read_checkpoint(path).state_dict, weights, rtol=0, atol=0)
    content = path.read_bytes()
    for length in range(0, len(content), 7):
        path.write_bytes(content[:length])
        with pytest.raises(UserError, match='cut short'):
            read_checkpoint(path)


@pytest.mark.parametrize('content', [torch.ones(2), [1], {}, {'state_dict': {}}, {'state_dict': {'a': 1}}])
def test_files_without_weights(path, content):
    torch.save(content, path)
    with pytest.raises(UserError, match='holds no weights'):
        read_checkpoint(path)


def test_a_newer_format(path):
    torch.save({'state_dict': WEIGHTS, 'meta': {'format_version': FORMAT_VERSION + 1}}, path)
    with pytest.raises(UserError, match='Upgrade'):
        read_checkpoint(path)


def test_damage_in_the_middle_is_named(path):
    torch.save({'weight': torch.ones(9000)}, path)
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    with pytest.raises(UserError, match=f'{path.name} is damaged: the checksum'):
        read_checkpoint(path)


def test_a_file_saved_without_checksums_is_not_damaged(path):
    with serialization_config.patch({'save.compute_crc32': False}):
        torch.save({'weight': torch.ones(9)}, path)
    assert read_checkpoint(path).state_dict['weight'].sum() == 9
