import json
from pathlib import PureWindowsPath

import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from swin_dense.data import folder
from swin_dense.data.discover import read_folder
from swin_dense.data.formats.coco import read_image_list
from swin_dense.errors import UserError
from swin_dense.rle import to_rle
from tests.data.helpers import (
    CLASSES,
    HEIGHT,
    WIDTH,
    assert_is_clean_set,
    clean_coco,
    encode,
    errors,
    save,
    write,
    write_coco,
)

VAL_FILE = 'annotations/instances_val2017.json'


def each(table, **changes):
    """A change that sets keys of every record to a function of the record, or removes them for None."""

    def change(content, split):
        for record in content[table]:
            for key, value in changes.items():
                record.pop(key) if value is None else record.update({key: value(record)})

    return change


def first(table, **values):
    return lambda content, split: content[table][0].update(values)


def from_zero(content, split):
    each('annotations', **{key: lambda r, key=key: r[key] - 1 for key in ('id', 'image_id', 'category_id')})(content, 0)
    for table in ('images', 'categories'):
        each(table, id=lambda record: record['id'] - 1)(content, split)


def word_ids(content, split):
    each('annotations', image_id=lambda record: f'image {record["image_id"]}')(content, split)
    each('images', id=lambda record: f'image {record["id"]}')(content, split)


def dummy_parent(content, split):
    each('categories', supercategory=lambda record: 'cat')(content, split)
    content['categories'].insert(0, {'id': 0, 'name': 'cat' if split == 'val' else 'pets', 'supercategory': 'none'})
    content['categories'][-1]['supercategory'] = 'pets'


def renumbered(content, split):
    if split == 'val':
        each('annotations', category_id=lambda record: 20 - record['category_id'])(content, split)
        each('categories', id=lambda record: 20 - record['id'])(content, split)
        content['categories'].append({'id': 3, 'name': 'never used'})


def compressed(record):
    return {'size': [HEIGHT, WIDTH], 'counts': encode(record['segmentation'])['counts'].decode()}


def uncompressed(record):
    pixels = coco_mask.decode(encode(record['segmentation'])).ravel('F')
    edges = np.flatnonzero(np.diff(pixels, prepend=0, append=2))
    return {'size': [HEIGHT, WIDTH], 'counts': np.diff(edges, prepend=0).tolist()}


def past_the_edge(record):
    x, y, w, h = record['bbox']
    return [x, y, w, h] if x else [-9, y, w + 9, h]


def backwards(record):
    x, y, w, h = record['bbox']
    return [x + w, y + h, -w, -h]


QUIRKS = {
    'clean': None,
    'ids from 0': from_zero,
    'ids as text': each(
        'annotations', image_id=lambda r: str(r['image_id']), category_id=lambda r: str(r['category_id'])
    ),
    'ids as words': word_ids,
    'dummy parent': dummy_parent,
    'repeated categories': lambda content, split: content['categories'].extend(content['categories']),
    'reversed categories': lambda content, split: content['categories'].reverse(),
    'renumbered in val': renumbered,
    'flat polygons': each('annotations', segmentation=lambda record: record['segmentation'][0]),
    'stray line': each('annotations', segmentation=lambda record: [[1, 1, 5, 5], *record['segmentation']]),
    'compressed RLE': each('annotations', segmentation=compressed),
    'uncompressed RLE': each('annotations', segmentation=uncompressed),
    'Windows paths': each('images', file_name=lambda record: f'C:\\Users\\me\\{record["file_name"].upper()}'),
    'no optional keys': each('annotations', area=None, iscrowd=None, id=None, bbox=None),
    'no info': lambda content, split: content.pop('info'),
    'no sizes': each('images', width=None, height=None),
    'sizes as text': each('images', width=lambda record: str(WIDTH), height=lambda record: float(HEIGHT)),
    'area of the image': each('annotations', area=lambda record: WIDTH * HEIGHT),
    'past the edge': each('annotations', bbox=past_the_edge),
    'drawn backwards': each('annotations', bbox=backwards),
}


def assert_perfect_score(spec, kind):
    """Score the samples, as predictions, against the clean records."""
    truth = COCO()
    truth.dataset = clean_coco('val')
    truth.createIndex()
    ids = {category['name']: category['id'] for category in truth.dataset['categories']}
    results = []
    for sample in spec.splits['val']:
        for item in sample.instances:
            x1, y1, x2, y2 = item.box
            result = {'image_id': int(sample.path.stem), 'category_id': ids[spec.classes[item.label]], 'score': 1}
            mask = {'segmentation': to_rle(item.segmentation, HEIGHT, WIDTH)} if kind == 'segm' else {}
            results.append(result | {'bbox': [x1, y1, x2 - x1, y2 - y1]} | mask)
    evaluation = COCOeval(truth, truth.loadRes(results), kind)
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    assert evaluation.stats[0] == pytest.approx(1)


