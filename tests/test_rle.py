import numpy as np
import pytest
from pycocotools import mask as coco_mask

from swin_dense.rle import covers, decode_crop, encode_crop, resized_rle, to_rle


def reference(mask):
    rle = coco_mask.encode(np.asfortranarray(mask, np.uint8))
    return {'size': rle['size'], 'counts': rle['counts'].decode()}


@pytest.mark.parametrize('density', [0, 0.02, 0.5, 0.98, 1])
@pytest.mark.parametrize('largest', [4, 40, 400])
def test_crops_anywhere_match_pycocotools(density, largest):
    rng = np.random.default_rng(largest)
    for _ in range(40):
        height, width = rng.integers(1, largest, 2).tolist()
        crop = rng.random(rng.integers(0, largest, 2)) < density
        x, y = rng.integers(-largest // 2, largest // 2, 2)
        canvas = np.zeros((3 * largest, 3 * largest), bool)
        canvas[largest + y :, largest + x :][: crop.shape[0], : crop.shape[1]] = crop
        whole = canvas[largest : largest + height, largest : largest + width]
        expected = reference(whole)
        assert encode_crop(crop, x, y, height, width) == expected

        mask, left, top = decode_crop(expected)
        assert [left, top, *mask.shape[::-1]] == coco_mask.toBbox(expected).tolist()
        assert np.array_equal(mask, whole[top : top + mask.shape[0], left : left + mask.shape[1]])


def test_an_image_too_large_to_allocate():
    crop = np.eye(5, dtype=bool)
    mask, x, y = decode_crop(encode_crop(crop, np.int32(900_000), np.int32(800_000), 10**6, 10**6))
    assert (x, y) == (900_000, 800_000)
    assert np.array_equal(mask, crop)


def test_counts_may_be_bytes():
    assert decode_crop(coco_mask.encode(np.ones((3, 2), np.uint8, order='F')))[0].tolist() == [[True] * 2] * 3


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
