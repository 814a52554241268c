import struct
import zlib

import cv2
import numpy as np
import pytest
from PIL import Image, ImageOps

from swin_dense.data.images import image_size, inspect_image, list_images, read_image
from swin_dense.errors import UserError
from tests.data.helpers import save

RGB = np.random.default_rng(0).integers(0, 256, (20, 30, 3), np.uint8)
GREY = RGB[..., 0]


@pytest.mark.parametrize('name', ['a.png', 'a.TIF', 'ü 図 [1].Bmp', 'a.webp'])
def test_lossless_formats(tmp_path, name):
    assert np.array_equal(read_image(save(tmp_path / name, RGB, lossless=True)), RGB)


@pytest.mark.parametrize('mode', ['RGB', 'L', 'CMYK'])
def test_jpeg_matches_pillow(tmp_path, mode):
    path = save(tmp_path / 'a.JPG', Image.fromarray(RGB).convert(mode))
    with Image.open(path) as image:
        assert np.abs(read_image(path).astype(int) - image.convert('RGB')).max() <= 1


@pytest.mark.parametrize('suffix', ['png', 'tif'])
@pytest.mark.parametrize('bits', [8, 12, 16])
@pytest.mark.parametrize('pixels', [RGB, GREY], ids=['colour', 'grey'])
def test_deep_images_are_scaled_by_the_bits_in_use(tmp_path, suffix, bits, pixels):
    deep = np.round(pixels / 255 * (2**bits - 1)).astype(np.uint16)
    cv2.imwrite(str(tmp_path / f'a.{suffix}'), deep[..., ::-1] if deep.ndim == 3 else deep)
    assert (read_image(tmp_path / f'a.{suffix}') == np.atleast_3d(pixels)).all()


def test_floats_arrays_and_pil_images(tmp_path):
    assert (read_image(save(tmp_path / 'a.tif', GREY.astype(np.float32) / 255)) == GREY[..., None]).all()
    for source in (RGB, RGB / 255, RGB.astype(np.float32), RGB.astype(int), Image.fromarray(RGB).convert('RGBA')):
        assert np.array_equal(read_image(source), RGB)
    for source in (RGB.transpose(2, 0, 1), RGB[:0], None):
        with pytest.raises(UserError, match='image'):
            read_image(source)


def test_transparency_is_shown_on_white(tmp_path):
    image = Image.fromarray(np.dstack([RGB, GREY]))
    expected = Image.alpha_composite(Image.new('RGBA', image.size, 'white'), image).convert('RGB')
    assert np.abs(read_image(save(tmp_path / 'a.png', image)).astype(int) - expected).max() <= 1


@pytest.mark.parametrize('suffix', ['jpg', 'png', 'tif', 'webp'])
@pytest.mark.parametrize('tag', range(1, 9))
def test_every_source_is_turned_upright(tmp_path, suffix, tag):
    exif = Image.Exif()
    exif[274] = tag
    path = save(tmp_path / f'a.{suffix}', RGB, exif=exif)
    with Image.open(path) as image:
        expected = np.asarray(ImageOps.exif_transpose(image))
    assert image_size(path) == inspect_image(path)[:2] == expected.shape[1::-1] == ((20, 30) if tag > 4 else (30, 20))
    with Image.open(path) as image:
        for pixels in (read_image(path), read_image(image)):
            assert np.abs(pixels.astype(int) - expected).max() <= 1
            assert pixels.flags.c_contiguous and pixels.flags.writeable


@pytest.mark.parametrize('suffix', ['jpg', 'png', 'tif', 'webp', 'bmp'])
@pytest.mark.parametrize('kept', [0, 0.01, 0.8])
@pytest.mark.parametrize('read', [read_image, inspect_image])
@pytest.mark.filterwarnings('ignore:.*Corrupt EXIF')
def test_a_cut_file_is_named(tmp_path, suffix, kept, read):
    path = save(tmp_path / f'cut.{suffix}')
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * kept)])
    with pytest.raises(UserError, match=f'cut.{suffix}'):
        read(path)


def test_pixel_limit_is_taken_from_the_header(tmp_path):
    def claim(side):
        content = save(tmp_path / 'a.png').read_bytes()
        header = b'IHDR' + struct.pack('>II', side, side) + content[24:29]
        (tmp_path / 'a.png').write_bytes(content[:12] + header + struct.pack('>I', zlib.crc32(header)) + content[33:])
        return tmp_path / 'a.png'

    assert image_size(claim(20_000)) == (20_000, 20_000)
    with pytest.raises(UserError, match='500,000,000 pixels'):
        read_image(claim(60_000))


def test_listing_follows_links_once_and_skips_hidden_files(tmp_path):
    for name in ('in/b.JPG', 'in/._b.jpg', 'in/__MACOSX/b.jpg', 'elsewhere/a.png'):
        save(tmp_path / name)
    (tmp_path / 'in/link').symlink_to(tmp_path / 'elsewhere')
    (tmp_path / 'in/loop').symlink_to(tmp_path / 'in')
    assert list_images(tmp_path / 'in') == [tmp_path / 'in/b.JPG', tmp_path / 'in/link/a.png']


@pytest.mark.parametrize('suffix', ['avif', 'gif', 'jp2', 'ppm', 'tga', 'qoi', 'pcx', 'sgi', 'dds'])
def test_other_formats_match_pillow(tmp_path, suffix):
    path = save(tmp_path / f'a.{suffix}', RGB)
    assert list_images(tmp_path) == [path] and inspect_image(path)[:2] == (30, 20)
    with Image.open(path) as image:
        assert np.array_equal(read_image(path), image.convert('RGB'))


def test_postscript_is_not_opened(tmp_path):
    Image.fromarray(RGB).save(tmp_path / 'a.png', 'EPS')
    with pytest.raises(UserError, match='not an image of a supported kind'):
        read_image(tmp_path / 'a.png')


@pytest.mark.parametrize(
    ('name', 'mode', 'options'),
    [
        ('a.jpg', 'RGB', {}),
        ('a.jpg', 'L', {'progressive': True}),
        ('a.jpg', 'CMYK', {}),
        ('a.png', 'RGB', {'compress_level': 0}),
        ('a.tif', 'RGB', {'compression': 'tiff_adobe_deflate'}),
    ],
)
def test_damage_in_the_middle_is_named(tmp_path, name, mode, options):
    image = Image.fromarray(np.random.default_rng(0).integers(0, 90, (120, 160, 3), np.uint8)).convert(mode)
    content = bytearray(save(tmp_path / name, image, **options).read_bytes())
    content[len(content) // 2 : len(content) // 2 + 600] = bytes(600)
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=f'{name}: truncated or damaged'):
        read_image(tmp_path / name)


def test_harmless_oddities_of_a_jpeg_are_no_damage(tmp_path):
    path = save(tmp_path / 'a.jpg', RGB)
    content, expected = path.read_bytes(), read_image(path)
    scan = content.index(b'\xff\xda')
    for odd in (
        content + b'a video follows',
        content[:-2] + bytes(300) + content[-2:],
        content[:scan] + bytes(20) + content[scan:],
        content[:11] + b'\x02' + content[12:],
    ):
        path.write_bytes(odd)
        assert np.array_equal(read_image(path), expected)
