import csv
import json
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO

from swin_dense.data.bands import Reader, Scaling
from swin_dense.data.discover import read_folder
from swin_dense.data.images import read_image
from swin_dense.errors import UserError
from swin_dense.inference.result import Result
from swin_dense.rle import to_rle
from tests.apis.colour_model import ColourModel
from tests.cli.test_predict import predict, read, write, write_video  # noqa: F401
from tests.data.test_polygons import iou

NAMES = ('=1+1', 'no', '#3 größe')


@pytest.fixture
def scenes(predict, monkeypatch):  # noqa: F811
    """Images under awkward names. Red holds a ring and a speck, and all that is green is one object."""
    usual = ColourModel.find

    def find(self, image):
        result = usual(self, image)
        green = np.flatnonzero(result.labels == 1)
        if result.rles and len(green) > 1:
            rle = result.rles[green[0]] = to_rle(coco_mask.merge([result.rles[i] for i in green]), *image.shape[:2])
            result.boxes[green[0]] = np.cumsum(coco_mask.toBbox(rle).reshape(2, 2), 0).ravel()
            result = result.take(np.setdiff1d(range(len(result)), green[1:]))
        return result

    monkeypatch.setattr(ColourModel, 'find', find)
    monkeypatch.setattr(ColourModel, 'class_names', NAMES)
    names = ['a/1.png', 'b/1.png', 'a_1.bmp', 'val/x_mask.png', 'classes.tif', '=a b%.jpg.png', 'turned.png', 'no.png']
    for index, name in enumerate(names):
        image = np.zeros((240, 330 + index, 3), np.uint8)
        if name != 'no.png':
            cv2.circle(image, (100 + index, 100), 60, (255, 0, 0), 70)
            image[236:, 2:5, 0] = image[10:90, 230:, 1] = image[120:220, 240:320, 1] = 255
        exif = Image.Exif()
        exif.update({274: 6} if name == 'turned.png' else {})
        Path('in', name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(Path('in', name), **{'exif': exif} if exif else {})
    return predict


def expected(task='instances'):
    """By the name of its image in the data set: what the model finds in each input."""
    records = read('out/images.json')['images']
    return {Path(record['image']).name: ColourModel(task)(record['file_name']).above() for record in records}


def read_back():
    spec = read_folder('out')
    spec.raise_on_errors()
    assert spec.made_split and not [finding for finding in spec.findings if 'not used' in finding.message]
    return spec, {sample.path.name: sample for split in spec.splits.values() for sample in split}


@pytest.mark.parametrize('task', ['boxes', 'instances'])
@pytest.mark.parametrize('form', ['coco', 'yolo'])
def test_the_data_set_reads_back_as_the_same_objects(scenes, task, form):
    assert scenes(f'{task} in --out out --labels {form}') == 0
    shutil.move('in', 'gone')
    spec, samples = read_back()
    shutil.move('gone', 'in')
    assert spec.task == task and set(spec.classes) == set(NAMES) and len(samples) == 8
    for name, result in expected(task).items():
        sample = samples[name]
        assert np.array_equal(Image.open(sample.path), result.image)  # without a turn left to apply
        assert [spec.classes[item.label] for item in sample.instances] == [NAMES[label] for label in result.labels]
        for index, item in enumerate(sample.instances):
            assert item.box == pytest.approx(result.boxes[index], abs=0.01 if task == 'boxes' else 2.5)
            if task == 'instances':
                mask = coco_mask.decode(to_rle(item.segmentation, sample.height, sample.width)) > 0
                assert iou(mask, result.masks[index]) > 0.97


@pytest.mark.parametrize('form', ['coco', 'yolo'])
def test_supervision_reads_the_same_objects(scenes, form):
    loader = pytest.importorskip('supervision').DetectionDataset
    scenes(f'instances in --out out --labels {form} --no-overlays')
    assert not list(Path('out').rglob('*.overlay.*'))
    if form == 'coco':
        data = loader.from_coco('out/images', 'out/annotations/instances_default.json', mask_rasterizer='pycocotools')
    else:
        data = loader.from_yolo('out/images', 'out/labels', 'out/data.yaml')
    results = expected()
    assert len(data) == 8
    for path, _, found in data:
        result = results[Path(path).name]
        assert [data.classes[label] for label in found.class_id] == [NAMES[label] for label in result.labels]
        for ours, theirs in zip(result.masks, found.mask if len(found) else [], strict=True):
            assert iou(ours, theirs) > 0.95


def test_coco_has_what_the_labelling_tools_ask_for(scenes, monkeypatch):
    monkeypatch.setattr(ColourModel, 'category_ids', (0, 1, 2))
    scenes('instances in --out out --labels coco')
    coco = COCO('out/annotations/instances_default.json')
    assert sorted(coco.cats) == [1, 2, 3]
    for entry in coco.anns.values():
        assert isinstance(entry['segmentation'], list) and entry['iscrowd'] == 0
        assert coco.annToMask(entry).sum() == pytest.approx(entry['area'], rel=0.03)


@pytest.mark.parametrize('count', [3, 300])
def test_masks_read_back_as_the_same_label_maps(scenes, monkeypatch, count):
    names = (*NAMES, *(f'class {number}' for number in range(3, count)))
    monkeypatch.setattr(ColourModel, 'class_names', names)
    assert scenes('semantic in --out out --labels masks') == 0
    spec, samples = read_back()
    assert spec.classes == list(names) and len(samples) == 8
    for sample in samples.values():
        assert np.array_equal(spec.label_mapping.read(sample.mask_path), read_image(sample.path).argmax(axis=2))


def test_photographs_are_copied_and_frames_become_images(predict):  # noqa: F811
    write('in/a.JPEG'), write('in/clip_frame000001.jpg', 40), write_video('in/clip.mp4')
    for _ in range(2):
        assert predict('boxes in --out out --labels yolo') == 0
    assert Path('out/images/a.jpg').read_bytes() == Path('in/a.JPEG').read_bytes()
    samples = {sample.path.stem: sample for split in read_folder('out').splits.values() for sample in split}
    assert len(samples) == 6
    lefts = [samples[f'clip_frame{number:06d}'].instances[0].box[0] for number in range(4)]
    assert lefts == pytest.approx([0, 16, 32, 48], abs=0.01)


def test_images_of_more_bands_keep_them(predict, monkeypatch):  # noqa: F811
    monkeypatch.setattr(ColourModel, 'reader', Reader(Scaling(dtype='uint16', low=[0] * 5, high=[999] * 5)))
    bands = np.zeros((40, 50, 5), np.uint16)
    bands[5:20, 5:20, 0] = 900
    tifffile.imwrite('a.tif', bands, photometric='minisblack', planarconfig='contig')
    assert predict('boxes a.tif --out out --labels coco') == 0
    assert np.array_equal(tifffile.imread('out/images/a.tif'), bands)


@pytest.mark.parametrize(
    ('line', 'message'),
    [
        ('semantic in --out new --labels yolo', 'Use --labels masks'),
        ('instances in --out new --labels masks', '--labels coco or --labels yolo'),
        ('boxes in/a.png --out out --labels yolo', 'b.png is not from these inputs'),
        ('boxes in --out out --labels coco', 'in this format'),
        ('boxes out/images --out out --labels yolo', 'lies in out'),
        ('boxes in --out out --labels yolo', 'a.txt has been changed'),
    ],
)
def test_a_data_set_is_neither_mixed_nor_replaced(predict, line, message):  # noqa: F811
    write('in/a.png'), write('in/b.png')
    predict('boxes in --out out --labels yolo')
    Path('out/labels/a.txt').write_text('corrected')
    with pytest.raises(UserError, match=message):
        predict(line)
    assert Path('out/labels/a.txt').read_text() == 'corrected' and not Path('new').exists()


def test_the_unsure_images_come_first_and_names_stay_text(predict, monkeypatch):  # noqa: F811
    scores = {16: [0.99] * 30, 20: [0.95, 0.35, 0.25], 24: [], 28: [0.98, 0.6]}

    def find(self, image):
        found = np.array(scores[image[20, :, 0].argmax()], np.float32)
        boxes = np.tile(np.float32([1, 1, 9, 9]), (len(found), 1))
        return Result(class_names=self.class_names, boxes=boxes, scores=found, labels=np.zeros(len(found), int))

    monkeypatch.setattr(ColourModel, 'find', find)
    for left in scores:
        write(f'={left}.png', left)
    predict('boxes . --out out')
    images = json.loads(Path('out/images.json').read_text())['images']
    assert [image['id'] for image in images] == [2, 4, 1, 3]
    rows = list(csv.DictReader(Path('out/images.csv').read_text('utf-8-sig').splitlines()))
    assert [row['file_name'] for row in rows] == [f"'={left}.png" for left in (20, 28, 16, 24)]
