"""One small generated data set for each task, and the means to write it in any layout."""

import json

import numpy as np
from PIL import Image
from pycocotools import mask as coco_mask

from swin_dense.data.discover import read_folder

WIDTH, HEIGHT = 64, 48
CLASSES = ['cat', 'dog', 'emu']
CATEGORY_IDS = [1, 4, 7]
COLOURS = np.array([[200, 0, 0], [0, 90, 30], [128, 128, 128]], np.uint8)


def save(path, pixels=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    if pixels is None:
        pixels = np.random.default_rng(list('/'.join(path.parts[-3:]).encode())).integers(
            0, 256, (HEIGHT, WIDTH, 3), np.uint8
        )
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(path, **options)
    return path


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content), encoding='utf-8')
    return path


def encode(polygons):
    return coco_mask.merge(coco_mask.frPyObjects(polygons, HEIGHT, WIDTH))


def clean_coco(split):
    """Three images with a triangle of each class, the first against the left edge, and an image without objects."""
    random = np.random.default_rng(len(split))
    images = [{'id': n, 'file_name': f'{n}.jpg', 'width': WIDTH, 'height': HEIGHT} for n in range(1, 5)]
    annotations = []
    for image in images[:3]:
        for index, category in enumerate(CATEGORY_IDS):
            x, y, w, h = (int(value) for value in random.integers(8, 20, 4))
            x *= index
            polygons = [[x, y, x + w, y, x, y + h]]
            record = {'id': len(annotations) + 1, 'image_id': image['id'], 'category_id': category, 'iscrowd': 0}
            area = int(coco_mask.area(encode(polygons)))
            annotations.append(record | {'bbox': [x, y, w, h], 'segmentation': polygons, 'area': area})
    categories = [{'id': key, 'name': name} for key, name in zip(CATEGORY_IDS, CLASSES, strict=True)]
    return {'info': {}, 'images': images, 'annotations': annotations, 'categories': categories}


def write_coco(root, change=None, file='annotations/instances_{}2017.json', images='{}2017', splits=('train', 'val')):
    """`change(content, split)` edits the annotations after the images have been written."""
    for split in splits:
        content = clean_coco(split[:3] if split.lower().startswith('val') else 'train')
        for image in content['images']:
            save(root / images.format(split) / image['file_name'])
        if change:
            change(content, split)
        write(root / file.format(split), content)
    return root


def write_yolo(root, description, polygons, images='images/{}', labels='labels/{}'):
    write(root / 'data.yaml', description)
    for split in ('train', 'val'):
        content = clean_coco(split)
        for image in content['images']:
            save(root / images.format(split) / image['file_name'])
            lines = []
            for record in content['annotations']:
                if record['image_id'] == image['id']:
                    x, y, w, h = record['bbox']
                    points = record['segmentation'][0] if polygons else [x + w / 2, y + h / 2, w, h]
                    fractions = (np.reshape(points, (-1, 2)) / (WIDTH, HEIGHT)).ravel()
                    lines.append(' '.join(map(str, [CATEGORY_IDS.index(record['category_id']), *fractions])))
            write(root / labels.format(split) / f'{image["id"]}.txt', '\n'.join(lines))
    return root


def assert_is_clean_set(spec, task):
    """Compare with the generated records themselves, not with another reading of them."""
    spec.raise_on_errors()
    assert (spec.task, spec.classes, spec.made_split) == (task, CLASSES, False)
    for split, samples in spec.splits.items():
        records = clean_coco(split)['annotations']
        found = [(int(sample.path.stem), item) for sample in samples for item in sample.instances]
        assert [(sample.width, sample.height) for sample in samples] == [(WIDTH, HEIGHT)] * 4
        assert len({sample.id for sample in samples}) == 4
        for (image, item), record in zip(found, records, strict=True):
            x, y, w, h = record['bbox']
            assert (image, CATEGORY_IDS[item.label], item.crowd) == (record['image_id'], record['category_id'], False)
            assert np.allclose(item.box, (x, y, x + w, y + h))
            if task == 'boxes':
                assert item.segmentation is None
            else:
                mask = item.segmentation if isinstance(item.segmentation, dict) else encode(item.segmentation)
                assert coco_mask.iou([mask], [encode(record['segmentation'])], [0]) == 1
                assert item.area == record['area']


def label_map(number):
    """Blocks of the labels 0 to 2, and a corner of -1 for unlabelled."""
    labels = np.random.default_rng(number).integers(0, 3, (HEIGHT // 8, WIDTH // 8)).repeat(8, 0).repeat(8, 1)
    labels[:8, :8] = -1
    return labels


def write_masks(
    root, paint, classes=CLASSES, image='images/{split}/{n}.jpg', mask='masks/{split}/{n}.png', splits=None
):
    """`paint` turns a label map into the pixels of its file."""
    if classes:
        write(root / 'classes.txt', '\n'.join(classes))
    for index, split in enumerate(splits or ('train', 'val')):
        for n in range(3):
            save(root / image.format(split=split, n=n))
            save(root / mask.format(split=split, n=n), paint(label_map(10 * index + n)), lossless=True)
    return root


def errors(root, **options):
    return [str(finding) for finding in read_folder(root, **options).findings if finding.level == 'error']
