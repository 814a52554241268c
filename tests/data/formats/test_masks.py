import pickle

import cv2
import numpy as np
import pytest
from PIL import Image

from swin_dense.data.discover import read_folder
from swin_dense.errors import UserError
from tests.data.helpers import CLASSES, COLOURS, errors, label_map, save, write, write_masks

ADE = dict(image='images/{split}/{n}.jpg', mask='annotations/{split}/{n}.png', splits=('training', 'validation'))
COLOURED = [f'{name} {r} {g} {b}' for name, (r, g, b) in zip(CLASSES, COLOURS, strict=True)]


def painted(*values, dtype=np.uint8):
    """The values of the labels 0, 1, 2 and of unlabelled pixels."""
    return lambda labels: np.array(values, dtype)[labels]


from_zero, from_one = painted(0, 1, 2, 255), painted(1, 2, 3, 0)
colours = painted(*COLOURS, (0, 0, 0))


def palette(labels):
    image = Image.fromarray(from_one(labels))
    image.putpalette([0, 0, 0, *COLOURS.ravel()])
    return image


def shuffled_palette(labels):
    """As a PNG optimiser leaves them: every file has its own order."""
    return palette(labels).remap_palette(np.random.default_rng(labels.sum()).permutation(4).tolist())


def assert_reads(spec, classes=CLASSES, expected=from_zero):
    spec.raise_on_errors()
    assert (spec.task, spec.classes, spec.made_split) == ('semantic', classes, False)
    label_mapping = pickle.loads(pickle.dumps(spec.label_mapping))
    for split, samples in spec.splits.items():
        assert len(samples) == 3
        for n, sample in enumerate(samples):
            labels = label_mapping.read(sample.mask_path)
            assert labels.dtype == (np.uint8 if len(classes) <= 255 else np.uint16)
            assert np.array_equal(labels, expected(label_map(n + 10 * (split == 'val'))))


FORMS = {
    'from 0': (from_zero, CLASSES),
    'void named first': (from_one, ['unlabeled', *CLASSES]),
    'void named last': (painted(0, 1, 2, 3), [*CLASSES, 'Void']),
    'grey as RGB': (lambda labels: np.dstack([from_zero(labels)] * 3), CLASSES),
    '16 bits': (painted(0, 1, 2, 65535, dtype=np.uint16), CLASSES),
    'stated values': (painted(300, 44, 255, 0, dtype=np.uint16), ['300 cat', '44: dog', '255,emu']),
    'values last': (painted(9, 5, 7, 255), ['cat,9', 'dog: 5', 'emu\t7']),
    'palette': (palette, ['void', *CLASSES]),
    'palette with colours': (palette, COLOURED),
    'shuffled palettes': (shuffled_palette, COLOURED),
    'colours': (colours, COLOURED),
    'hexadecimal': (colours, ['#c80000 cat', '#005A1E dog', '#808080 emu']),
    'transparent': (painted(*[(*colour, 255) for colour in COLOURS], (9, 8, 7, 0)), COLOURED),
    'colours for display': (from_zero, COLOURED),
}


@pytest.mark.parametrize('layout', [{}, ADE], ids=['plain', 'ade'])
@pytest.mark.parametrize('form', FORMS)
def test_every_form_gives_the_same_labels(tmp_path, form, layout):
    assert_reads(read_folder(write_masks(tmp_path, *FORMS[form], **layout)))


@pytest.mark.parametrize(
    ('image', 'mask'),
    [
        ('{split}/images/{n}.JPG', '{split}/masks/{n}.tif'),
        ('img_dir/{split}/{n}.png', 'ann_dir/{split}/{n}.bmp'),
        ('{split}/{n}.jpg', '{split}annot/{n}.png'),
        ('{split}/{n}.jpg', '{split}_labels/{n}_L.png'),
        ('{split}/{n}.jpg', '{split}/{n}_mask.png'),
        ('images/{split}/case{n}/é.jpg', 'labels/{split}/case{n}/é.png'),
        ('segmentation/images/{split}/{n}.jpg', 'segmentation/gt/{split}/{n}.jpg.png'),
    ],
)
def test_layouts(tmp_path, image, mask):
    assert_reads(read_folder(write_masks(tmp_path, from_zero, image=image, mask=mask)))


