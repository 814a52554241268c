import numpy as np
import pytest
from pycocotools import mask as coco_mask

from swin_dense.data.rle import covers, resized_rle, to_rle


@pytest.mark.parametrize('seed', range(20))
def test_covers_accepts_exactly_whole_masks(seed):
    random = np.random.default_rng(seed)
    height, width = random.integers(2, 300, 2)
    mask = np.asfortranarray(random.random((height, width)) < random.random() ** 4, np.uint8)
    counts = to_rle(coco_mask.encode(mask), height, width)['counts']
    assert covers(counts, mask.size)
    assert not any(covers(damaged, mask.size) for damaged in (counts[:-1], counts + '1', 'é' + counts, ''))


def test_all_forms_of_a_mask_agree():
    expected = np.zeros((4, 6), np.uint8)
    expected[1:3, 2:4] = 1
    for form in ([[2, 1, 4, 1, 4, 3, 2, 3], [0, 0, 1, 1]], {'size': [4, 6], 'counts': [9, 2, 2, 2, 9]}):
        rle = to_rle(form, 4, 6)
        assert isinstance(rle['counts'], str)
        assert np.array_equal(coco_mask.decode(rle), expected)
        assert np.array_equal(coco_mask.decode(resized_rle(rle, 2, (12, 8))), expected.repeat(2, 0).repeat(2, 1))
    assert coco_mask.area(to_rle([], 4, 6)) == 0
