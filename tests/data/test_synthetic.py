import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO

from swin_dense.data.synthetic import make_instances, make_semantic


@pytest.mark.parametrize(('size', 'objects'), [((96, 128), (2, 5)), ((8, 20), (1, 30)), ((64, 64), (0, 0))])
def test_both_layouts_describe_the_same_scenes(tmp_path, size, objects):
    coco = COCO(make_instances(tmp_path / 'a', 1, 5, size=size, objects=objects) / 'annotations/instances_val2017.json')
    root = make_semantic(tmp_path / 'b', 1, 5, size=size, objects=objects)
    names = (root / 'classes.txt').read_text().split()
    assert len(coco.imgs) == 5
    for number, image in coco.imgs.items():
        assert np.array(Image.open(tmp_path / 'a/val2017' / image['file_name'])).shape == (*size, 3)
        assert objects[0] <= len(coco.imgToAnns[number]) <= objects[1]
        expected = np.full(size, names.index('background') + 1)
        for entry in coco.imgToAnns[number]:
            assert entry['bbox'] == coco_mask.toBbox(entry['segmentation']).tolist()
            assert entry['area'] == coco_mask.area(entry['segmentation']) > 0
            expected[coco.annToMask(entry) > 0] = names.index(coco.cats[entry['category_id']]['name']) + 1
        assert np.array_equal(Image.open(root / f'annotations/validation/{number:06d}.png'), expected)


def test_the_seed_decides_the_images_and_none_repeats(tmp_path):
    def images(name, seed):
        return {path.read_bytes() for path in make_instances(tmp_path / name, 3, 3, seed, (32, 32)).rglob('*.jpg')}

    assert images('a', 0) == images('b', 0)
    assert len(images('a', 0) | images('c', 1)) == 12
