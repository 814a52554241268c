import argparse
import json
from pathlib import Path

import pytest
from PIL import Image

from swin_dense.cli import check_data
from swin_dense.errors import UserError
from tests.data.helpers import CLASSES, write_coco, write_masks


@pytest.fixture
def check(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr('tempfile.tempdir', str(tmp_path))

    def run(*words):
        parser = argparse.ArgumentParser()
        check_data.add_arguments(parser)
        return check_data.run(parser.parse_args(map(str, words))), capsys.readouterr().out

    return run


def test_json_and_sheet(tmp_path, check):
    status, output = check(write_coco(tmp_path / 'pets'), '--json')
    summary = json.loads(output)
    assert (status, summary['task'], summary['classes'], summary['findings']) == (0, 'instances', CLASSES, [])
    assert [(split['images'], split['objects']) for split in summary['splits'].values()] == [(4, 9), (4, 9)]
    with Image.open(tmp_path / 'work_dirs/check_data/pets.jpg') as sheet:
        assert sheet.width > 1000


def test_errors_set_the_status(tmp_path, check):
    (write_coco(tmp_path / 'pets') / 'val2017/2.jpg').write_bytes(b'')
    status, output = check('pets')
    assert status == 1 and '2.jpg\n    the file is empty' in output


def test_json_is_printed_for_a_folder_that_is_not_understood(tmp_path, check):
    status, output = check(tmp_path, '--json')
    assert status == 1 and 'no labels' in json.loads(output)['findings'][0]['message']


def test_nothing_is_written_into_the_data(tmp_path, check, monkeypatch):
    root = write_masks(tmp_path / 'pets', lambda labels: labels.astype('uint8'))
    before = sorted(root.rglob('*'))
    monkeypatch.chdir(root)
    assert Path(json.loads(check('.', '--json')[1])['sheet']).is_file()
    with pytest.raises(UserError, match='inside the data folder'):
        check('.', '--sheet', 'sheet.jpg')
    assert sorted(root.rglob('*')) == before


def test_the_sheet_never_replaces_a_file_of_the_user(tmp_path, check):
    write_coco(tmp_path / 'pets')
    assert check('pets', '--sheet', 'ours.jpg')[0] == check('pets', '--sheet', 'ours.jpg')[0] == 0
    (tmp_path / 'ours.jpg').write_text('now theirs')
    with pytest.raises(UserError, match=r'ours\.jpg'):
        check('pets', '--sheet', 'ours.jpg')


def test_the_text_gives_sizes_and_shares(tmp_path, check):
    output = check(write_coco(tmp_path / 'pets'))[1]
    assert 'Images: 64 wide, 48 high' in output and '9 small' in output and output.count('33.3%') == 3
