import shutil

import numpy as np
import pytest

from swin_dense.data.discover import read_folder
from swin_dense.errors import UserError
from tests.data.formats.scenes import NAMES, SEEDS, assert_same_objects, make_scenes, said
from tests.data.helpers import CLASSES, assert_is_clean_set, errors, save, write, write_yolo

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


@pytest.mark.parametrize('line', ['3 .5 .5 .1 .1', '0 20 20 9 9', '0 .5 .5 .1', 'cat .5 .5 .1 .1', '0 0 0 1 0 1 1 0'])
def test_a_bad_line_is_named(tmp_path, line):
    write(write_yolo(tmp_path, PLAIN, False) / 'labels/val/2.txt', f'0 .5 .5 .1 .1\n{line}')
    (error,) = errors(tmp_path)
    assert 'val/2.txt: line 2' in error


def test_missing_files_are_named(tmp_path):
    write_yolo(tmp_path, PLAIN, False)
    (tmp_path / 'labels/train/1.txt').unlink()
    (tmp_path / 'images/train/2.jpg').unlink()
    files = {finding.file for finding in read_folder(tmp_path).findings}
    assert files == {str(tmp_path / 'images/train/1.jpg'), str(tmp_path / 'labels/train/2.txt')}
    shutil.rmtree(tmp_path / 'images/val')
    assert read_folder(tmp_path).made_split
    shutil.rmtree(tmp_path / 'images/train')
    with pytest.raises(UserError, match='images/train, which is missing'):
        read_folder(tmp_path)


def rows(scene, extra=''):
    lines = []
    for thing in scene.things:
        points = [thing.centre, thing.half * 2] if thing.kind == 'box' else thing.points
        numbers = (np.array(points) / scene.size).ravel()
        lines.append(f'{NAMES.index(thing.name)} {" ".join(f"{number:.6f}" for number in numbers)}{extra}\r\n')
    return ''.join(lines)


@pytest.mark.parametrize(
    ('seed', 'kind', 'extra', 'setting'),
    [
        (0, 'box', '', ''),
        (1, 'box', ' 7', ''),
        (2, 'box', ' 0.93 12', ''),
        (3, 'box', ' .1 .2 .3 .4', 'kpt_shape: [2, 2]'),
        (4, 'box', ' .1 .2 2 0 0 0', ''),
        (5, 'box', ' .1 .2 2.000000' * 3, ''),
        (6, 'polygon', '', ''),
        (7, 'polygon', ' 0.93', ''),
        (8, 'turned', '', ''),
    ],
)
def test_random_objects_come_back(tmp_path, seed, kind, extra, setting):
    scenes = make_scenes(seed, [kind])
    for scene in scenes:
        scene.save(tmp_path / f'images/{scene.split}/day 1/{scene.stem}.JPG')
        write(tmp_path / f'labels/{scene.split}/day 1/{scene.stem}.txt', '\ufeff' + rows(scene, extra))
    write(tmp_path / 'pets.yml', f'train: images/train\nval: images/val\nnames: {NAMES}\n{setting}')
    assert_same_objects(read_folder(tmp_path), scenes, 'boxes' if kind == 'box' else 'instances')


@pytest.mark.parametrize('seed', SEEDS)
def test_random_darknet_exports_come_back(tmp_path, seed):
    scenes = make_scenes(seed, ['box'])
    for split, subset in (('train', 'Train'), ('val', 'Validation')):
        for number, scene in enumerate(scene for scene in scenes if scene.split == split):
            scene.save(tmp_path / f'obj_{subset}_data/frame_{number}.PNG')
            write(tmp_path / f'obj_{subset}_data/frame_{number}.txt', rows(scene))
        write(tmp_path / f'{subset}.txt', ''.join(f'data/obj_{subset}_data/frame_{n}.PNG\n' for n in range(3)))
    write(tmp_path / 'obj.names', '\n'.join(NAMES))
    lines = ['classes = 3', 'Train = data/Train.txt', 'Validation = data/Validation.txt', 'names = data/obj.names']
    write(tmp_path / 'obj.data', '\n'.join([*lines, 'backup = backup/']))
    spec = read_folder(tmp_path)
    assert_same_objects(spec, scenes, 'boxes')
    assert not spec.findings
    (tmp_path / 'obj.data').unlink()
    assert_same_objects(read_folder(tmp_path), scenes, 'boxes')