@pytest.mark.parametrize('quirk', QUIRKS)
def test_quirks_give_the_clean_samples(tmp_path, quirk):
    spec = read_folder(write_coco(tmp_path, QUIRKS[quirk]))
    assert_is_clean_set(spec, 'instances')
    assert_perfect_score(spec, 'segm')
    assert_is_clean_set(read_folder(tmp_path, splits=('val',)).with_classes(CLASSES), 'instances')


@pytest.mark.parametrize('empty', [None, lambda record: [], lambda record: [[]], lambda record: None])
def test_boxes_only(tmp_path, empty):
    spec = read_folder(write_coco(tmp_path, each('annotations', segmentation=empty)))
    assert_is_clean_set(spec, 'boxes')
    assert_perfect_score(spec, 'bbox')


@pytest.mark.parametrize(
    ('file', 'images', 'splits'),
    [
        ('{}/_annotations.coco.json', '{}', ('train', 'valid', 'test')),
        ('annotations/instances_{}.json', 'images/{}', ('Train', 'Validation')),
        ('{}/result.json', '{}/images', ('train', 'val')),
        ('{}.json', 'images', ('train', 'val')),
        ('my export/{}.json', 'my export/train', ('train', 'val')),
    ],
)
def test_layouts(tmp_path, file, images, splits):
    write(tmp_path / 'notes.json', {'images': 3})
    spec = read_folder(write_coco(tmp_path, None, file, images, splits))
    assert_is_clean_set(spec, 'instances')
    for split, name in zip(('train', 'val'), splits, strict=False):
        assert {sample.path.parent for sample in spec.splits[split]} == {tmp_path / images.format(name)}


def test_category_ids_are_those_of_the_validation_file(tmp_path):
    assert read_folder(write_coco(tmp_path, renumbered)).category_ids == [19, 16, 13]


def test_some_objects_without_masks(tmp_path):
    spec = read_folder(write_coco(tmp_path, first('annotations', segmentation=[])))
    assert spec.task == 'boxes'
    assert '2 of 18 objects have no mask' in spec.findings[0].message
    spec = read_folder(tmp_path, task='instances')
    assert all(item.segmentation for sample in spec.splits['train'] for item in sample.instances)


def test_a_turned_cvat_box_gets_its_upright_bounds(tmp_path):
    change = first('annotations', bbox=[10, 20, 20, 4], segmentation=[], attributes={'rotation': 90.0})
    assert read_folder(write_coco(tmp_path, change)).splits['val'][0].instances[0].box == pytest.approx(
        (18, 12, 22, 32)
    )


def misspelt(content, split):
    content['categories'][0]['name'] = 'Cat' if split == 'val' else 'cat'


@pytest.mark.parametrize(
    ('change', 'message'),
    [
        (each('annotations', category_id=None), '9 objects have no category'),
        (first('annotations', category_id=99), 'category_id 99'),
        (misspelt, "objects of 'Cat'"),
        (first('categories', id=4), "both 'cat' and 'dog'"),
        (first('images', id=2), 'image id 2 is both'),
        (first('images', width=99), '99x48'),
        (first('annotations', bbox=[1, 2, 3]), 'not [x, y, width, height]'),
        (first('annotations', segmentation=[[1, 2, 3, 4, 5, 6, 7]]), 'polygon'),
        (first('annotations', segmentation={'size': [HEIGHT, WIDTH], 'counts': '123'}), 'damaged RLE'),
        (first('annotations', segmentation={'size': [1, 1], 'counts': [1]}), 'mask of size'),
        (each('annotations', bbox=lambda record: [0.1, 0.1, 0.5, 0.5]), 'fractions'),
        (each('annotations', bbox=lambda record: [40, 30, 60, 45]), '[x1, y1, x2, y2]'),
        (lambda content, split: content.pop('annotations'), 'no objects'),
    ],
)
def test_unclear_annotations_are_errors(tmp_path, change, message):
    assert any(message in error for error in errors(write_coco(tmp_path, change)))


def test_bad_images_are_named_and_never_replaced_from_another_split(tmp_path):
    images = write_coco(tmp_path) / 'val2017'
    (images / '1.jpg').unlink()
    (images / '2.jpg').write_bytes(b'')
    (images / '3.jpg').write_bytes((images / '3.jpg').read_bytes()[:900])
    exif = Image.Exif()
    exif[274] = 6
    save(images / '4.jpg', exif=exif)
    found = errors(tmp_path)
    for number, (error, cause) in enumerate(zip(found, ['missing', 'empty', 'truncated', 'EXIF'], strict=True), 1):
        assert f'{number}.jpg' in error and cause in error
    with pytest.raises(UserError, match=r'1\.jpg is missing'):
        read_folder(tmp_path).raise_on_errors()


@pytest.mark.parametrize('content', ['', '{"images": [{"id', '{"images": [{"file_name": 1}]}'])
@pytest.mark.parametrize('name', ['instances_val.json', 'val.json'])
def test_a_damaged_annotation_file_is_named(tmp_path, content, name):
    write_coco(tmp_path, file=name.replace('val', '{}'))
    write(tmp_path / name, content)
    with pytest.raises(UserError, match=name):
        read_folder(tmp_path)


