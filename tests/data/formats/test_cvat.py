import numpy as np
import pytest

from swin_dense.data.discover import read_folder
from tests.data.formats.scenes import NAMES, SEEDS, assert_same_objects, assert_same_pixels, make_scenes, runs_of, said
from tests.data.helpers import errors, write

SUBSETS = {'train': 'Train', 'val': 'Validation'}


def element(tag, inside='', **attributes):
    return f'<{tag} {" ".join(f"{key}={str(value)!r}" for key, value in attributes.items())}>{inside}</{tag}>'


def shape(thing, **more):
    (x, y), (across, down) = thing.centre, thing.half
    if thing.kind == 'polygon':
        return element('polygon', points=';'.join(f'{x},{y}' for x, y in thing.points), **more)
    if thing.kind == 'ellipse':
        return element('ellipse', cx=x, cy=y, rx=across, ry=down, rotation=thing.degrees, **more)
    if thing.kind == 'bitmap':
        (height, width), runs = thing.crop.shape, str(runs_of(thing.crop))[1:-1]
        return element('mask', rle=runs, left=thing.box[0], top=thing.box[1], width=width, height=height, **more)
    turn = {'rotation': thing.degrees} if thing.degrees else {}
    return element('box', xtl=x - across, ytl=y - down, xbr=x + across, ybr=y + down, **turn, **more)


def document(body, holder='task', names=NAMES, meta=''):
    labels = ''.join(f'<label><name>{name}</name><type>any</type></label>' for name in names)
    labels += '<label><name>night</name><type>tag</type></label>'
    meta = f'<meta><{holder}><labels>{labels}</labels>{meta}</{holder}></meta>'
    return f'<?xml version="1.0" encoding="utf-8"?>\n<annotations><version>1.1</version>{meta}{body}</annotations>'


def write_project(root, scenes, names=NAMES):
    """The subsets use the same image names, and the shapes are not in the order of their layers."""
    body = ''
    for number, scene in enumerate(scenes):
        name, subset = f'day/{number % 3}.jpg', SUBSETS[scene.split]
        scene.save(root / 'images' / subset / name)
        inside = ''.join([shape(t, label=t.name, z_order=layer) for layer, t in enumerate(scene.things)][::-1])
        body += element(
            'image', inside, name=name, subset=subset, task_id=number, width=scene.size[0], height=scene.size[1]
        )
    write(root / 'annotations.xml', document(body, 'project', names))
    return root


@pytest.mark.parametrize('seed', SEEDS)
@pytest.mark.parametrize(
    ('kinds', 'task'), [(['box', 'turned'], 'boxes'), (['polygon', 'ellipse', 'bitmap'], 'instances')]
)
def test_random_objects_come_back(tmp_path, seed, kinds, task):
    scenes = make_scenes(seed, kinds)
    spec = read_folder(write_project(tmp_path, scenes, NAMES[::-1]))
    assert_same_objects(spec, scenes, task, NAMES[::-1])
    assert not spec.findings


@pytest.mark.parametrize('seed', SEEDS)
def test_random_shapes_are_painted(tmp_path, seed):
    scenes = make_scenes(seed, ['bitmap', 'box'])
    assert_same_pixels(read_folder(write_project(tmp_path, scenes), task='semantic'), scenes)


def test_tracks_of_a_video(tmp_path):
    scenes, body = make_scenes(0, ['box', 'polygon']), ''
    for frame, scene in enumerate(scenes):
        scene.size = (130, 130)
        scene.save(tmp_path / f'images/frame_{frame:06d}.PNG')
        for thing in scene.things:
            shapes = shape(thing, frame=frame, outside=0) + shape(thing, frame=frame + 1, outside=1)
            body += element('track', shapes, label=thing.name)
    write(
        tmp_path / 'annotations.xml',
        document(body, meta='<original_size><width>130</width><height>130</height></original_size>'),
    )
    samples = sorted(
        read_folder(tmp_path, task='boxes', val_split='all', splits=['val']).splits['val'], key=lambda s: s.path
    )
    assert [[item.box for item in sample.instances] for sample in samples] == [
        [t.box for t in s.things] for s in scenes
    ]


def test_shapes_that_are_no_objects_or_are_damaged(tmp_path):
    file = write_project(tmp_path, make_scenes(0, ['bitmap'])) / 'annotations.xml'
    text = file.read_text()
    write(file, text.replace('</image>', element('polyline', label='cat', points='1,2;3,4') + '</image>'))
    assert 'In all, 6 shapes without an area' in said(read_folder(tmp_path), 'warning')
    write(file, text.replace("rle='", "rle='5, ", 1))
    assert 'of Train/day/0.jpg has a damaged mask' in errors(tmp_path)[0]


def coco_export(scenes, **attributes):
    images = [{'id': n, 'file_name': f'{n}.jpg', 'width': s.size[0], 'height': s.size[1]} for n, s in enumerate(scenes)]
    records = []
    for number, scene in enumerate(scenes):
        for thing in scene.things:
            (x1, y1, x2, y2), brush = thing.box, thing.kind == 'bitmap'
            mask = (
                {'counts': runs_of(thing.pixels.T), 'size': scene.size[::-1]}
                if brush
                else [thing.points.ravel().tolist()]
            )
            record = {'id': len(records), 'image_id': number, 'category_id': NAMES.index(thing.name) + 1, **attributes}
            box = [x1, y1, x2 - x1 - brush, y2 - y1 - brush]
            records.append(record | {'bbox': box, 'segmentation': mask, 'iscrowd': int(brush)})
    return {
        'images': images,
        'annotations': records,
        'categories': [{'id': n + 1, 'name': v} for n, v in enumerate(NAMES)],
    }


def write_tasks(root, scenes, **attributes):
    """Two tasks exported side by side, with the same file names and ids."""
    for task, part in enumerate((scenes[:3], scenes[3:])):
        for number, scene in enumerate(part):
            scene.save(root / f'task{task}/images/default/{number}.jpg')
        write(root / f'task{task}/annotations/instances_default.json', coco_export(part, **attributes))
    return root


@pytest.mark.parametrize('seed', SEEDS)
def test_brush_masks_in_coco_are_objects(tmp_path, seed):
    scenes = make_scenes(seed, ['bitmap', 'polygon'])
    spec = read_folder(write_tasks(tmp_path, scenes, attributes={'occluded': False}))
    assert_same_objects(spec, scenes, 'instances', made_split=True)
    assert len({sample.id for samples in spec.splits.values() for sample in samples}) == 6


@pytest.mark.parametrize('attributes', [{}, {'attributes': {'occluded': False, 'is_crowd': True}}])
def test_crowds_stay_crowds(tmp_path, attributes):
    scenes = make_scenes(0, ['bitmap', 'polygon'])
    samples = read_folder(write_tasks(tmp_path, scenes, **attributes), val_split='all', splits=['val']).splits['val']
    crowds = [item.crowd for sample in samples for item in sample.instances]
    assert np.array_equal(crowds, [thing.kind == 'bitmap' for scene in scenes for thing in scene.things])


def test_one_task_never_borrows_an_image_of_another(tmp_path):
    (write_tasks(tmp_path, make_scenes(0, ['polygon'])) / 'task0/images/default/1.jpg').unlink()
    (error,) = errors(tmp_path)
    assert 'task0/annotations/instances_default.json: the image 1.jpg is missing' in error