@pytest.mark.parametrize(
    ('name', 'content'),
    [
        ('class_dict.csv', '\ufeffname,r,g,b\r\ncat,200,0,0\r\ndog, 0, 90, 30\r\nemu,128,128,128\r\n,,,\r\n'),
        ('classes.csv', '"B";"G";"R";"Note";"Name"\n0;0;200;a;"cat"\n30;90;0;;dog\n128;128;128;"b;c";emu'),
        ('labelmap.txt', '# label:color_rgb:parts:actions\ncat:200,0,0::\ndog:0,90,30::\nemu:128,128,128::\n'),
    ],
)
def test_class_lists_of_other_tools(tmp_path, name, content):
    write(tmp_path / name, content)
    assert_reads(read_folder(write_masks(tmp_path, colours, None)))


@pytest.mark.parametrize('layout', [{}, ADE], ids=['plain', 'ade'])
@pytest.mark.parametrize('paint', [painted(0, 255, 0, 0), painted(0, 1, 0, 0), painted(0, 1, 0, 0, dtype=bool)])
@pytest.mark.parametrize(
    ('listed', 'classes'),
    [(None, ['background', 'foreground']), (['crack'], ['background', 'crack']), (['a', 'b'], ['a', 'b'])],
)
def test_binary_masks_have_two_classes(tmp_path, paint, listed, classes, layout):
    assert_reads(read_folder(write_masks(tmp_path, paint, listed, **layout)), classes, painted(0, 1, 0, 0))


def test_one_value_more_than_names_is_settled_only_by_the_ade20k_layout(tmp_path):
    assert_reads(read_folder(write_masks(tmp_path / 'ade', from_one, **ADE)))
    with pytest.raises(UserError, match='--mask-zero'):
        read_folder(write_masks(tmp_path / 'plain', from_one))
    assert_reads(read_folder(tmp_path / 'plain', mask_zero='ignore'))


@pytest.mark.parametrize('classes', [['dog', 'emu'], ['1 dog', '2 emu']])
def test_a_large_unnamed_zero_is_asked_about(tmp_path, classes):
    write_masks(tmp_path, painted(0, 1, 2, 0), classes)
    with pytest.raises(UserError, match='--mask-zero'):
        read_folder(tmp_path)
    assert_reads(read_folder(tmp_path, mask_zero='class'), ['background', 'dog', 'emu'], painted(0, 1, 2, 0))
    assert_reads(read_folder(tmp_path, mask_zero='ignore'), ['dog', 'emu'], painted(255, 0, 1, 255))


@pytest.mark.parametrize(('layout', 'classes'), [(ADE, CLASSES), ({}, [*CLASSES, 'fox'])])
def test_an_open_first_value_is_asked_about(tmp_path, layout, classes):
    write_masks(tmp_path, painted(0, 1, 2, 0), classes, **layout)
    with pytest.raises(UserError, match='--mask-zero'):
        read_folder(tmp_path)
    assert_reads(read_folder(tmp_path, mask_zero='class'), classes, painted(0, 1, 2, 0))
    assert_reads(read_folder(tmp_path, mask_zero='ignore'), classes, painted(255, 0, 1, 255))


def test_without_a_class_list_0_and_255_are_asked_about(tmp_path):
    write_masks(tmp_path, painted(0, 128, 255, 0), None)
    with pytest.raises(UserError, match='--mask-zero'):
        read_folder(tmp_path)
    with pytest.raises(UserError, match='--mask-255'):
        read_folder(tmp_path, mask_zero='class')
    spec = read_folder(tmp_path, mask_zero='class', mask_255='class')
    assert_reads(spec, ['class_0', 'class_128', 'class_255'], painted(0, 1, 2, 0))


def test_binary_masks_of_mixed_coding_are_asked_about(tmp_path):
    write_masks(tmp_path, painted(0, 1, 0, 0), ['background', 'crack'])
    save(tmp_path / 'masks/train/0.png', painted(0, 255, 0, 0)(label_map(0)))
    with pytest.raises(UserError, match='--mask-255'):
        read_folder(tmp_path)
    assert_reads(read_folder(tmp_path, mask_255='class'), ['background', 'crack'], painted(0, 1, 0, 0))


def test_validation_alone_is_read_as_in_training(tmp_path):
    write_masks(tmp_path, from_zero)
    for n in range(3):
        save(tmp_path / f'masks/val/{n}.png', painted(0, 1, 1, 255)(label_map(10 + n)))
    assert_reads(read_folder(tmp_path, splits=('val',)), expected=painted(0, 1, 1, 255))


