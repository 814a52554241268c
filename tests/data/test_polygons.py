import cv2
import numpy as np
import pytest
from pycocotools import mask as coco_mask

from swin_dense.data.polygons import to_polygons
from swin_dense.rle import encode_crop


def blobs(seed):
    """From single pixels and noise to large smooth shapes, with holes, islands in them and several parts."""
    rng = np.random.default_rng(seed)
    height, width = (2 ** rng.uniform(0, 8, 2)).astype(int)
    field = cv2.GaussianBlur(rng.normal(size=(height, width)), (0, 0), 2 ** rng.uniform(-2, 4))
    return field >= np.quantile(field, rng.uniform(0, 1))


def iou(first, second):
    return (first & second).sum() / (first | second).sum()


@pytest.mark.parametrize('joined', [False, True])
def test_pycocotools_fills_the_mask_back(joined):
    for seed in range(200):
        mask = np.pad(blobs(seed), [(seed % 3, seed % 2), (seed % 5, 0)])
        polygons = to_polygons(encode_crop(mask, 0, 0, *mask.shape), joined)
        assert min(map(len, polygons)) >= 3 and (len(polygons) == 1 or not joined)
        rles = coco_mask.frPyObjects([polygon.ravel().tolist() for polygon in polygons], *mask.shape)
        assert iou(coco_mask.decode(coco_mask.merge(rles)) > 0, mask) >= 0.975, seed


def test_a_smooth_object_has_few_points_and_suits_opencv_too():
    mask = cv2.ellipse(np.zeros((300, 400), np.uint8), (200, 150), (150, 90), 30, 0, 360, 1, cv2.FILLED) > 0
    (polygon,) = to_polygons(encode_crop(mask, 0, 0, 300, 400))
    assert len(polygon) < 50
    assert iou(cv2.fillPoly(np.zeros((300, 400), np.uint8), [polygon.round().astype(np.int32)], 1) > 0, mask) > 0.96


def test_an_empty_mask_has_no_outline():
    assert to_polygons(encode_crop(np.zeros((3, 3), bool), 0, 0, 3, 3)) == []
