"""Finding, inspecting and decoding image files, always turned upright by their EXIF tag.

`read_raster` gives the values that a file holds. `read_image` gives what a viewer shows: 8-bit RGB.
"""

import os
import re
import struct
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from swin_dense.data.jpeg import decode_jpeg
from swin_dense.data.tiff import Tags, Tiff, is_tiff, open_tiff
from swin_dense.errors import UserError

# All that Pillow decodes by itself, the usual first. For EPS, also inside IPTC, it would start Ghostscript.
_FORMATS = {
    'JPEG': 'jpg jpeg jpe jfif mpo', 'PNG': 'png apng', 'BMP': 'bmp', 'GIF': 'gif', 'PPM': 'pbm pgm ppm pnm pfm',
    'TIFF': 'tif tiff btf', 'WEBP': 'webp', 'AVIF': 'avif avifs', 'JPEG2000': 'jp2 j2k j2c jpc jpf jpx', 'BLP': 'blp',
    'CUR': 'cur', 'DCX': 'dcx', 'DDS': 'dds', 'DIB': 'dib', 'FITS': 'fit fits', 'FLI': 'fli flc', 'FTEX': 'ftc ftu',
    'GBR': 'gbr', 'ICNS': 'icns', 'ICO': 'ico', 'MSP': 'msp', 'PCX': 'pcx', 'PIXAR': 'pxr', 'PSD': 'psd', 'QOI': 'qoi',
    'SGI': 'sgi rgb rgba bw', 'SUN': 'ras', 'XBM': 'xbm', 'XPM': 'xpm', 'IM': 'im', 'TGA': 'tga icb vda vst',
    'PCD': '',  # Point clouds share its suffix.
}  # fmt: skip
IMAGE_SUFFIXES = frozenset(f'.{suffix}' for suffixes in _FORMATS.values() for suffix in suffixes.split())
MAX_PIXELS = 500_000_000
MAX_VALUES = 4 * MAX_PIXELS  # pixels times bands
JPEG_FORMATS = ('JPEG', 'MPO')  # many phones write MPO: a JPEG followed by further pictures
_END_MARKS = {'JPEG': b'\xff\xd9', 'MPO': b'\xff\xd9', 'PNG': b'IEND\xaeB`\x82'}
_DECODER_ERRORS = (
    *(OSError, EOFError, SyntaxError, ValueError, RuntimeError, LookupError, TypeError, ArithmeticError),
    *(struct.error, zlib.error, cv2.error),
)

# Pillow's own limit, which has no per-call form, starts below 10000x10000.
if Image.MAX_IMAGE_PIXELS is not None:
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)


class ImageError(UserError):
    """An unreadable image, with the file and the problem kept apart for the data check."""

    def __init__(self, file: object, problem: str = '') -> None:
        # A loader worker re-raises the error from its text alone.
        super().__init__(f'{file}: {problem}' if problem else str(file))
        self.file, self.problem = file, problem


class Header(NamedTuple):
    width: int  # when upright
    height: int
    orientation: int  # the EXIF tag; 1 is upright as stored
    bands: int = 3  # without alpha; 8-bit grey counts as the RGB that it is read as
    dtype: str = 'uint8'
    doubtful_alpha: bool = False  # a TIFF's, which its writer may have marked unasked


class Raster(NamedTuple):
    values: np.ndarray  # (H, W, bands)
    alpha: np.ndarray | None = None  # (H, W), where the file calls a band that
    no_data: float | None = None


class Georeferencing(NamedTuple):
    tags: Tags
    orientation: int

    def as_stored(self, pixels: np.ndarray) -> np.ndarray:
        """Undo `upright`, since the tags place the rows and columns of the file."""
        return upright(pixels, {6: 8, 8: 6}.get(self.orientation, self.orientation))


Source = str | Path | Image.Image | np.ndarray


def read_image(source: Source) -> np.ndarray:
    """Return (H, W, 3) uint8 RGB, with transparent parts on white. An array is grey, RGB or RGBA, channels last.

    This is for looking at. A deep image is scaled by its own values, and only the first page or three bands are shown.
    """
    if isinstance(source, np.ndarray):
        return _to_rgb(source)
    if isinstance(source, Image.Image):
        return _to_rgb(_pillow_image(source))
    if _is_tiff(source):
        with _open_tiff(source) as tiff:
            # Pillow and OpenCV go first, as the models of checkpoint format 1 were trained on what those give.
            if not tiff.misleads_pillow:
                with suppress(ImageError):
                    return _to_rgb(_decode(source))
            return _to_rgb(_shown_bands(tiff))
    return _to_rgb(_decode(source))