def test_more_than_255_classes(tmp_path):
    names = [f'kind {n}' for n in range(301)]
    write_masks(tmp_path, painted(0, 255, 300, 65535, dtype=np.uint16), names)
    assert_reads(read_folder(tmp_path), names, painted(0, 255, 300, 65535, dtype=np.uint16))


def test_relabelling_to_a_model(tmp_path):
    spec = read_folder(write_masks(tmp_path, from_zero))
    assert_reads(spec.with_classes(['emu ', 'fox', 'cat', 'dog']), ['emu ', 'fox', 'cat', 'dog'], painted(2, 3, 0, 255))
    with pytest.raises(UserError, match="does not know: 'dog'"):
        spec.with_classes(['cat', 'emu'])


@pytest.mark.parametrize(('paint', 'classes'), [(from_zero, CLASSES), (colours, COLOURED)])
def test_an_unknown_value_is_named(tmp_path, paint, classes):
    spec = read_folder(write_masks(tmp_path, paint, classes))
    path = save(tmp_path / 'masks/val/1.png', paint(label_map(0)) + 40)
    with pytest.raises(UserError, match=r'1\.png.*no class'):
        spec.label_mapping.read(path)
    (error,) = errors(tmp_path)
    assert str(path) in error


def test_a_named_background_is_value_0_unless_the_values_disagree(tmp_path):
    names = ['background', 'dog', 'emu']
    for index, unlabelled in enumerate([0, 1]):
        spec = read_folder(write_masks(tmp_path / str(index), painted(1, 2, 3, unlabelled), names, **ADE))
        assert_reads(spec, names, painted(0, 1, 2, 0 if unlabelled else 255))
    assert_reads(
        read_folder(write_masks(tmp_path / 'zero', painted(0, 1, 2, 0), names, **ADE)), names, painted(0, 1, 2, 0)
    )
    assert (
        'value 2 belongs to no class'
        in errors(write_masks(tmp_path / 'short', painted(0, 1, 2, 0), names[:2], **ADE))[0]
    )


def test_colours_need_names(tmp_path):
    with pytest.raises(UserError, match=r'colour 200 0 0.*name R G B'):
        read_folder(write_masks(tmp_path, colours))


def test_jpeg_masks_of_more_than_two_classes_are_named_as_the_cause(tmp_path):
    write_masks(
        tmp_path, lambda labels: np.roll(painted(0, 255, 128, 0)(labels), 3), None, mask='masks/{split}/{n}.jpg'
    )
    assert all('JPEG compression' in error for error in errors(tmp_path)) and errors(tmp_path)


def test_masks_that_were_once_jpeg_are_named(tmp_path):
    write_masks(
        tmp_path,
        lambda labels: (labels > 0) * np.arange(192, 256, dtype=np.uint8) + (labels < 0) * np.uint8(2),
        ['a', 'b'],
    )
    assert 'once a JPEG' in errors(tmp_path)[0]


def test_bad_files_are_named(tmp_path):
    masks = write_masks(tmp_path, from_zero) / 'masks'
    (masks / 'train/0.png').unlink()
    (masks / 'train/1.png').write_bytes(b'')
    (masks / 'train/2.png').write_bytes((masks / 'train/2.png').read_bytes()[:60])
    save(masks / 'val/0.png', from_zero(label_map(0))[:20])
    expected = [
        'train/0.jpg: its mask is missing',
        'train/1.png: the file is empty',
        'train/2.png: trunc',
        '0.png has 64x20',
    ]
    for error, text in zip(errors(tmp_path), expected, strict=True):
        assert text in error


def test_ade20k_matches_mmseg(shared):
    from mmseg.utils import ade_classes

    spec = read_folder(shared / 'data/ade20k_mini', splits=('val',))
    assert spec.classes == [name.strip() for name in ade_classes()]
    for sample in spec.splits['val']:
        with Image.open(sample.mask_path) as stored:
            assert np.array_equal(spec.label_mapping.read(sample.mask_path), np.asarray(stored) - np.uint8(1))


def disc(number):
    rows, columns = np.indices((48, 64))
    return (np.hypot(rows - 20 - number, columns - 30 + 2 * number) < 15) * np.uint8(255)


BLURS = {
    'JPEG': ('jpg', lambda mask: mask),
    'colour JPEG': ('jpg', lambda mask: np.dstack([mask] * 3)),
    'once a JPEG': ('png', lambda mask: cv2.imdecode(cv2.imencode('.jpg', mask)[1], cv2.IMREAD_GRAYSCALE)),
    'smoothed': ('png', lambda mask: cv2.GaussianBlur(mask, (3, 3), 0.5)),
}


