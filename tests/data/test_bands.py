import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image

from swin_dense.data.bands import Reader, fit_reader
from swin_dense.data.images import inspect_image, read_image, read_raster
from swin_dense.errors import UserError


def noise(bands, dtype='uint16', seed=0, low=10, high=250):
    return np.random.default_rng(seed).uniform(low, high, (40, 56, bands)).astype(dtype)


def write(path, values, no_data=None, **options):
    tags = [] if no_data is None else [(42113, 's', 0, str(no_data), True)]
    layout = dict(photometric='minisblack', planarconfig='contig' if values.shape[2] > 1 else None, extratags=tags)
    tifffile.imwrite(path, values.squeeze(), metadata=None, **layout | options)
    return path


def write_pages(path, values, **options):
    with tifffile.TiffWriter(path) as file:
        for band in values.transpose(2, 0, 1):
            file.write(band, **options)


def write_with_overview(path, values):
    write(path, values)
    write(path, values[::2, ::2], subfiletype=1, append=True)


LAYOUTS = {
    'interleaved': write,
    'planar': lambda path, x: tifffile.imwrite(
        path, x.transpose(2, 0, 1), photometric='minisblack', planarconfig='separate'
    ),
    'tiled': lambda path, x: write(path, x, tile=(16, 32), compression='zstd', bigtiff=True),
    'lzw': lambda path, x: write(path, x, compression='lzw', predictor=True, byteorder='>'),
    'pages': lambda path, x: write_pages(path, x, metadata=None),
    'series': write_pages,
    'ome': lambda path, x: tifffile.imwrite(
        path, x.transpose(2, 0, 1), ome=True, photometric='minisblack', metadata={'axes': 'CYX'}
    ),
    'rows': lambda path, x: tifffile.imwrite(path, x, photometric='minisblack'),
    'overview': write_with_overview,
}


@pytest.mark.parametrize('layout', LAYOUTS)
@pytest.mark.parametrize(
    ('bands', 'dtype'), [(2, 'uint8'), (4, 'uint8'), (3, 'uint16'), (4, 'int16'), (5, 'float32'), (12, 'uint16')]
)
def test_every_layout_gives_every_value(tmp_path, layout, bands, dtype):
    path, values = tmp_path / 'a.tif', noise(bands, dtype)
    LAYOUTS[layout](path, values)
    raster = read_raster(path)
    assert raster.alpha is None and raster.values.dtype == dtype
    assert np.array_equal(raster.values, values)
    assert inspect_image(path)[:5] == (56, 40, 1, bands, dtype)
    assert read_image(path).shape == (40, 56, 3)
    path.write_bytes(path.read_bytes()[:2000])
    with pytest.raises(UserError, match=r'a\.tif'):
        fit_reader([LAYOUTS[layout](tmp_path / 'b.tif', values) or tmp_path / 'b.tif']).read(path)


@pytest.mark.parametrize('suffix', ['png', 'tif', 'ppm', 'jp2'])
def test_deep_colour_keeps_its_depth(tmp_path, suffix):
    values = noise(3, high=60000)
    options = [cv2.IMWRITE_JPEG2000_COMPRESSION_X1000, 1000] if suffix == 'jp2' else []
    cv2.imwrite(str(tmp_path / f'a.{suffix}'), values[..., ::-1], options)
    assert np.array_equal(read_raster(tmp_path / f'a.{suffix}').values, values)


def test_planar_deep_colour_is_shown_right(tmp_path):
    values = noise(3)
    tifffile.imwrite(tmp_path / 'a.tif', values.transpose(2, 0, 1) * 257, photometric='rgb', planarconfig='separate')
    assert np.array_equal(read_image(tmp_path / 'a.tif'), values)


@pytest.mark.parametrize('layout', ['pages', 'planar', 'tiled'])
def test_three_bands_of_8_bits_are_rgb(tmp_path, layout):
    LAYOUTS[layout](tmp_path / 'a.tif', noise(3, 'uint8'))
    assert fit_reader([tmp_path / 'a.tif']) == Reader()
    assert np.array_equal(Reader().read(tmp_path / 'a.tif'), noise(3, 'uint8'))