def read_raster(source: str | Path | Image.Image) -> Raster:
    """Every band of an image, in the file's own numbers. Grey, palette and CMYK of 8 bits come as RGB."""
    if isinstance(source, Image.Image):
        return _split_alpha(_pillow_image(source))
    if not _is_tiff(source):
        return _split_alpha(_decode(source))
    with _open_tiff(source) as tiff:
        _tiff_header(tiff, source)
        if tiff.is_picture:
            return _split_alpha(_picture_pixels(tiff, source))
        return _tiff_raster(tiff)


def read_header(path: str | Path, check: bool = False) -> Header:
    """With `check`, a truncated file is an error. A whole TIFF, JPEG or PNG is not decoded for that."""
    if _is_tiff(path):
        with _open_tiff(path) as tiff:
            if check:
                tiff.check_whole()
            return _tiff_header(tiff, path)
    with open_image(path, verify=False) as image:
        tag, bands, dtype = orientation(image), 3, 'uint8'
        if is_deep_colour(image):
            dtype = 'uint16'
        elif _is_deep_grey(image):
            bands, dtype = 1, 'float32' if image.mode == 'F' else 'uint16'
        width, height = image.size[:: -1 if tag >= 5 else 1]
        if check and not _ends_properly(image, path):
            image.load()
        return Header(width, height, tag, bands, dtype)


def read_georeferencing(path: str | Path) -> Georeferencing | None:
    if not _is_tiff(path):
        return None
    with _open_tiff(path) as tiff:
        return Georeferencing(tags, tiff.orientation) if (tags := tiff.georeferencing) else None


def image_size(path: str | Path) -> tuple[int, int]:
    """(width, height) of the upright image, from the file's header."""
    return read_header(path)[:2]


def inspect_image(path: str | Path) -> Header:
    """The header of a file that is whole."""
    return read_header(path, check=True)


def list_images(folder: str | Path) -> list[Path]:
    """The images in a folder and below it, sorted, without hidden files."""
    return [Path(folder, name) for name in list_files(Path(folder)) if is_image(name)]


def is_image(name: str) -> bool:
    return name[name.rfind('.') :].lower() in IMAGE_SUFFIXES


def list_files(root: Path) -> list[str]:
    """Sorted relative paths, with forward slashes. Links are followed, since large image folders are often links."""

    def walk(folder: Path, prefix: str, above: frozenset[Path]) -> Iterator[str]:
        real = folder.resolve()
        if real in above:
            return
        with os.scandir(folder) as entries:
            for entry in entries:
                if entry.name.startswith('.') or entry.name in ('__MACOSX', 'lost+found'):
                    continue
                if entry.is_dir():
                    yield from walk(Path(entry), f'{prefix}{entry.name}/', above | {real})
                elif entry.is_file() or entry.is_symlink():
                    yield prefix + entry.name

    try:
        return sorted(walk(root, '', frozenset()))
    except OSError as error:
        raise UserError(f'Cannot list {error.filename}: {error.strerror}.') from error


@contextmanager
def open_image(path: str | Path, verify: bool = True) -> Iterator[Image.Image]:
    """Open a file with Pillow. Whatever goes wrong with it inside the block becomes an ImageError."""
    with _naming(path):
        if os.path.getsize(path) == 0:
            raise ImageError(path, 'the file is empty. Replace or remove it.')
        with Image.open(path, formats=tuple(_FORMATS)) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            if verify and image.format == 'PNG' and _ends_properly(image, path):
                with Image.open(path, formats=['PNG']) as again:
                    again.verify()  # Decoding does not look at the checksums of the pixels.
            yield image


def orientation(image: Image.Image) -> int:
    """The EXIF orientation still to be applied. Pillow turns a TIFF by itself."""
    # Without the second test, Pillow decodes a whole PNG to look for the tag.
    if image.format == 'TIFF' or 'exif' not in image.info:
        return 1
    value = image.getexif().get(ExifTags.Base.Orientation, 1)
    return int(value) if value in range(1, 9) else 1