def test_nc_alone(tmp_path):
    write_yolo(tmp_path, 'train: images/train\nval: images/val\nnc: 3', False)
    assert read_folder(tmp_path).classes == ['class_0', 'class_1', 'class_2']
    (tmp_path / 'data.yaml').unlink()
    with pytest.raises(UserError, match='nothing names the classes'):
        read_folder(tmp_path)


def homes(spec):
    return [{sample.path.parents[2].name for sample in samples} for samples in spec.splits.values()]


@pytest.mark.parametrize(
    ('description', 'expected'),
    [
        ('path: ../b\ntrain: images/train\nval: images/val', [{'b'}, {'b'}]),
        ('path: {b}\ntrain: images/train\nval: images/val', [{'b'}, {'b'}]),
        ('path: a\ntrain: images/train\nval: images/val', [{'a'}, {'a'}]),
        ('train: [images/train, ../b/images/train]\nval: {b}/images/val', [{'a', 'b'}, {'b'}]),
        ('train: images/train\nval: list.txt', [{'a'}, {'b'}]),
    ],
)
def test_stated_paths_win_over_local_namesakes(tmp_path, description, expected):
    other = write_yolo(tmp_path / 'b', '', False)
    root = write_yolo(tmp_path / 'a', description.format(b=other) + '\nnames: [cat, dog, emu]', False)
    write(root / 'list.txt', f'{other}/images/val/1.jpg')
    assert homes(read_folder(root)) == expected


def test_a_missing_folder_is_not_replaced_by_another_entry(tmp_path):
    write_yolo(tmp_path, PLAIN.replace('images/train', '[images/train, ../gone/images/train]'), False)
    with pytest.raises(UserError, match='gone/images/train, which is missing'):
        read_folder(tmp_path)


def test_dirt_is_cleaned_and_reported_once_for_each_kind(tmp_path):
    for file in write_yolo(tmp_path, PLAIN, False).glob('labels/*/[12].txt'):
        write(file, f'{file.read_text()}\n{file.read_text().splitlines()[0]}\n0 nan .5 .1 .1\n1 0 0 0 0\n')
    spec = read_folder(tmp_path)
    assert_is_clean_set(spec, 'boxes')
    files = [f'labels/{split}/{n}.txt' for split in ('train', 'val') for n in (1, 2)]
    assert [f.places for f in spec.findings] == [tuple(f'{file} line {line}' for file in files) for line in (4, 5, 6)]


def test_unused_files_are_named(tmp_path):
    write_yolo(tmp_path, PLAIN, False)
    save(tmp_path / 'images/extra/9.jpg'), write(tmp_path / 'labels/extra/9.txt', '0 .5 .5 .1 .1')
    assert all(name in said(read_folder(tmp_path)) for name in ('images/extra/9.jpg', 'labels/extra/9.txt'))
    save(tmp_path / 'images/val/1.png')
    assert 'fits both 1.jpg and 1.png' in errors(tmp_path)[0]


def test_labels_in_an_unusual_place_are_taken_only_if_their_names_are_unique(tmp_path):
    scenes = make_scenes(0, ['box'])
    write(tmp_path / 'classes.txt', '\n'.join(NAMES))
    for scene in scenes:
        scene.save(tmp_path / f'{scene.split}/{scene.stem}.jpg')
        write(tmp_path / f'obj_data/{scene.stem}.txt', rows(scene))
    assert_same_objects(read_folder(tmp_path), scenes, 'boxes')
    save(tmp_path / f'val/{scenes[0].stem}.jpg')
    assert f'obj_data/{scenes[0].stem}.txt is not used' in said(read_folder(tmp_path), 'warning')
