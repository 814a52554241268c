import json
import tracemalloc

import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as coco_mask

from swin_dense.errors import UserError
from swin_dense.inference.result import Result
from swin_dense.rle import encode_crop


def squares(count=3, size=(120, 200)):
    corners = [(10 + 60 * (index % 10), 40 + 60 * (index // 10)) for index in range(count)]
    return Result(
        class_names=['cat', 'dog'],
        image=np.full((*size, 3), 128, np.uint8),
        boxes=np.array([(x, y, x + 40, y + 30) for x, y in corners], np.float32),
        scores=np.linspace(0.9, 0.1, count, dtype=np.float32),
        labels=np.arange(count) % 2,
        rles=[encode_crop(np.ones((30, 40), bool), x, y, *size) for x, y in corners],
    )


def test_masks_match_pycocotools():
    result = squares()
    assert result.masks.dtype == bool
    assert np.array_equal(result.masks, coco_mask.decode(result.rles).transpose(2, 0, 1))


def test_above_keeps_the_fields_together():
    result = squares().above(0.4)
    assert repr(result) == 'Result(boxes and masks: 1 cat, 1 dog)'
    assert np.array_equal(result.masks, squares().masks[:2])
    assert result.above(1).masks.shape == (0, 120, 200)


def test_take_accepts_positions_and_booleans():
    result = squares()
    for keep in ([0, 2], result.labels == 0):
        assert np.array_equal(result.take(keep).masks, result.masks[[0, 2]])
        assert result.take(keep).labels.tolist() == [0, 0]


def test_coco_entries():
    assert json.dumps(squares().to_coco(5, np.array([0, 18]))) == json.dumps(squares().to_coco(5, [0, 18]))
    entries = json.loads(json.dumps(squares().to_coco(5, [0, 18])))
    assert [entry['category_id'] for entry in entries] == [0, 18, 0]
    assert entries[1]['bbox'] == coco_mask.toBbox(entries[1]['segmentation']).tolist() == [70, 40, 40, 30]
    assert (entries[1]['image_id'], entries[1]['score']) == (5, 0.5)


def test_save_draws_only_sure_objects(tmp_path):
    squares().save(tmp_path / 'new' / 'a.PNG')
    changed = (np.array(Image.open(tmp_path / 'new' / 'a.PNG')) != 128).any(axis=2)
    assert changed[55, [30, 90, 150]].tolist() == [True, True, False]
    with pytest.raises(UserError, match=r'a\.txt'):
        squares().save(tmp_path / 'a.txt')


def test_drawing_many_masks_holds_no_whole_mask():
    squares().draw()  # loads the font
    result = squares(100, (4000, 6000))
    tracemalloc.start()
    result.draw(0)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < result.image.nbytes + 4000 * 6000 / 2
