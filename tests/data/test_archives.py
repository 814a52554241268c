import argparse
import threading
import zipfile
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest

from swin_dense.cli import download
from swin_dense.data.discover import read_folder
from swin_dense.errors import UserError
from tests.data.helpers import assert_is_clean_set, write, write_coco

ADE_FILE = 'ADEChallengeData2016/objectInfo150.txt'


@pytest.fixture
def fetch(tmp_path, monkeypatch):
    """Run the command against a loopback server of tmp_path/served."""
    monkeypatch.setenv('no_proxy', '127.0.0.1')
    (tmp_path / 'served').mkdir()
    with HTTPServer(('127.0.0.1', 0), partial(SimpleHTTPRequestHandler, directory=tmp_path / 'served')) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()

        def run(*words):
            parser = argparse.ArgumentParser()
            download.add_arguments(parser)
            mirror = f'http://127.0.0.1:{server.server_port}'
            download.run(parser.parse_args([*words, '--root', str(tmp_path / 'data'), '--mirror', mirror]))

        yield run
        server.shutdown()


def pack(path, members):
    path.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path, 'w') as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return path


def test_coco_is_laid_out_for_training(tmp_path, fetch):
    source = write_coco(tmp_path / 'source')
    for name in ('train2017', 'val2017', 'annotations_trainval2017'):
        files = (source / name.split('_')[0]).iterdir()
        pack(tmp_path / f'served/{name}.zip', {str(path.relative_to(source)): path.read_bytes() for path in files})
    maps = {f'{split}2017/{n}.png': '' for split in ('train', 'val') for n in range(1, 5)}
    pack(tmp_path / 'served/stuffthingmaps_trainval2017.zip', maps)
    pack(tmp_path / 'served/test2017.zip', {'test2017/1.jpg': ''})
    pack(tmp_path / 'served/image_info_test2017.zip', {'annotations/image_info_test-dev2017.json': '{}'})
    fetch('coco', '--val-only')
    assert sorted(path.name for path in (tmp_path / 'data/coco').iterdir()) == ['annotations', 'val2017']
    (tmp_path / 'served/val2017.zip').unlink()  # what is there is not fetched again
    fetch('coco', '--stuff', '--test-dev')
    spec = read_folder(tmp_path / 'data/coco')
    assert_is_clean_set(spec, 'instances')
    assert spec.splits['train'][0].mask_path.is_file()
    assert (tmp_path / 'data/coco/annotations/image_info_test-dev2017.json').is_file()


def test_existing_files_are_kept(tmp_path, fetch):
    members = {'annotations/instances_train2017.json': 'new', 'annotations/instances_val2017.json': 'new'}
    supplied = pack(tmp_path / 'data/coco/annotations_trainval2017.zip', members)
    edited = write(tmp_path / 'data/coco/annotations/instances_train2017.json', 'edited')
    with pytest.raises(UserError, match=r'val2017\.zip.*404'):
        fetch('coco')
    assert supplied.is_file() and edited.read_text() == 'edited'
    assert edited.with_name('instances_val2017.json').read_text() == 'new'


def test_ade20k(tmp_path, fetch):
    pack(tmp_path / 'served/ADEChallengeData2016.zip', {ADE_FILE: 'names'})
    fetch('ade20k')
    assert (tmp_path / 'data/ade' / ADE_FILE).read_text() == 'names'


@pytest.mark.parametrize('members', [{ADE_FILE: '', '../outside.txt': ''}, {'other.txt': ''}, None])
def test_a_wrong_archive_leaves_nothing_unpacked(tmp_path, fetch, members):
    file = tmp_path / 'served/ADEChallengeData2016.zip'
    pack(file, members) if members else write(file, 'a page of HTML')
    with pytest.raises(UserError, match='not the expected archive'):
        fetch('ade20k')
    assert [path.name for path in (tmp_path / 'data').rglob('*')] == ['ade', file.name]
