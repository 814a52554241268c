import base64
import io
import json
import pickle

import numpy as np
import pytest
from PIL import Image

from swin_dense.data.discover import read_folder
from swin_dense.errors import UserError
from tests.data.formats.scenes import SEEDS, assert_same_objects, assert_same_pixels, make_scenes, pixels_of, said
from tests.data.helpers import errors, save, write


def shape(thing):
    record = {'label': thing.name, 'points': thing.points.tolist(), 'group_id': None, 'shape_type': 'polygon'}
    if thing.kind == 'box':
        return record | {'shape_type': 'rectangle', 'points': thing.points[[1, 3]].tolist()}
    if thing.kind == 'circle':
        return record | {'shape_type': 'circle', 'points': [thing.centre.tolist(), thing.points[50].tolist()]}
    if thing.kind == 'bitmap':
        (x1, y1, x2, y2), file = thing.box, io.BytesIO()
        Image.fromarray(thing.crop.astype(np.uint8)).save(file, 'PNG')
        mask = base64.b64encode(file.getvalue()).decode()
        return record | {'shape_type': 'mask', 'points': [[x1, y1], [x2 - 1, y2 - 1]], 'mask': mask}
    return record | ({'shape_type': 'oriented_rectangle'} if thing.kind == 'turned' else {})


def write_labelme(root, scenes, apart=False, extra=()):
    for scene in scenes:
        image = scene.save(root / scene.split / ('images' if apart else '') / f'{scene.stem}.jpg')
        content = {
            'version': '5.5.0', 'shapes': [*map(shape, scene.things), *(extra if scene is scenes[2] else ())],
            'imagePath': f'..\\images\\{image.name}' if apart else image.name,
            'imageData': None if apart else base64.b64encode(image.read_bytes()).decode(),
            'imageHeight': scene.size[1], 'imageWidth': scene.size[0],
        }  # fmt: skip
        write(root / scene.split / ('labels' if apart else '') / f'{scene.stem}.json', content)
    return root


@pytest.mark.parametrize('seed', SEEDS)
@pytest.mark.parametrize(
    ('kinds', 'task'), [(['box', 'turned'], 'boxes'), (['polygon', 'circle', 'bitmap'], 'instances')]
)
def test_random_objects_come_back(tmp_path, seed, kinds, task):
    scenes = make_scenes(seed, kinds)
    spec = read_folder(write_labelme(tmp_path, scenes, apart=seed % 2))
    assert_same_objects(spec, scenes, task)
    assert not spec.findings
    assert_same_objects(read_folder(tmp_path, task='instances'), scenes, 'instances')


@pytest.mark.parametrize('seed', SEEDS)
def test_random_shapes_are_painted(tmp_path, seed):
    scenes = make_scenes(seed, ['bitmap', 'box'])
    spec = read_folder(write_labelme(tmp_path, scenes), task='semantic')
    assert_same_pixels(pickle.loads(pickle.dumps(spec)), scenes)


def square(label, left, side=10, **more):
    corners = [[left, left], [left + side, left], [left + side, left + side], [left, left + side]]
    return {'label': label, 'points': corners, **more}


def test_groups_erasers_and_lines(tmp_path):
    line = {'label': 'cat', 'points': [[20, 80], [60, 80]], 'shape_type': 'linestrip'}
    extra = [
        square('cat', 0, group_id=1),
        square('cat', 20, group_id=1),
        square('cat', 40),
        square('_background_', 42, 4),
    ]
    write_labelme(tmp_path, make_scenes(0, ['polygon']), extra=[*extra, square('__ignore__', 60), line])
    spec = read_folder(tmp_path)
    sample = spec.splits['train'][2]
    found = [(item.box, pixels_of(item, sample).sum()) for item in sample.instances]
    assert found == [((0, 0, 30, 30), 200), ((40, 40, 50, 50), 84)]
    assert 'shape 6 is of the type "linestrip"' in said(spec, 'warning')
    labels = read_folder(tmp_path, task='semantic').label_mapping.read(sample.path)
    assert [labels[at, at] for at in (5, 15, 41, 43, 65)] == [1, 0, 1, 0, 255]
    assert labels[72:89:4, 40].tolist() == [0, 1, 1, 1, 0]
    assert read_folder(tmp_path, task='semantic', mask_zero='ignore').label_mapping.read(sample.path)[15, 15] == 255


