import numpy as np
import pytest
from PIL import Image

from swin_dense.data.discover import read_folder
from swin_dense.errors import UserError
from tests.data.formats.scenes import NAMES, SEEDS, assert_same_objects, assert_same_pixels, make_scenes, said
from tests.data.helpers import errors, save, write

COLOURS = np.array([[0, 0, 0], [128, 0, 0], [0, 128, 0], [128, 128, 0], [0, 0, 128]], np.uint8)


def tags(**values):
    return ''.join(f'<{tag}>{value}</{tag}>' for tag, value in values.items())


def devkit(thing):
    x1, y1, x2, y2 = map(int, thing.box)
    part = tags(name='hand', bndbox=tags(xmin=1, ymin=1, xmax=3, ymax=3))
    return tags(part=part, difficult=0, bndbox=tags(xmin=x1 + 1, xmax=x2, ymin=y1 + 1, ymax=y2))


def cvat(thing):
    (x1, y1), (x2, y2) = thing.centre - thing.half * 1.0, thing.centre + thing.half * 1.0
    turn = tags(attribute=tags(name='rotation', value=thing.degrees))
    return tags(bndbox=tags(xmin=x1, ymin=y1, xmax=x2, ymax=y2), attributes=turn)


def label_studio(thing):
    return tags(bndbox=tags(**dict(zip(('xmin', 'ymin', 'xmax', 'ymax'), map(int, thing.box), strict=True))))


def roboflow(thing):
    return devkit(thing) + tags(
        polygon=''.join(tags(**{f'x{n}': x, f'y{n}': y}) for n, (x, y) in enumerate(thing.points))
    )


def rolabelimg(thing):
    (x, y), (width, height) = thing.centre, thing.half * 2
    return tags(robndbox=tags(cx=x, cy=y, w=width, h=height, angle=np.radians(thing.degrees)))


def xml(scene, geometry=devkit, filename=None):
    head = tags(filename=filename or f'{scene.stem}.jpg', size=tags(width=scene.size[0], height=scene.size[1]))
    head += tags(owner=tags(name='Label Studio')) if geometry is label_studio else ''
    return tags(annotation=head + ''.join(tags(object=tags(name=t.name) + geometry(t)) for t in scene.things))


def write_lists(root, scenes, task='Main', names=('train', 'val')):
    for split, name in zip(('train', 'val'), names, strict=True):
        write(root / f'ImageSets/{task}/{name}.txt', '\r\n'.join(s.stem for s in scenes if s.split == split))


def write_voc(root, scenes, geometry=devkit):
    for scene in scenes:
        scene.save(root / f'JPEGImages/{scene.stem}.jpg')
        write(root / f'Annotations/{scene.stem}.xml', xml(scene, geometry))
    write_lists(root, scenes)
    return root


@pytest.mark.parametrize('seed', SEEDS)
@pytest.mark.parametrize(
    ('geometry', 'kind'),
    [(devkit, 'box'), (cvat, 'turned'), (label_studio, 'box'), (roboflow, 'polygon'), (rolabelimg, 'turned')],
)
def test_random_objects_come_back(tmp_path, seed, geometry, kind):
    scenes = make_scenes(seed, [kind])
    root = write_voc(tmp_path / 'VOCdevkit/VOC2007', scenes, geometry)
    for name in ('trainval', 'train_train', 'cat_val'):  # VOC has a class called train
        write(root / f'ImageSets/Main/{name}.txt', '\n'.join(s.stem + ' -1' * ('_' in name) for s in scenes))
    spec = read_folder(tmp_path)
    assert_same_objects(spec, scenes, 'instances' if kind == 'polygon' else 'boxes')
    assert not said(spec, 'warning')
    assert read_folder(tmp_path, splits=('val',)).classes == NAMES


