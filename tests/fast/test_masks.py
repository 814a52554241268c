import numpy as np
import pytest
from mmdet.structures.mask import BitmapMasks

from swin_dense.fast.det.masks import LazyMasks


def transformed(seed):
    """The same random masks after the same random transforms, held lazily and as mmdet's bitmaps."""
    rng = np.random.default_rng(seed)
    height, width = rng.integers(30, 90, 2).tolist()
    crops = [(rng.random(rng.integers(0, 15, 2)) < 0.7, *rng.integers(0, 15, 2).tolist()) for _ in range(4)]
    bitmaps = np.zeros((4, height, width), np.uint8)
    for bitmap, (mask, x, y) in zip(bitmaps, crops, strict=True):
        bitmap[y : y + mask.shape[0], x : x + mask.shape[1]] = mask
    both = [LazyMasks(crops, np.arange(height), np.arange(width)), BitmapMasks(bitmaps, height, width)]
    steps = [
        ('rescale', tuple(rng.integers(40, 200, 2).tolist())),
        ('resize', tuple(rng.integers(40, 200, 2).tolist())),
        ('flip', rng.choice(['horizontal', 'vertical', 'diagonal'])),
        ('crop', np.array([*rng.integers(0, 6, 2), *rng.integers(30, 200, 2)])),
        ('__getitem__', rng.permutation(4)),
    ]
    for index in rng.permutation(len(steps)):
        both = [getattr(masks, steps[index][0])(steps[index][1]) for masks in both]
    return rng, *(masks.pad((224, 256)) for masks in both)


@pytest.mark.parametrize('seed', range(20))
def test_equal_to_mmdets_bitmaps(seed):
    rng, lazy, bitmaps = transformed(seed)
    assert isinstance(lazy, LazyMasks)
    np.testing.assert_array_equal(lazy.masks, bitmaps.masks)

    corners = rng.uniform(0, 60, (12, 2))
    boxes = np.hstack([corners, corners + rng.uniform(0, 150, (12, 2))]).astype(np.float32)
    chosen = rng.integers(4, size=12)
    ours, stock = (masks.crop_and_resize(boxes, (28, 28), chosen, binarize=False).masks for masks in (lazy, bitmaps))
    np.testing.assert_allclose(ours, stock, atol=1e-4)
    clear = np.abs(stock - 0.5) > 1e-4
    np.testing.assert_array_equal(lazy.crop_and_resize(boxes, (28, 28), chosen).masks[clear], (stock >= 0.5)[clear])


def test_other_transforms_fall_back_to_bitmaps():
    _, lazy, bitmaps = transformed(0)
    np.testing.assert_array_equal(lazy.rotate((224, 256), 20).masks, bitmaps.rotate((224, 256), 20).masks)
    assert len(lazy[np.zeros(4, bool)].rescale((50, 50))) == 0
