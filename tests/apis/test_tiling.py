import tracemalloc

import cv2
import numpy as np
import pytest

from swin_dense.apis.tiling import predict_tiled
from swin_dense.errors import UserError
from swin_dense.inference.result import Result
from swin_dense.rle import encode_crop
from tests.apis.colour_model import ColourModel


def scene(seed, ellipses):
    """Shapes from specks to several tiles wide. Those of one colour do not touch; those of different colours may."""
    rng = np.random.default_rng(seed)
    height, width = rng.integers(60, 400, 2)
    layers = np.zeros((3, height, width), np.uint8)
    for _ in range(40):
        centre, radii = rng.integers(0, (width, height)), (2 ** rng.uniform(1, 7, 2)).astype(int)
        shape = np.zeros((height, width), np.uint8)
        if ellipses:
            cv2.ellipse(shape, centre.tolist(), radii.tolist(), rng.uniform(0, 180), 0, 360, 255, cv2.FILLED)
        else:
            cv2.rectangle(shape, (centre - radii).tolist(), (centre + radii).tolist(), 255, cv2.FILLED)
        layer = layers[rng.integers(3)]
        if not (layer & cv2.dilate(shape, np.ones((3, 3)))).any():
            layer |= shape
    return np.dstack(layers)


def objects(result):
    rles = [rle['counts'] for rle in result.rles] if result.rles else [None] * len(result.boxes)
    scores = result.scores.round(4).tolist()
    return sorted(zip(result.labels.tolist(), result.boxes.tolist(), scores, rles, strict=True))


@pytest.mark.parametrize('task', ['instances', 'boxes'])
@pytest.mark.parametrize('overlap', [0.1, 0.25, 0.5])
def test_tiles_give_a_perfect_models_objects_exactly(task, overlap):
    model = ColourModel(task)
    for seed in range(12):
        image = scene(seed, ellipses=task == 'instances')
        assert objects(predict_tiled(model, image, 96, overlap)) == objects(model(image)), seed


@pytest.mark.parametrize('size', [32, 77, 200, 1000])
def test_tiles_give_a_perfect_models_label_map_exactly(size):
    image = np.random.default_rng(0).integers(0, 255, (131, 333, 3), np.uint8)
    assert np.array_equal(predict_tiled(ColourModel('semantic'), image, size).label_map, image.argmax(axis=2))


def test_labels_come_from_the_middle_of_tiles_and_may_pass_255():
    def model(tile):
        return Result(class_names=['x'] * 300, label_map=np.pad(np.full((48, 48), 299), 8))

    assert (predict_tiled(model, np.zeros((300, 300, 3), np.uint8), 64).label_map[8:-8, 8:-8] == 299).all()


def test_a_cut_false_alarm_is_dropped():
    def model(tile):
        boxes = np.array([[90, 40, 100, 60]], np.float32)  # at the right edge of every tile
        return Result(class_names=['x'], boxes=boxes, scores=np.ones(1), labels=np.zeros(1, int))

    assert predict_tiled(model, np.zeros((100, 175, 3), np.uint8), 100).boxes.tolist() == [[165, 40, 175, 60]]


def test_an_empty_image_gives_an_empty_result():
    result = predict_tiled(ColourModel(), np.zeros((100, 150, 3), np.uint8), 64)
    assert result.boxes.shape == (0, 4)
    assert result.masks.shape == (0, 100, 150)


def test_nothing_the_size_of_the_image_is_allocated():
    def model(tile):
        rles = [encode_crop(np.ones((20, 20), bool), 240, 240, 500, 500)]
        boxes = np.array([[240, 240, 260, 260]], np.float32)
        return Result(class_names=['x'], boxes=boxes, scores=np.ones(1), labels=np.zeros(1, int), rles=rles)

    tracemalloc.start()
    result = predict_tiled(model, np.broadcast_to(np.uint8(0), (5000, 5000, 3)), 500)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(result.rles) == 13 * 13
    assert peak < 5000 * 5000 / 4


@pytest.mark.parametrize(('size', 'overlap'), [(0, 0.25), (64, 0), (64, 100)])
def test_senseless_tiles_are_refused(size, overlap):
    with pytest.raises(UserError, match='--tile'):
        predict_tiled(ColourModel(), np.zeros((9, 9, 3), np.uint8), size, overlap)


def test_an_object_seen_only_in_pieces_gets_one_further_tile():
    image = np.zeros((100, 175, 3), np.uint8)
    image[30:70, 50:125, 0] = 255
    seen = []

    def model(tile):
        seen.append(np.count_nonzero(tile))
        return ColourModel()(tile)

    assert predict_tiled(model, image, 100).boxes.tolist() == [[50, 30, 125, 70]]
    assert seen == [40 * 50, 40 * 50, 40 * 75]