@pytest.mark.parametrize(
    ('image', 'label'),
    [('{0}/{1}.JPG', '{0}/{1}.XML'), ('images/{0}/{1}.png', 'outputs/{1}.xml'), ('{0}/img/{1}.jpg', '{0}/xml/{1}.xml')],
)
def test_folders_give_the_split_where_no_list_does(tmp_path, image, label):
    scenes = make_scenes(0, ['box'])
    for scene in scenes:
        scene.save(tmp_path / image.format(scene.split, scene.stem))
        write(tmp_path / label.format(scene.split, scene.stem), '\ufeff' + xml(scene, filename='C:\\old\\IMG_1.jpg'))
    write(tmp_path / 'classes.txt', '\n'.join(NAMES[::-1]))
    assert_same_objects(read_folder(tmp_path), scenes, 'boxes', NAMES[::-1])


def test_trainval_and_test(tmp_path):
    scenes = make_scenes(0, ['box'])
    lists = write_voc(tmp_path, scenes) / 'ImageSets/Main'
    (lists / 'train.txt').rename(lists / 'trainval.txt')
    assert_same_objects(read_folder(tmp_path), scenes, 'boxes')
    (lists / 'val.txt').rename(lists / 'test.txt')
    assert_same_objects(read_folder(tmp_path), scenes[:3], 'boxes', made_split=True)
    assert_same_objects(read_folder(tmp_path, val_split='test'), scenes, 'boxes')
    assert_same_objects(read_folder(tmp_path, train_split='trainval', val_split='test'), scenes, 'boxes')


def test_a_box_at_zero_shows_that_pixels_count_from_zero(tmp_path):
    scenes = make_scenes(0, ['box'])
    scenes[0].things[0].points[0] = 0
    assert_same_objects(read_folder(write_voc(tmp_path, scenes, lambda thing: label_studio(thing))), scenes, 'boxes')


def test_difficult_objects_are_ignored_and_dirt_is_named(tmp_path):
    scenes = make_scenes(0, ['box'])
    extra = tags(object=tags(name='cat', bndbox=tags(xmin=5, xmax=5, ymin=5, ymax=5)))
    extra += tags(object=tags(name='cat', bndbox=tags(xmin='nan', xmax=5, ymin=5, ymax=9)))
    text = xml(scenes[0]).replace('<difficult>0', '<difficult>1', 1).replace('</annotation>', f'{extra}</annotation>')
    write(write_voc(tmp_path, scenes) / f'Annotations/{scenes[0].stem}.xml', text)
    write(tmp_path / 'Annotations/unlisted.xml', xml(scenes[1]))
    spec = read_folder(tmp_path)
    assert [item.crowd for item in spec.splits['train'][0].instances] == [True, False, False]
    assert all(part in said(spec, 'warning') for part in ('object 4', 'object 5 has NaN', 'unlisted.xml'))


def test_the_image_of_the_file_name_and_of_the_filename_tag(tmp_path):
    scenes = make_scenes(0, ['box'])
    for number, scene in enumerate(scenes):
        scene.save(tmp_path / f'{scene.split}/{scene.stem}.jpg')
        write(tmp_path / f'{scene.split}/{number}.xml', xml(scene))
    assert_same_objects(read_folder(tmp_path), scenes, 'boxes')
    scenes[0].save(tmp_path / 'train/0.jpg')
    assert 'Make the two agree' in errors(tmp_path)[0]


@pytest.mark.parametrize('encoding', ['utf-8', 'utf-16'])
@pytest.mark.parametrize('entity', ['"ha ha"', 'SYSTEM "notes.txt"'])
def test_entities_are_refused(tmp_path, entity, encoding):
    scenes = make_scenes(0, ['box'])
    text = f'<!DOCTYPE annotation [<!ENTITY x {entity}>]>' + xml(scenes[0]).replace('cat', '&x;')
    (write_voc(tmp_path, scenes) / f'Annotations/{scenes[0].stem}.xml').write_bytes(text.encode(encoding))
    with pytest.raises(UserError, match=r'shot 0\.0\.xml declares XML entities'):
        read_folder(tmp_path)


def indexed(values):
    image = Image.fromarray(values)
    image.putpalette([*COLOURS.ravel(), *[224, 224, 192] * 251])
    return image