@pytest.mark.parametrize('listed', [None, ['background', 'polyp'], ['0 background', '255 polyp']])
@pytest.mark.parametrize('blur', BLURS)
def test_blurred_masks_of_two_classes_are_sharpened(tmp_path, blur, listed):
    suffix, spoil = BLURS[blur]
    write_masks(tmp_path, from_zero, listed, mask=f'masks/{{split}}/{{n}}.{suffix}')
    for path in tmp_path.glob('masks/*/*'):
        save(path, spoil(disc(int(path.stem))))
    for splits in (('train', 'val'), ('val',)):
        spec = read_folder(tmp_path, splits=splits)
        assert spec.classes == ['background', 'polyp' if listed else 'foreground']
        assert [len(finding.places) for finding in spec.findings if finding.level != 'note'] == [3 * len(splits)]
        for number, sample in enumerate(spec.splits['val']):
            assert np.array_equal(spec.label_mapping.read(sample.mask_path), disc(number) // 255)


def test_blurred_masks_of_three_classes_are_not_taken_for_two(tmp_path):
    write_masks(tmp_path, lambda labels: cv2.GaussianBlur(painted(0, 128, 255, 0)(labels), (3, 3), 0.5), ['a', 'b'])
    assert 'resized smoothly' in errors(tmp_path)[0]


@pytest.mark.parametrize(
    ('paint', 'classes', 'stray', 'expected'),
    [
        (from_zero, CLASSES, 3, from_zero),
        (from_zero, CLASSES, 77, from_zero),
        (colours, COLOURED, (1, 2, 3), from_zero),
        (painted(0, 255, 0, 0), None, 7, painted(0, 1, 0, 0)),
    ],
)
def test_stray_pixels_are_ignored_and_named(tmp_path, paint, classes, stray, expected):
    pixels, labels = paint(label_map(11)), expected(label_map(11))
    pixels[20, 20:23], labels[20, 20:23] = stray, 255
    path = save(write_masks(tmp_path, paint, classes) / 'masks/val/1.png', pixels)
    for splits in (('train', 'val'), ('val',)):
        spec = read_folder(tmp_path, splits=splits)
        assert spec.classes == (CLASSES if classes else ['background', 'foreground'])
        assert np.array_equal(spec.label_mapping.read(path), labels)
        assert (spec.findings[0].level, spec.findings[0].file) == ('warning', str(path))


def test_a_rare_value_that_has_a_name_is_a_class(tmp_path):
    pixels = painted(0, 1, 1, 255)(label_map(0))
    pixels[20, 20] = 2
    path = save(write_masks(tmp_path, painted(0, 1, 1, 255)) / 'masks/train/0.png', pixels)
    assert np.array_equal(read_folder(tmp_path).label_mapping.read(path), pixels)


def test_a_mask_is_not_taken_from_another_camera(tmp_path):
    write_masks(
        tmp_path, from_zero, image='images/{split}/{n}.jpg', mask='masks/{split}/{n}.png', splits=('cam1', 'cam2')
    )
    (tmp_path / 'masks/cam1/0.png').unlink(), (tmp_path / 'images/cam2/0.jpg').unlink()
    (error,) = errors(tmp_path)
    assert 'cam1/0.jpg: its mask is missing' in error


@pytest.mark.parametrize('suffix', ['jpg', 'png'])
def test_blurred_masks_of_a_stated_colour(tmp_path, suffix):
    write_masks(tmp_path, from_zero, ['ground 0 0 0', 'crack 128 0 0'], mask=f'masks/{{split}}/{{n}}.{suffix}')
    for path in tmp_path.glob('masks/*/*'):
        pixels = cv2.GaussianBlur(disc(int(path.stem))[..., None] // 255 * np.uint8([128, 0, 0]), (3, 3), 0.5)
        save(path, pixels, quality=95, subsampling=0)
    spec = read_folder(tmp_path)
    assert spec.classes == ['ground', 'crack']
    for number, sample in enumerate(spec.splits['val']):
        assert np.array_equal(spec.label_mapping.read(sample.mask_path), disc(number) // 255)
    pixels[:10, :10] = (0, 128, 0)
    save(path, pixels, quality=95, subsampling=0)
    assert errors(tmp_path)
