"""The one image reader, for training and prediction alike.

An image is read as a viewer shows it: turned upright by its EXIF tag, transparent parts on white, 8-bit RGB.
"""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from swin_dense.errors import UserError

IMAGE_SUFFIXES = frozenset({'.jpg', '.jpeg', '.jfif', '.png', '.tif', '.tiff', '.webp', '.bmp'})
MAX_PIXELS = 500_000_000
JPEG_FORMATS = ('JPEG', 'MPO')  # many phones write MPO: a JPEG followed by further pictures
_FORMATS = ('JPEG', 'PNG', 'TIFF', 'WEBP', 'BMP')
_END_MARKS = {'JPEG': b'\xff\xd9', 'MPO': b'\xff\xd9', 'PNG': b'IEND\xaeB`\x82'}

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


def read_image(source: str | Path | Image.Image | np.ndarray) -> np.ndarray:
    """Return (H, W, 3) uint8 RGB. An array is taken as grey, RGB or RGBA, with the channels last."""
    if isinstance(source, np.ndarray):
        return _to_rgb(source)
    if isinstance(source, Image.Image):
        with _naming(getattr(source, 'filename', '') or 'the image'):
            return _to_rgb(upright(_pillow_pixels(source), orientation(source)))
    if not isinstance(source, str | os.PathLike):
        raise UserError(f'An image is a path, a PIL image or a NumPy array, not {type(source).__name__}.')
    with open_image(source) as image:
        tag = orientation(image)
        if is_deep_colour(image):
            # Pillow would keep the top byte only. OpenCV turns a TIFF upright by itself.
            pixels = _opencv_pixels(source, cv2.IMREAD_UNCHANGED)
            return _to_rgb(pixels if image.format == 'TIFF' else upright(pixels, tag))
        if image.format in JPEG_FORMATS and image.mode in ('RGB', 'L') and _ends_properly(image, source):
            # OpenCV is quicker, but cannot be trusted to report a truncated file.
            pixels = _opencv_pixels(source, cv2.IMREAD_COLOR | cv2.IMREAD_IGNORE_ORIENTATION)
        else:
            pixels = _pillow_pixels(image)
        return _to_rgb(upright(pixels, tag))


def image_size(path: str | Path) -> tuple[int, int]:
    """(width, height) of the upright image, from the file's header."""
    with open_image(path) as image:
        return _header(image)[:2]


def inspect_image(path: str | Path) -> Header:
    """The header of a file that is whole. A JPEG or PNG with its end mark in place is not decoded."""
    with open_image(path) as image:
        header = _header(image)
        if not _ends_properly(image, path):
            image.load()
        return header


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
def open_image(path: str | Path) -> Iterator[Image.Image]:
    """Open a file with Pillow. Whatever goes wrong with it inside the block becomes an ImageError."""
    with _naming(path):
        if os.path.getsize(path) == 0:
            raise ImageError(path, 'the file is empty. Replace or remove it.')
        with Image.open(path, formats=_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image


def orientation(image: Image.Image) -> int:
    """The EXIF orientation still to be applied. Pillow turns a TIFF by itself."""
    # Without the second test, Pillow decodes a whole PNG to look for the tag.
    if image.format == 'TIFF' or 'exif' not in image.info:
        return 1
    value = image.getexif().get(ExifTags.Base.Orientation, 1)
    return int(value) if value in range(1, 9) else 1


def is_deep_colour(image: Image.Image) -> bool:
    """Whether a file that is not yet loaded has several channels of 16 bits."""
    deep = any(re.search(';16[BLN]', str(tile.args)) for tile in getattr(image, 'tile', [])[:1])
    return deep and image.mode in ('RGB', 'RGBA')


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
        problem = 'damaged, or not a JPEG, PNG, TIFF, WebP or BMP image of a supported kind. Replace or convert it.'
        raise ImageError(file, problem) from error
    except (PermissionError, IsADirectoryError) as error:
        raise ImageError(file, f'cannot be opened: {error.strerror}.') from error
    except (OSError, SyntaxError, ValueError, cv2.error) as error:
        raise ImageError(file, f'truncated or damaged ({error}). Replace or remove it.') from error


def _header(image: Image.Image) -> Header:
    tag = orientation(image)
    return Header(image.height, image.width, tag) if tag >= 5 else Header(image.width, image.height, tag)


def _ends_properly(image: Image.Image, path: str | Path) -> bool:
    mark = _END_MARKS.get(image.format or '')
    if mark is None:
        return False
    with open(path, 'rb', buffering=0) as file:
        file.seek(-len(mark), os.SEEK_END)
        return file.read() == mark


def _opencv_pixels(path: str | Path, flags: int) -> np.ndarray:
    # cv2.imread cannot open every path that Python can.
    pixels = cv2.imdecode(np.fromfile(path, np.uint8), flags)
    if pixels is None:
        raise OSError('its pixels cannot be decoded')
    return cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB if pixels.shape[2] == 3 else cv2.COLOR_BGRA2RGBA, dst=pixels)


def _pillow_pixels(image: Image.Image) -> np.ndarray:
    if image.mode == 'F' or image.mode.startswith('I'):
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
