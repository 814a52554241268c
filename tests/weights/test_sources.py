import dataclasses
import json
import selectors
import socket
import subprocess
import sys
from argparse import Namespace
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest
import torch
from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

from swin_dense.cli import models
from swin_dense.errors import UserError
from swin_dense.weights import zoo
from swin_dense.weights.read import read_checkpoint
from swin_dense.weights.sources import cache_path, check_source, resolve
from tests.weights.helpers import serve

ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv('SWIN_DENSE_CACHE', str(tmp_path / 'cache'))
    monkeypatch.chdir(tmp_path)
    return tmp_path / 'cache'


def test_urls_with_one_file_name_are_cached_apart_and_fetched_once(cache):
    with serve({'/a/best.pth': b'a', '/b/best.pth': b'b'}) as (url, requests):
        paths = [resolve(f'{url}/{folder}/best.pth') for folder in 'abab']
    assert [path.read_bytes() for path in paths] == [b'a', b'b', b'a', b'b']
    assert len(requests) == 2
    assert all(path.is_relative_to(cache) for path in paths)


@pytest.mark.parametrize(('ending', 'name'), [('a.safetensors?x=1/2', 'a.safetensors'), ('..', 'checkpoint.pth')])
def test_cached_file_names(cache, ending, name):
    path = cache_path(f'http://127.0.0.1/{ending}')
    assert (path.parent.parent, path.name) == (cache, name)


def test_a_zoo_name_downloads_even_beside_a_folder_of_that_name(monkeypatch, capsys):
    name = 'cascade_swin_t_coco'
    Path(name).mkdir()
    with serve({'/cascade.pth': b'weights'}) as (url, _):
        monkeypatch.setitem(zoo.MODELS, name, dataclasses.replace(zoo.MODELS[name], url=f'{url}/cascade.pth'))
        assert resolve(name).read_bytes() == b'weights'
    models.run(Namespace(markdown=False))
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines() if line.endswith('yes')] == [name]


@pytest.mark.parametrize(
    ('source', 'message'),
    [
        ('runs/best.pth', 'runs/best.pth is neither a file nor a zoo name'),
        ('cascade_swin_tiny_coco', 'Did you mean cascade_swin_t_coco'),
        ('htcpp_swin_l_coco', 'No weights were published'),
        ('upernet_swin_l_ade20k', 'upernet_swin_l_22k_ade20k'),
        ('hf://timm', 'hf://owner/repo'),
        ('s3://bucket/best.pth', 'Cannot read the address'),
        ('.', 'is a folder'),
    ],
)
def test_mistakes(source, message):
    with pytest.raises(UserError, match=message):
        check_source(source)


def test_checking_and_listing_import_no_heavy_library():
    code = (
        'import sys, swin_dense.cli.models, swin_dense.weights.sources as sources\n'
        'sources.check_source("hf://a/b"); sources.check_source("cascade_swin_t_coco")\n'
        'assert not {"torch", "huggingface_hub", "tqdm"} & set(sys.modules)'
    )
    subprocess.run([sys.executable, '-c', code], check=True, cwd=ROOT)


def test_hub_repository_without_safetensors(tmp_path, monkeypatch):
    def fetch(repo, name, cache_dir):
        if not (tmp_path / name).exists():
            raise EntryNotFoundError('404')
        return str(tmp_path / name)

    monkeypatch.setattr(huggingface_hub, 'hf_hub_download', fetch)
    torch.save({'weight': torch.ones(1)}, 'pytorch_model.bin')
    assert read_checkpoint('hf://owner/repo').classes is None
    Path('config.json').write_text(json.dumps({'id2label': {'10': 'c', '2': 'bed ', '0': 'a'}}))
    assert read_checkpoint('hf://owner/repo').classes == ['a', 'bed', 'c']
    with pytest.raises(UserError, match=r'other\.pth of hf://owner/repo'):
        resolve('hf://owner/repo/other.pth')


def test_an_endless_hub_timeout_fits_the_systems_poll(tmp_path, monkeypatch):
    def fetch(repo, name, cache_dir):
        with selectors.DefaultSelector() as selector, socket.socket(type=socket.SOCK_DGRAM) as ready:
            selector.register(ready, selectors.EVENT_WRITE)
            assert selector.select(huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT)
        return str(tmp_path / name)

    monkeypatch.setattr(huggingface_hub.constants, 'HF_HUB_ETAG_TIMEOUT', 10**9)
    monkeypatch.setattr(huggingface_hub, 'hf_hub_download', fetch)
    assert resolve('hf://owner/repo/a.pth') == tmp_path / 'a.pth'


def test_readme_shows_the_zoo():
    readme = (ROOT / 'checkpoints' / 'README.md').read_text()
    assert models.markdown_table() in readme, 'paste in the output of `swin-dense models --markdown`'


def test_every_zoo_name_has_a_shipped_config():
    shipped = {path.stem for path in (ROOT / 'configs').glob('*.py')}
    assert {model.config for model in zoo.MODELS.values()} | set(zoo.UNRELEASED) <= shipped
    assert set(zoo.UNRELEASED.values()) <= set(zoo.MODELS)


def test_imagenet_sources_are_models_that_timm_publishes():
    timm = pytest.importorskip('timm')
    for arch in ('tiny', 'small', 'base', 'large'):
        for window in (4, 7, 12, 16):
            for dataset in ('imagenet', 'imagenet22k'):
                name = zoo.imagenet_source(arch, window, dataset).removeprefix('hf://timm/')
                assert timm.get_pretrained_cfg(name).hf_hub_id == f'timm/{name}'
    assert zoo.imagenet_source('tiny', 12) == 'hf://timm/swin_tiny_patch4_window7_224.ms_in1k'
    assert zoo.imagenet_source('large', 12) == 'hf://timm/swin_large_patch4_window12_384.ms_in22k'
    with pytest.raises(UserError, match='imagenet22k'):
        zoo.imagenet_source('large', 7, 'imagenet1k')


def test_a_refusal_of_the_hub_is_not_blamed_on_the_connection(monkeypatch):
    def fetch(repo, name, cache_dir):
        refusal = OSError('403 Forbidden')
        refusal.response = SimpleNamespace(status_code=403)
        raise LocalEntryNotFoundError('Please check your connection and try again.') from refusal

    monkeypatch.setattr(huggingface_hub, 'hf_hub_download', fetch)
    with pytest.raises(UserError, match='403: it is absent, private or gated') as error:
        resolve('hf://owner/repo')
    assert 'connection' not in str(error.value)
