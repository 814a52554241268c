import numpy as np
import pytest

from swin_dense.data.discover import read_folder
from tests.data.formats.scenes import NAMES, SEEDS, assert_same_pixels, by_scene, make_scenes, pixels_of, said
from tests.data.helpers import errors, save, write

IDS = np.array([7, 26, 24, 33], np.uint8)  # road, car, person, bicycle
TRAIN_IDS = np.array([0, 13, 11, 18], np.uint8)


def write_cityscapes(root, scenes, ids=IDS, images='leftImg8bit_trainvaltest/leftImg8bit'):
    for number, scene in enumerate(scenes):
        name = f'{scene.split}/ulm/ulm_{number:06d}_000019'
        scene.save(root / f'{images}/{name}_leftImg8bit.png')
        labels, owners = ids[scene.label_map()], scene.object_map()
        labels[0] = 1 if ids is IDS else labels[0]  # the ego vehicle, which is not scored
        instances = np.where(owners > 1, labels * np.uint16(1000) + owners, labels)  # the first is a group
        for kind, pixels in (('labelIds', labels), ('instanceIds', instances), ('color', None)):
            save(root / f'gtFine_trainvaltest/gtFine/{name}_gtFine_{kind}.png', pixels)
        write(root / f'gtFine_trainvaltest/gtFine/{name}_gtFine_polygons.json', {'imgHeight': 1, 'objects': []})
    return root


@pytest.mark.parametrize('seed', SEEDS)
def test_random_pixels_and_objects_come_back(tmp_path, seed):
    scenes = make_scenes(seed, ['bitmap'], ('train', 'val', 'test'))
    spec = read_folder(write_cityscapes(tmp_path, scenes))
    for scene, sample in by_scene(spec, scenes[:6]):
        labels = spec.label_mapping.read(sample.mask_path)
        assert (labels[0] == 255).all() and np.array_equal(labels[1:], TRAIN_IDS[scene.label_map()][1:])
    assert 'not used:' not in said(spec)
    spec = read_folder(tmp_path, task='detection')
    for scene, sample in by_scene(spec, scenes[:6]):
        found = {(spec.classes[item.label], item.crowd, pixels_of(item, sample).tobytes()) for item in sample.instances}
        names = dict(zip(NAMES, ('car', 'person', 'bicycle'), strict=True))
        assert found == {(names[thing.name], not n, thing.pixels.tobytes()) for n, thing in enumerate(scene.things)}


def test_the_classes_are_those_of_mmseg_and_mmdet(tmp_path):
    from mmdet.evaluation import get_classes
    from mmseg.utils import cityscapes_classes

    write_cityscapes(tmp_path, make_scenes(0, ['bitmap']))
    assert read_folder(tmp_path).classes == cityscapes_classes()
    assert read_folder(tmp_path, task='instances').classes == get_classes('cityscapes')


def test_cvat_names_its_own_classes(tmp_path):
    scenes = make_scenes(0, ['bitmap'])
    write_cityscapes(tmp_path, scenes, np.arange(4, dtype=np.uint8), 'imgsFine/leftImg8bit')
    write(tmp_path / 'label_colors.txt', '\n'.join(f'{n} 0 0 {name}' for n, name in enumerate(['background', *NAMES])))
    assert_same_pixels(read_folder(tmp_path), scenes)


def test_a_missing_image_is_named(tmp_path):
    next(write_cityscapes(tmp_path, make_scenes(0, ['bitmap'])).rglob('*3_000019_leftImg8bit.png')).unlink()
    (error,) = errors(tmp_path)
    assert 'ulm_000003_000019_leftImg8bit is missing' in error