def is_deep_colour(image: Image.Image) -> bool:
    """Whether a file that is not yet loaded has several channels of more than 8 bits, which Pillow would cut to 8."""
    if image.mode not in ('RGB', 'RGBA') or not (tiles := getattr(image, 'tile', [])):
        return False
    if image.format == 'PPM':
        return tiles[0].codec_name != 'raw' and tiles[0].args[-1] > 255
    if image.format == 'JPEG2000':
        with open(getattr(image, 'filename', ''), 'rb') as file:
            sizes = file.read(1 << 20).partition(b'\xff\x4f\xff\x51')[2]  # the SIZ segment
        return sizes[38:39] > b'\x07'
    return bool(re.search(';16[BLN]', str(tiles[0].args)))


def upright(pixels: np.ndarray, tag: int) -> np.ndarray:
    """Apply an EXIF orientation to (H, W) or (H, W, C)."""
    if tag >= 5:
        pixels = pixels.swapaxes(0, 1)
    return pixels[:: -1 if tag in (3, 4, 7, 8) else 1, :: -1 if tag in (2, 3, 6, 7) else 1]


@contextmanager
def _naming(file: object) -> Iterator[None]:
    try:
        yield
    except ImageError:
        raise
    except FileNotFoundError as error:
        raise ImageError(file, 'the file is missing.') from error
    except Image.DecompressionBombError as error:
        raise ImageError(file, f'more than {MAX_PIXELS:,} pixels, which is the limit. Cut it into parts.') from error
    except UnidentifiedImageError as error:
        problem = 'damaged, or not an image of a supported kind. Replace it, or convert it to PNG or TIFF.'
        raise ImageError(file, problem) from error
    except (PermissionError, IsADirectoryError) as error:
        raise ImageError(file, f'cannot be opened: {error.strerror}.') from error
    except MemoryError as error:
        raise ImageError(file, 'too large for the free memory. Cut it into parts.') from error
    except _DECODER_ERRORS as error:
        raise ImageError(file, f'truncated or damaged ({error}). Replace or remove it.') from error


def _is_tiff(path: object) -> bool:
    if not isinstance(path, str | os.PathLike):
        raise UserError(f'An image is a path, a PIL image or a NumPy array, not {type(path).__name__}.')
    with _naming(path):
        return is_tiff(os.fspath(path))


@contextmanager
def _open_tiff(path: str | Path) -> Iterator[Tiff]:
    with _naming(path), open_tiff(path) as tiff:
        if tiff.height * tiff.width > MAX_PIXELS:
            raise Image.DecompressionBombError
        if tiff.height * tiff.width * tiff.samples > MAX_VALUES:
            raise ImageError(path, f'more than {MAX_VALUES:,} values in its bands, which is the limit. Cut it up.')
        yield tiff


def _tiff_header(tiff: Tiff, path: str | Path) -> Header:
    if tiff.has_other_pages:
        raise ImageError(path, 'its pages differ in size, so they cannot be bands. Save one size in each file.')
    if tiff.dtype.kind == 'c':
        raise ImageError(path, 'holds complex numbers. Save their magnitude, or their two parts as bands.')
    width, height = (tiff.height, tiff.width) if tiff.orientation >= 5 else (tiff.width, tiff.height)
    has_alpha = tiff.alpha is not None
    bands, dtype = (3, 'uint8') if tiff.is_picture else (tiff.samples - has_alpha, tiff.dtype.name)
    return Header(width, height, tiff.orientation, bands, dtype, tiff.alpha == tiff.samples - 1 >= 3)


def _tiff_raster(tiff: Tiff) -> Raster:
    pixels = upright(tiff.read(), tiff.orientation)
    if tiff.alpha is None:
        return Raster(pixels, None, tiff.no_data)
    return Raster(np.delete(pixels, tiff.alpha, axis=2), pixels[..., tiff.alpha], tiff.no_data)