def test_renumbered_files_keep_their_pictures(tmp_path):
    """Each imagePath now names a neighbour, but the picture inside the file shows which is meant."""
    scenes = make_scenes(0, ['polygon'])
    write_labelme(tmp_path, scenes)
    for suffix in ('jpg', 'json'):
        first, second = (tmp_path / f'train/{scene.stem}.{suffix}' for scene in scenes[:2])
        contents = first.read_bytes(), second.read_bytes()
        second.write_bytes(contents[0]), first.write_bytes(contents[1])
    assert_same_objects(read_folder(tmp_path), scenes, 'instances')


def test_photographs_are_labelled_upright(tmp_path):
    scenes = make_scenes(0, ['polygon'])
    exif = Image.Exif()
    exif[274] = 6
    save(
        write_labelme(tmp_path, scenes) / f'train/{scenes[0].stem}.jpg',
        Image.new('RGB', scenes[0].size[::-1]),
        exif=exif,
    )
    assert_same_objects(read_folder(tmp_path), scenes, 'instances')


def test_what_is_missing_or_damaged_is_named(tmp_path):
    scenes = make_scenes(0, ['polygon'])
    save(write_labelme(tmp_path, scenes) / 'train/unlabelled.jpg')
    assert 'train/unlabelled.jpg is not used' in said(read_folder(tmp_path), 'warning')
    write(tmp_path / 'val/copy.json', (tmp_path / f'val/{scenes[3].stem}.json').read_text())
    assert 'and so does val/copy.json' in errors(tmp_path)[0]
    file = tmp_path / f'train/{scenes[0].stem}.json'
    for content in ('', file.read_text()[:90], json.dumps({'shapes': 1, 'imagePath': ''})):
        with pytest.raises(UserError, match=file.name):
            read_folder(write(file, content).parents[1])


def test_the_file_of_a_deleted_image_is_named_and_left_out(tmp_path):
    scenes = make_scenes(0, ['polygon'])
    (write_labelme(tmp_path, scenes, apart=True) / f'train/images/{scenes[1].stem}.jpg').unlink()
    spec = read_folder(tmp_path)
    assert_same_objects(spec, [scenes[0], *scenes[2:]], 'instances')
    assert f'{scenes[1].stem}.json is not used' in said(spec, 'warning')


def test_files_without_their_images_use_the_pictures_inside_them(tmp_path, monkeypatch):
    monkeypatch.setenv('XDG_CACHE_HOME', str(tmp_path / 'cache'))
    scenes = make_scenes(0, ['polygon'], splits='ab')
    root = write_labelme(tmp_path / 'data', scenes)
    pictures = {path.read_bytes() for path in root.glob('*/*.jpg')}
    for path in root.glob('*/*.jpg'):
        path.unlink()
    before, spec = sorted(root.rglob('*')), read_folder(root)
    assert_same_objects(spec, scenes, 'instances', made_split=True)
    assert {sample.path.read_bytes() for samples in spec.splits.values() for sample in samples} == pictures
    assert sorted(root.rglob('*')) == before
    monkeypatch.setenv('XDG_CACHE_HOME', str(tmp_path / 'another'))
    assert read_folder(root.rename(tmp_path / 'moved')).held_out == spec.held_out


def test_names_that_differ_only_in_spelling_are_pointed_out(tmp_path):
    write_labelme(
        tmp_path, make_scenes(0, ['polygon']), extra=[square('Fire_engine', 0), square(' fire\xa0engine', 20)]
    )
    assert "shot 2.2.json: 'Fire_engine', 'fire engine' count as different" in said(read_folder(tmp_path), 'warning')
