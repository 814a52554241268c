from itertools import groupby
from urllib.parse import quote

import numpy as np
import pytest

from swin_dense.data.discover import read_folder
from swin_dense.errors import UserError
from tests.data.formats.scenes import NAMES, SEEDS, assert_same_objects, assert_same_pixels, make_scenes, said
from tests.data.formats.test_cvat import coco_export
from tests.data.formats.test_voc import label_studio, xml
from tests.data.formats.test_yolo import rows
from tests.data.helpers import errors, save, write

# By how the image came into the project: its address there, its name in an export, and the user's own file.
SOURCES = {
    'upload': lambda stem: (
        f'/data/upload/3/0a1b2c3d-{stem.replace(" ", "_")}.jpg',
        f'0a1b2c3d-{stem.replace(" ", "_")}',
    ),
    'local files': lambda stem: (f'/data/local-files/?d=pets%5C{quote(stem)}.jpg', f'9f8e7d6c__pets%5C{quote(stem)}'),
    'cloud': lambda stem: (f's3://bucket/{quote(stem)}.jpg?signature=1.png', f'9f8e7d6c__{quote(stem)}'),
}


def encode(pixels):
    """RGBA values in blocks: runs of one value, and the coloured pixels one by one."""
    values = np.where(pixels[..., None], [200, 0, 30, 153], 0).ravel().tolist()
    bits = f'{len(values):032b}{7:05b}' + ''.join(f'{width - 1:04b}' for width in (3, 4, 8, 16))
    for painted, block in groupby(range(len(values)), lambda index: pixels.flat[index // 4]):
        block = [values[index] for index in block]
        bits += f'{int(not painted)}11{len(block) - 1:016b}' + ''.join(f'{v:08b}' for v in (block if painted else [0]))
    return np.packbits(list(map(int, bits))).tolist()


def region(thing, size):
    percent = 100 / np.array(size)
    if thing.kind == 'polygon':
        kind, value = 'polygonlabels', {'points': (thing.points * percent).tolist()}
    elif thing.kind == 'bitmap':
        kind, value = 'brushlabels', {'format': 'rle', 'rle': encode(thing.pixels)}
    elif thing.kind == 'ellipse':
        numbers = [*thing.centre * percent, *thing.half * percent, thing.degrees]
        kind, value = 'ellipselabels', dict(zip(('x', 'y', 'radiusX', 'radiusY', 'rotation'), numbers, strict=True))
    else:
        numbers = [*thing.points[0] * percent, *thing.half * 2 * percent, thing.degrees]
        kind, value = 'rectanglelabels', dict(zip(('x', 'y', 'width', 'height', 'rotation'), numbers, strict=True))
    return {'type': kind, 'original_width': size[0], 'original_height': size[1], 'value': value | {kind: [thing.name]}}


def write_tasks(root, scenes, source='upload', minimal=False):
    tasks = []
    for number, scene in enumerate(scenes):
        scene.save(root / f'pets/{scene.stem}.jpg')
        address, result = SOURCES[source](scene.stem)[0], [region(thing, scene.size) for thing in scene.things]
        if minimal:
            regions = [entry.pop('value') | entry for entry in result]
            tasks.append({'image': address, 'id': number, 'annotation_id': number + 1, 'label': regions})
        else:
            annotations = [{'result': result, 'was_cancelled': False, 'updated_at': '2024-05-02'}]
            tasks.append({'id': number, 'data': {'photo': address}, 'annotations': annotations})
    write(root / 'project-3-at-2024-05-02.json', tasks)
    return tasks


@pytest.mark.parametrize(('seed', 'source'), list(enumerate([*SOURCES, 'upload'])))
@pytest.mark.parametrize(
    ('kinds', 'task'), [(['box', 'turned'], 'boxes'), (['polygon', 'ellipse', 'bitmap'], 'instances')]
)
def test_random_objects_come_back(tmp_path, seed, source, kinds, task):
    scenes = make_scenes(seed, kinds)
    write_tasks(tmp_path, scenes, source, minimal=seed == 3)
    spec = read_folder(tmp_path)
    assert_same_objects(spec, scenes, task, made_split=True)
    assert 'not used' not in said(spec)


def test_only_one_finished_annotation_counts(tmp_path):
    scenes = make_scenes(0, ['box'])
    tasks = write_tasks(tmp_path, scenes)
    wrong = tasks[3]['annotations'][0]['result']
    tasks[0]['annotations'] += [{'result': wrong, 'updated_at': '2024-05-01'}, {'result': wrong, 'was_cancelled': True}]
    tasks[0]['predictions'] = [{'result': wrong}]
    tasks[1]['annotations'][0]['ground_truth'] = True
    tasks[1]['annotations'].append({'result': wrong, 'updated_at': '2024-06-01'})
    tasks[5]['annotations'] = []
    write(tmp_path / 'project-3-at-2024-05-02.json', tasks)
    spec = read_folder(tmp_path)
    assert_same_objects(spec, scenes[:5], 'boxes', made_split=True)
    assert 'shot_5.2.jpg has no finished annotation' in said(spec, 'warning')


@pytest.mark.parametrize('seed', SEEDS)
def test_random_brush_files_come_back(tmp_path, seed):
    scenes = make_scenes(seed, ['bitmap'])
    drawn = [scene for scene in scenes if scene.things]
    for task, scene in enumerate(drawn):
        for thing in scene.things:
            save(tmp_path / f'task-{task}-annotation-9-by-1-tag-{thing.name}-0.png', thing.pixels * np.uint8(255))
    with pytest.raises(UserError, match='Export the project as JSON'):
        read_folder(tmp_path)
    for task, scene in enumerate(drawn):
        scene.save(tmp_path / f'task-{task}.jpg')
    assert_same_pixels(read_folder(tmp_path, task='semantic'), drawn, made_split=True)
    write_tasks(tmp_path, scenes)
    assert_same_pixels(read_folder(tmp_path, task='semantic'), scenes, made_split=True)


@pytest.mark.parametrize('with_images', [False, True])
@pytest.mark.parametrize('source', SOURCES)
@pytest.mark.parametrize('form', ['COCO', 'YOLO', 'Pascal VOC'])
def test_other_exports_find_their_images(tmp_path, form, source, with_images):
    scenes = make_scenes(0, ['box'])
    content = coco_export(scenes)
    for scene, entry in zip(scenes, content['images'], strict=True):
        stem = SOURCES[source](scene.stem)[1]
        scene.save(tmp_path / f'images/{stem if with_images else scene.stem}.jpg')
        entry['file_name'] = f'..\\..\\label-studio\\media\\upload\\3\\{stem}.jpg'
        if form == 'YOLO':
            write(tmp_path / f'labels/{stem}.txt', rows(scene))
            write(tmp_path / 'classes.txt', '\n'.join(NAMES))
        elif form == 'Pascal VOC':
            write(tmp_path / f'Annotations/{stem}.xml', xml(scene, label_studio, f'{stem}.jpg'))
    write(tmp_path / 'result.json', content if form == 'COCO' else {})
    spec = read_folder(tmp_path, task='boxes')
    assert_same_objects(spec, scenes, 'boxes', made_split=True)
    assert spec.layout == form


def test_a_damaged_brush_mask_is_named(tmp_path):
    tasks = write_tasks(tmp_path, make_scenes(0, ['bitmap']))
    del tasks[1]['annotations'][0]['result'][0]['value']['rle'][-9:]
    write(tmp_path / 'project-3-at-2024-05-02.json', tasks)
    assert 'region 1 of task 1 has a damaged brush mask' in errors(tmp_path)[0]
