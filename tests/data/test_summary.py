import json
import shutil

import numpy as np
import pytest
from PIL import Image

from swin_dense.data import copies
from swin_dense.data.discover import read_folder
from swin_dense.data.statistics import split_statistics
from swin_dense.data.summary import summarise
from swin_dense.data.synthetic import make_scene
from tests.data.helpers import CLASSES, clean_coco, label_map, save, write, write_coco, write_masks


@pytest.fixture
def photos(tmp_path):
    write(tmp_path / 'data.yaml', 'train: train\nval: val\nnames: [thing]')
    for number, name in enumerate(f'{split}/{n}' for split in ('train', 'val') for n in range(5)):
        save(tmp_path / f'{name}.jpg', make_scene(np.random.default_rng(number), (192, 256))[0], quality=95)
        write(tmp_path / f'{name}.txt', '0 .5 .5 .2 .2')
    return tmp_path


def copied(root, **options):
    spec = read_folder(root)
    assert summarise(spec, **options)['validation_copies'] == len(spec.copies)
    return sorted(path.stem for path in spec.copies)


def test_copies_are_found_and_other_frames_of_a_scene_are_not(photos):
    assert copied(photos) == []
    shutil.copy(photos / 'train/4.jpg', photos / 'val/0.jpg')
    assert 'copy of train/4.jpg' in read_folder(photos).findings[0].message
    with Image.open(photos / 'train/3.jpg') as image:
        save(photos / 'val/1.jpg', image, quality=50)
        save(photos / 'val/2.jpg', image.resize((100, 100)))
        image.paste((0, 0, 0), (5, 5, 13, 13))
        save(photos / 'val/3.jpg', image)
    assert copied(photos) == ['0', '1', '2']


def test_a_large_set_is_compared_by_name_unless_asked(photos, monkeypatch):
    monkeypatch.setattr(copies, 'MAX_DECODED_IMAGES', 8)
    for source, target in ((0, 0), (3, 4)):
        with Image.open(photos / f'train/{source}.jpg') as image:
            save(photos / f'val/{target}.jpg', image, quality=60)
    assert (copied(photos), copied(photos, compare_all=True)) == (['0'], ['0', '4'])


def test_object_statistics(tmp_path):
    statistics = split_statistics(read_folder(write_coco(tmp_path)), 'val')
    sides = [(record['bbox'][2] * record['bbox'][3]) ** 0.5 for record in clean_coco('val')['annotations']]
    assert json.loads(json.dumps(statistics)) == statistics
    assert statistics['image_sizes']['long_side']['median'] == 64
    assert statistics['object_sizes']['side']['median'] == pytest.approx(np.median(sides), abs=1e-3)
    assert statistics['object_sizes']['share_of_long_side']['max'] == pytest.approx(max(sides) / 64, abs=1e-3)
    assert (statistics['object_sizes']['small'], statistics['images_per_class']) == (9, dict.fromkeys(CLASSES, 3))


def test_pixel_statistics(tmp_path):
    statistics = split_statistics(read_folder(write_masks(tmp_path, lambda labels: labels.astype('uint8'))), 'train')
    ignored, *counts = np.unique([label_map(n) for n in range(3)], return_counts=True)[1].tolist()
    assert (statistics['ignored_pixels'], list(statistics['pixels_per_class'].values())) == (ignored, counts)
    assert statistics['imbalance'] == round(max(counts) / min(counts), 2)


def test_tiny_objects_rare_classes_and_unlike_sizes_are_reported(photos):
    write(photos / 'data.yaml', 'train: train\nval: val\nnames: [thing, rare]')
    write(photos / 'train/0.txt', ''.join(f'0 {n / 50} .5 .01 .01\n' for n in range(1, 40)) + '1 .5 .5 .1 .1')
    for path in photos.glob('val/*.jpg'):
        save(path)
    messages = ' '.join(finding['message'] for finding in summarise(read_folder(photos))['findings'])
    assert all(part in messages for part in ('--image-size', "objects of 'rare'. Expect", 'about 64 pixels long'))