def write_segmentation(root, scenes, tool):
    ending = 'PNG' if tool == 'old labelme2voc' else ''
    paint = (lambda values: COLOURS[values]) if tool == 'CVAT' else indexed
    for scene in scenes:
        scene.save(root / f'JPEGImages/{scene.stem}.jpg')
        for layer, values in (('Class', scene.label_map()), ('Object', scene.object_map())):
            save(root / f'Segmentation{layer}{ending}/{scene.stem}.png', paint(values))
            if tool != 'CVAT':
                scene.save(root / f'Segmentation{layer}Visualization/{scene.stem}.jpg')
                write(root / f'Segmentation{layer}{"" if ending else "Npy"}/{scene.stem}.npy', '')
    if tool == 'CVAT':
        lines = [f'{name}:{r},{g},{b}::' for name, (r, g, b) in zip(['background', *NAMES], COLOURS, strict=False)]
        write(root / 'labelmap.txt', '\n'.join(['# label:color_rgb:parts:actions', *lines]) + 'sit,fly')
        write_lists(root, scenes, 'Segmentation', ('Train', 'Validation'))
    else:
        write(root / 'class_names.txt', '\n'.join(['_background_', *NAMES]))
    return root


@pytest.mark.parametrize('seed', SEEDS)
@pytest.mark.parametrize('tool', ['CVAT', 'labelme2voc', 'old labelme2voc'])
def test_random_masks_come_back(tmp_path, seed, tool):
    scenes, made = make_scenes(seed, ['bitmap']), tool != 'CVAT'
    spec = read_folder(write_segmentation(tmp_path, scenes, tool))
    assert_same_pixels(spec, scenes, '_background_' if made else 'background', made)
    assert not said(spec, 'warning') and 'not used' not in said(spec)
    spec = read_folder(tmp_path, task='detection')
    assert_same_objects(spec, scenes, 'instances', made_split=made)


def test_voc_itself_has_boxes_for_all_images_masks_for_some_and_no_class_list(tmp_path):
    scenes = make_scenes(0, ['bitmap'])
    for scene in scenes:
        values = np.array([0, 8, 12, 15], np.uint8)[scene.label_map()]
        values[0] = 255
        save(tmp_path / f'SegmentationClass/{scene.stem}.png', indexed(values))
        save(tmp_path / f'SegmentationObject/{scene.stem}.png', indexed(scene.object_map()))
    write_lists(write_voc(tmp_path, scenes), scenes, 'Segmentation')
    save(tmp_path / 'JPEGImages/unsegmented.jpg')
    with pytest.raises(UserError, match='--task'):
        read_folder(tmp_path)
    assert read_folder(tmp_path, task='semantic').classes == ['background', 'class_8', 'class_12', 'class_15']
    for scene in scenes:
        write(
            tmp_path / f'Annotations/{scene.stem}.xml', xml(scene).replace(NAMES[1], 'dog').replace(NAMES[2], 'person')
        )
    spec = read_folder(tmp_path, task='semantic')
    assert [spec.classes[label] for label in spec.splits['val'][0].mask_labels] == [
        'background',
        'cat',
        'dog',
        'person',
    ]
    assert (spec.label_mapping.read(spec.splits['val'][0].mask_path)[0] == 255).all()
    assert 'unsegmented.jpg' in said(spec) and not said(spec, 'error')
    assert [read_folder(tmp_path, task=task).task for task in ('detection', 'instances')] == ['boxes', 'instances']


def test_a_fault_in_a_split_that_is_not_read_does_not_stop_the_others(tmp_path):
    scenes = make_scenes(0, ['box'])
    write(write_voc(tmp_path, scenes) / 'ImageSets/Main/test.txt', 'extra')
    write(tmp_path / 'Annotations/extra.xml', xml(scenes[0], filename='extra.jpg').replace('<xmin>', '<xmin>x'))
    scenes[0].save(tmp_path / 'JPEGImages/extra.jpg')
    assert_same_objects(read_folder(tmp_path), scenes, 'boxes')
    assert 'extra.xml: object 1 has coordinates that are missing' in errors(tmp_path, val_split='test')[0]
