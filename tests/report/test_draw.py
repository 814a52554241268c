import numpy as np
import pytest

from swin_dense.report.draw import contact_sheet, draw_instances, draw_label_map
from swin_dense.report.tags import Tagger, colour, render_tag
from swin_dense.rle import encode_crop


def grey(height, width):
    return np.broadcast_to(np.uint8(100), (height, width, 3))  # read-only, so drawing in place would fail


def test_a_mask_tints_its_own_pixels_only():
    mask = np.ones((60, 60), bool)
    mask[20:40, 20:40] = False
    rles = [encode_crop(mask, 50, 30, 100, 200)]
    picture = draw_instances(grey(100, 200), [[50, 30, 110, 90]], [1], ['a', 'b'], rles=rles)
    assert np.allclose(picture[40, 60], 58 + 0.42 * np.array(colour(1)), atol=1)
    assert picture[60, 80].tolist() == picture[60, 150].tolist() == [100] * 3


def test_a_label_map_tints_classes_and_darkens_ignored_pixels():
    labels = np.repeat(np.array([0, 1, 65535], np.uint16), 400)[:, None].repeat(300, axis=1)
    picture = draw_label_map(grey(1200, 300), labels, ['a', 'b'])
    expected = (np.array([colour(0), colour(1), (0, 0, 0)]) + 100) / 2
    assert np.allclose(picture[[50, 750, 1150], 5], expected, atol=1)


@pytest.mark.parametrize('size', [(1, 1), (1, 300), (300, 1), (14, 14), (513, 40)])
def test_odd_sizes_boxes_and_names(size):
    names = ['Größe\nжди 猫 \udcff', 'x' * 5000, '']
    boxes = [[-20, -20, 900, 900], [5, 5, 5, 5], [2000, 2000, 2100, 2100]]
    rles = [encode_crop(np.ones((9, 9), bool), 0, 0, *size), encode_crop(np.ones((0, 0), bool), 0, 0, *size), None]
    assert draw_instances(grey(*size), boxes, [0, 1, 2], names, [0.5] * 3, rles).shape == (*size, 3)
    assert np.array_equal(draw_instances(grey(*size), [], [], names), grey(*size))
    assert draw_label_map(grey(*size), np.ones(size, np.int64), names).shape == (*size, 3)


def test_letters_beyond_ascii_have_their_own_shapes():
    assert len({render_tag(letter, 14, (0, 0, 0), 99).tobytes() for letter in 'äöжяλ'}) == 5


def test_tags_never_cover_each_other():
    tagger = Tagger(grey(100, 100).copy())
    assert [tagger.write('a', (0, 0, 0), [(10, 10, 0, 0), (10, 50, 0, 0)]) for _ in range(3)] == [True, True, False]


def test_a_sheet_shows_every_image():
    sizes = [(30, 400), (400, 30), (1, 3000), (200, 200), (200, 200)]
    images = [np.full((*size, 3), (index, 0, 200), np.uint8) for index, size in enumerate(sizes)]
    sheet = contact_sheet(images, list('abcde'))
    assert all((sheet == image[0, 0]).all(axis=2).any() for image in images)