def test_annotation_size_limit(tmp_path):
    with (write_coco(tmp_path) / VAL_FILE).open('ab') as file:
        file.truncate(folder.MAX_ANNOTATION_BYTES + 1)
    with pytest.raises(UserError, match='over 4 GiB'):
        read_folder(tmp_path)


def test_image_list(tmp_path):
    write_coco(tmp_path, lambda content, split: content.pop('annotations'))
    spec = read_image_list(tmp_path / VAL_FILE, tmp_path / 'val2017')
    assert (spec.classes, spec.category_ids, spec.findings) == (CLASSES, [1, 4, 7], [])
    assert [(sample.id, sample.path.name) for sample in spec.splits['val']] == [(n, f'{n}.jpg') for n in range(1, 5)]


def with_blank_images(root, file):
    content = json.loads(file.read_bytes())
    for image in content['images']:
        name = PureWindowsPath(image['file_name']).name
        save(root / 'images' / name, Image.new('1', (image['width'], image['height'])), format='PNG', compress_level=1)
    write(root / 'val.json', content)
    return content


@pytest.mark.parametrize(
    'file', ['coco_mini/annotations/instances_val2017.json', 'coco_eval/instances_val2014_100.json']
)
def test_real_coco_is_unchanged(tmp_path, shared, file):
    content = with_blank_images(tmp_path, shared / 'data' / file)
    spec = read_folder(tmp_path, splits=('val',))
    assert spec.category_ids == [category['id'] for category in content['categories']]
    for sample in spec.splits['val']:
        records = [record for record in content['annotations'] if record['image_id'] == sample.id]
        for item, record in zip(sample.instances, records, strict=True):
            x, y, w, h = record['bbox']
            assert (item.box, item.area, item.crowd) == ((x, y, x + w, y + h), record['area'], record['iscrowd'])
            assert item.crowd or item.segmentation == record['segmentation']


def test_stuff_maps_are_attached(shared):
    spec = read_folder(shared / 'data/coco_mini')
    assert all(sample.mask_path.is_file() for samples in spec.splits.values() for sample in samples)


@pytest.mark.parametrize(
    ('name', 'task', 'classes', 'objects'),
    [
        ('roboflow_boxes', 'boxes', 13, 376),
        ('label_studio_polygons', 'instances', 5, 64),
        ('makesense_polygons', 'instances', 1, 141),
        ('via_boxes', 'instances', 3, 18),
        ('cvat_boxes', 'boxes', 1, 20),
        ('labelme_converted', 'instances', 2, 22),
        ('script_subset_no_info', 'instances', 80, 47),
    ],
)
def test_real_exports(tmp_path, shared, name, task, classes, objects):
    with_blank_images(tmp_path, shared / f'data/coco_exports/{name}.json')
    spec = read_folder(tmp_path, splits=('val',))
    spec.raise_on_errors()
    assert (spec.task, len(spec.classes)) == (task, classes)
    assert sum(len(sample.instances) for sample in spec.splits['val']) == objects


def with_dirt(content, split):
    records, nan = content['annotations'], float('nan')
    records[0].update(bbox=[0, 0, 0, 0], area=0)
    records[1].update(bbox=[nan, 1, 2, 3], area=nan)
    records[2]['segmentation'].append([1, 1, 5, nan, 9, 9])
    records.append(records[3] | {'id': 100})
    records.append({'id': 101, 'image_id': 1, 'category_id': 1, 'segmentation': [], 'bbox': [0, 0, 0, 0]})
    records.append({'id': 102, 'image_id': 1, 'segmentation': [], 'bbox': []})


def test_dirt_is_cleaned_and_reported_once_for_each_kind(tmp_path):
    spec = read_folder(write_coco(tmp_path, with_dirt))
    assert_is_clean_set(spec, 'instances')
    ids = [[int(place.split()[-1]) for place in finding.places] for finding in spec.findings]
    assert ids == [[2, 3, 2, 3], [100, 100], [101, 102, 101, 102], [1, 1]]


def test_a_further_training_file_is_named_or_joined_on_request(tmp_path):
    write_coco(tmp_path)
    write_coco(tmp_path, file='annotations/{}.json', images='{}', splits=['train_b'])
    assert 'annotations/train_b.json is not used' in read_folder(tmp_path).findings[0].message
    (tmp_path / 'annotations/instances_train2017.json').rename(tmp_path / 'annotations/train2017.json')
    samples = read_folder(tmp_path, train_split='train').splits['train']
    assert len({sample.path for sample in samples}) == len({sample.id for sample in samples}) == 8


def test_a_file_without_any_category_has_one_class(tmp_path):
    def change(content, split):
        each('annotations', category_id=None)(content, split)
        content['categories'] = []

    spec = read_folder(write_coco(tmp_path, change))
    assert (spec.classes, spec.category_ids, spec.findings[0].level) == (['object'], [1], 'warning')
    assert [item.label for item in spec.splits['val'][0].instances] == [0, 0, 0]
