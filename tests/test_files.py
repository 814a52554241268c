import errno
import os
import shutil

import pytest

from swin_dense.errors import UserError
from swin_dense.files import OutputFolder, claim_output, write_output


def write(path, content=b'ours'):
    with write_output(path) as file:
        file.write(content)


def test_our_own_file_is_replaced_also_in_a_copy_of_its_folder(tmp_path):
    write(tmp_path / 'a/file')
    shutil.copytree(tmp_path / 'a', tmp_path / 'b', copy_function=shutil.copyfile)
    claim_output(tmp_path / 'b/file')
    write(tmp_path / 'b/file', b'newer')
    assert (tmp_path / 'b/file').read_bytes() == b'newer'


@pytest.mark.parametrize('attempt', [write, claim_output])
@pytest.mark.parametrize('edited', [False, True])
def test_the_users_file_stays(tmp_path, attempt, edited):
    if edited:
        write(tmp_path / 'file')
    (tmp_path / 'file').write_bytes(b'mine')
    with pytest.raises(UserError, match='file has been changed' if edited else 'file is not from swin_dense'):
        attempt(tmp_path / 'file')
    assert (tmp_path / 'file').read_bytes() == b'mine'


def test_a_recognised_file_is_taken_over_once(tmp_path):
    (tmp_path / 'file').write_bytes(b'from before the manifest')
    claim_output(tmp_path / 'file', lambda path: True)
    (tmp_path / 'file').write_bytes(b'edited')
    with pytest.raises(UserError, match='has been changed'):
        claim_output(tmp_path / 'file', lambda path: True)


def test_a_log_stays_ours_as_it_grows(tmp_path):
    OutputFolder(tmp_path).log('log.txt').write_text('a line')
    assert OutputFolder(tmp_path).is_free('log.txt')


def test_a_read_only_folder_is_refused_at_once(tmp_path, monkeypatch):
    monkeypatch.setattr(os, 'access', lambda *_: False)
    with pytest.raises(UserError, match='read-only'):
        claim_output(tmp_path / 'new/file')


def test_a_full_disk_keeps_the_earlier_file_replaceable(tmp_path):
    write(tmp_path / 'file')
    with pytest.raises(UserError, match='No space'), write_output(tmp_path / 'file'):
        raise OSError(errno.ENOSPC, 'No space left on device')
    assert (tmp_path / 'file').read_bytes() == b'ours'
    write(tmp_path / 'file', b'newer')
