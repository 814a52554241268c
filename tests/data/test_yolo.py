import shutil

import pytest

from swin_dense.data.discover import read_folder
from swin_dense.errors import UserError
from tests.data.helpers import CLASSES, assert_is_clean_set, errors, write, write_yolo

PLAIN = 'train: images/train\nval: images/val\nnames: [cat, dog, emu]'


@pytest.mark.parametrize('polygons', [False, True])
@pytest.mark.parametrize(
    ('description', 'images', 'labels'),
    [
        (PLAIN, 'images/{}', 'labels/{}'),
        ('train: ../train/images\nval: ../val/images\ntest: ../test/images\nnc: 3', '{}/images', '{}/labels'),
        ('path: /gone\ntrain: [D:\\set\\images\\train]\nval: /gone/images/val\ntest:', 'images/{}', 'labels/{}'),
        ('train: train\nval: val', '{}', '{}'),
        ('', 'images/{}', 'labels/{}'),
    ],
)
def test_layouts_give_the_clean_samples(tmp_path, description, images, labels, polygons):
    description += '' if 'names' in description else '\nnames:\n  2: emu\n  0: cat\n  1: dog'
    spec = read_folder(write_yolo(tmp_path, description, polygons, images, labels))
    assert_is_clean_set(spec, 'instances' if polygons else 'boxes')


def test_lists_of_images(tmp_path):
    write_yolo(tmp_path, 'train: train.txt\nval: val.txt\nnames: [cat, dog, emu]', False)
    for split in ('train', 'val'):
        write(tmp_path / f'{split}.txt', '\r\n'.join(f'data/images/{split}/{n}.jpg' for n in range(1, 5)))
    assert_is_clean_set(read_folder(tmp_path), 'boxes')
    (tmp_path / 'images/val/2.jpg').unlink()
    assert 'val/2.jpg is missing' in errors(tmp_path)[0]


def test_class_list_instead_of_a_description(tmp_path):
    (write_yolo(tmp_path, '', False) / 'data.yaml').unlink()
    write(tmp_path / 'classes.txt', '\n'.join(CLASSES))
    assert_is_clean_set(read_folder(tmp_path), 'boxes')


def test_names_stay_text(tmp_path):
    write_yolo(tmp_path, PLAIN.replace('cat, dog, emu', 'no, 010, null'), False)
    assert read_folder(tmp_path).classes == ['no', '010', 'null']


@pytest.mark.parametrize('line', ['3 .5 .5 .1 .1', '0 20 20 9 9', '0 .5 .5 .1 .1 .9', 'cat .5 .5 .1 .1', '0 nan 0 1 1'])
def test_a_bad_line_is_named(tmp_path, line):
    write(write_yolo(tmp_path, PLAIN, False) / 'labels/val/2.txt', f'0 .5 .5 .1 .1\n{line}')
    (error,) = errors(tmp_path)
    assert 'val/2.txt: line 2' in error


def test_missing_files_are_named(tmp_path):
    write_yolo(tmp_path, PLAIN, False)
    (tmp_path / 'labels/train/1.txt').unlink()
    (tmp_path / 'images/train/2.jpg').unlink()
    files = {finding.file for finding in read_folder(tmp_path).findings}
    assert files == {str(tmp_path / f'labels/train/{n}.txt') for n in (1, 2)}
    shutil.rmtree(tmp_path / 'images/val')
    assert read_folder(tmp_path).made_split
    shutil.rmtree(tmp_path / 'images/train')
    with pytest.raises(UserError, match='images/train, which is missing'):
        read_folder(tmp_path)