def _picture_pixels(tiff: Tiff, path: str | Path) -> np.ndarray:
    """Pillow knows palettes, inks and colour spaces. tifffile knows more layouts and compressions."""
    try:
        if not tiff.misleads_pillow:
            return _decode(path)
    except ImageError:
        if not tiff.holds_levels:
            raise
    values, alpha, _ = _tiff_raster(tiff)
    return np.dstack([values] * (3 // values.shape[2]) + ([] if alpha is None else [alpha]))


def _shown_bands(tiff: Tiff) -> np.ndarray:
    values = _tiff_raster(tiff).values
    return values[..., : 3 if values.shape[2] >= 3 else 1]


def _split_alpha(pixels: np.ndarray) -> Raster:
    pixels = np.atleast_3d(pixels)
    return Raster(pixels[..., :3], pixels[..., 3]) if pixels.shape[2] == 4 else Raster(pixels)


def _decode(path: str | Path) -> np.ndarray:
    """Upright grey, RGB or RGBA in the file's depth."""
    with open_image(path) as image:
        tag, pixels = orientation(image), None
        if is_deep_colour(image):
            # OpenCV turns a TIFF upright by itself, as Pillow does.
            pixels = _opencv_pixels(path)
        elif image.format in JPEG_FORMATS:
            pixels = decode_jpeg(Path(path).read_bytes(), image.mode == 'CMYK')
        return upright(_pillow_pixels(image) if pixels is None else pixels, tag)


def _pillow_image(image: Image.Image) -> np.ndarray:
    with _naming(getattr(image, 'filename', '') or 'the image'):
        return upright(_pillow_pixels(image), orientation(image))


def _is_deep_grey(image: Image.Image) -> bool:
    return image.mode == 'F' or image.mode.startswith('I')


def _ends_properly(image: Image.Image, path: str | Path) -> bool:
    mark = _END_MARKS.get(image.format or '')
    if mark is None:
        return False
    with open(path, 'rb', buffering=0) as file:
        file.seek(-len(mark), os.SEEK_END)
        return file.read() == mark


def _opencv_pixels(path: str | Path) -> np.ndarray:
    # cv2.imread cannot open every path that Python can.
    pixels = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_UNCHANGED)
    if pixels is None:
        raise OSError('its pixels cannot be decoded')
    return cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB if pixels.shape[2] == 3 else cv2.COLOR_BGRA2RGBA, dst=pixels)


def _pillow_pixels(image: Image.Image) -> np.ndarray:
    if _is_deep_grey(image):
        return np.array(image)
    mode = 'RGBA' if image.has_transparency_data else 'RGB'
    return np.array(image if image.mode == mode else image.convert(mode))


def _to_rgb(pixels: np.ndarray) -> np.ndarray:
    shape = pixels.shape
    if pixels.ndim == 2:
        pixels = pixels[..., None]
    if pixels.ndim != 3 or pixels.shape[2] not in (1, 3, 4) or not pixels.size or pixels.dtype.kind not in 'buif':
        raise UserError(f'An image array holds numbers as (H, W), (H, W, 3) or (H, W, 4), not {pixels.dtype} {shape}.')
    if shape[0] * shape[1] > MAX_PIXELS:
        raise UserError(f'The image has more than {MAX_PIXELS:,} pixels, which is the limit. Cut it into parts.')
    colour = _to_8_bits(pixels[..., :3])
    if pixels.shape[2] == 4:
        alpha = np.repeat(_to_8_bits(pixels[..., 3:]), 3, axis=2)
        return 255 - cv2.multiply(255 - colour, alpha, scale=1 / 255)
    return np.repeat(colour, 3, axis=2) if colour.shape[2] == 1 else np.ascontiguousarray(colour)


def _to_8_bits(pixels: np.ndarray) -> np.ndarray:
    """Scale from the smallest usual range that holds the values, so that 12 bits stored in 16 do not come out black."""
    if pixels.dtype == np.uint8:
        return pixels
    values = np.nan_to_num(pixels.astype(np.float32), copy=False, posinf=0, neginf=0)
    low, high = float(values.min()), float(values.max())
    if pixels.dtype.kind in 'fb' and low > -0.5 and high < 1.5:  # resampling overshoots 0..1 a little
        low, high = 0, 1
    elif low >= 0 and high < 2**16:
        low, high = 0, next(2**bits - 1 for bits in (8, 10, 12, 14, 16) if high < 2**bits)
    values -= low
    values *= 255 / ((high - low) or 1)
    return values.round(out=values).clip(0, 255, out=values).astype(np.uint8)