def test_a_fourth_band_is_alpha_only_if_it_is_marked_and_behaves_so(tmp_path):
    values = noise(4, 'uint8')
    for extra in ('unspecified', 'unassalpha'):
        path = write(tmp_path / 'a.tif', values, photometric='rgb', extrasamples=[extra])
        assert np.array_equal(fit_reader([path]).read(path), values)
    values[..., 3], values[:9, :, 3] = 255, 0
    path = write(tmp_path / 'a.tif', values, photometric='rgb', extrasamples=['unassalpha'])
    assert fit_reader([path]) == Reader()
    assert (Reader().read(path)[:9] == 255).all()
    with pytest.raises(UserError, match='calls a band alpha'):
        fit_reader([write(tmp_path / 'b.tif', values)]).read(path)


def test_a_hot_pixel_changes_only_itself(tmp_path):
    clean = noise(5, low=1000, high=3000)
    hot = clean.copy()
    hot[3, 4] = 65535
    reader, other = (fit_reader([write(tmp_path / 'a.tif', values)]) for values in (clean, hot))
    assert np.allclose(reader.scaling.high, other.scaling.high, rtol=0.005)
    assert np.argwhere((reader.scale(clean) != reader.scale(hot)).any(axis=2)).tolist() == [[3, 4]]


def test_distinct_values_stay_distinct_and_in_order(tmp_path):
    reader = fit_reader([write(tmp_path / 'a.tif', noise(1, low=20000, high=30000))])
    scaled = reader.scale(reader.read(np.arange(65536, dtype=np.uint16).reshape(256, 256)))
    assert (np.diff(scaled[..., 0].ravel()) > 0).all()
    assert scaled.ravel()[3 * 25000] == pytest.approx(127.5, abs=4)


@pytest.mark.parametrize(('fill', 'stated'), [(-9999, -9999), (np.nan, 'nan'), (np.nan, None), (-3.4e38, None)])
def test_no_data_stay_out_of_the_scaling(tmp_path, fill, stated):
    values = noise(2, 'float32', low=0, high=1)
    values[:15] = fill
    path = write(tmp_path / 'a.tif', values, stated)
    reader = fit_reader([path])
    assert np.allclose([reader.scaling.low, reader.scaling.high], [[0], [1]], atol=0.03)
    scaled = reader.scale(reader.read(path))
    assert np.isfinite(scaled).all() and not scaled[:15].any()
    assert np.array_equal(reader.scale(reader.read(values)), scaled)
    assert np.array_equal(reader.scale(reader.read(reader.read(path)[10:20])), scaled[10:20])


def test_an_undeclared_fill_and_flat_bands_do_not_spoil_the_scaling(tmp_path):
    values = noise(4, 'float32', low=0, high=1)
    values[:15, :, 0], values[..., 1], values[..., 2], values[..., 3] = -9999, 7, values[..., 2] > 0.5, np.nan
    scaling = fit_reader([write(tmp_path / 'a.tif', values)]).scaling
    assert np.allclose([scaling.low, scaling.high], [[0, 7, 0, 0], [1, 8, 1, 1]], atol=0.03)


def test_other_bands_are_refused_by_name(tmp_path):
    five = [write(tmp_path / f'{name}.tif', noise(5)) for name in 'ab']
    reader, four = fit_reader(five), write(tmp_path / 'four.tif', noise(4))
    Image.fromarray(noise(3, 'uint8')).save(tmp_path / 'photo.png')
    mistakes = [
        (lambda: reader.read(four), r'four\.tif: holds 4 bands of uint16, but the model takes 5'),
        (lambda: reader.read(tmp_path / 'photo.png'), r'photo\.png: holds 8-bit grey or RGB'),
        (lambda: reader.read(noise(5, 'uint8')), 'holds 5 bands of uint8'),
        (lambda: reader.read(noise(5) / 255), 'units'),
        (lambda: reader.read(noise(5).transpose(2, 0, 1)), r'\(H, W, bands\)'),
        (lambda: Reader().read(five[0]), r'a\.tif: holds 5 bands of uint16, but the model takes grey or RGB'),
        (lambda: fit_reader([four, *five]), r'four\.tif: holds 4 bands of uint16, but most'),
        (lambda: Reader.of({'scaling': {'dtype': 'uint8', 'low': [1], 'high': [1]}}), 'ReadImage'),
    ]
    for mistake, message in mistakes:
        with pytest.raises(UserError, match=message):
            mistake()
    assert np.array_equal(reader.scale(reader.read(noise(5).astype(np.float32))), reader.scale(reader.read(five[0])))


def test_pages_of_two_sizes_are_refused(tmp_path):
    write(tmp_path / 'a.tif', noise(1))
    write(tmp_path / 'a.tif', noise(1)[::2, ::2], append=True)
    with pytest.raises(UserError, match='pages differ in size'):
        inspect_image(tmp_path / 'a.tif')
