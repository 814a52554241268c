import random

import pytest

from swin_dense.errors import UserError
from swin_dense.weights.download import CHUNK_BYTES, download
from swin_dense.weights.zoo import MODELS, Entry, published_hash
from tests.weights.helpers import serve


def test_follows_a_redirect_and_writes_every_byte(tmp_path):
    body = random.Random(0).randbytes(2 * CHUNK_BYTES + 17)
    with serve({'/release': '/storage', '/storage': body}) as (url, _):
        path = download(f'{url}/release', tmp_path / 'new' / 'file.bin')
    assert path.read_bytes() == body
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize(('name', 'reason'), [('short', '3 of 10 bytes'), ('absent', '404')])
def test_a_failure_keeps_the_earlier_file(tmp_path, name, reason):
    path = tmp_path / 'file.bin'
    path.write_bytes(b'earlier')
    with serve({'/short': b'abc'}, claimed_length=10) as (url, _), pytest.raises(UserError, match=reason) as error:
        download(f'{url}/{name}', path)
    assert f'Cannot download {url}/{name}' in str(error.value)
    assert path.read_bytes() == b'earlier'
    assert list(tmp_path.iterdir()) == [path]


def test_an_unwritable_place_is_not_blamed_on_the_network(tmp_path):
    (tmp_path / 'file').touch()
    with serve({'/a': b'abc'}) as (url, _), pytest.raises(UserError, match='Cannot write'):
        download(f'{url}/a', tmp_path / 'file' / 'a')


def test_only_http(tmp_path):
    (tmp_path / 'a').touch()
    with pytest.raises(UserError, match='http'):
        download((tmp_path / 'a').as_uri(), tmp_path / 'b')


def test_a_zoo_file_must_match_the_hash_in_its_name(tmp_path, monkeypatch):
    name = '/model-ba7816bf.pth'  # SHA-256 of 'abc', from FIPS 180
    with serve({f'/good{name}': b'abc', f'/bad{name}': b'abd', f'/other{name}': b'abd'}) as (url, _):
        for kind in ('good', 'bad'):
            monkeypatch.setitem(MODELS, kind, Entry(kind, '', '', (0, 0), f'{url}/{kind}{name}'))
        download(f'{url}/good{name}', tmp_path / 'good')
        download(f'{url}/other{name}', tmp_path / 'other')
        with pytest.raises(UserError, match='not ba7816bf'):
            download(f'{url}/bad{name}', tmp_path / 'bad')
    assert sorted(path.name for path in tmp_path.iterdir()) == ['good', 'other']
    assert all(published_hash(model.url) for model in MODELS.values() if model.publisher == 'OpenMMLab')
