"""What one mask file holds, and the dirt in a set of them: stray pixels, and two classes blurred into many values."""

import zlib
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from swin_dense.data.images import JPEG_FORMATS, ImageError, open_image
from swin_dense.data.label_mapping import COLOUR, grey_levels, palette_values, read_values

MAX_VALUES = 10_000  # in one mask
RINGING = 32  # how far from black and white JPEG's noise stays, away from the very edge


@dataclass(slots=True)
class Scan:
    size: tuple[int, int]
    pixels: dict[int, int]  # by value
    palette: dict[int, int]  # the colour of each index in use; empty unless it is a palette image
    checksum: int
    smeared: bool  # a JPEG with more than black and white
    white: int | None  # the pixels nearer to white, if it may be a blurred mask of black and white


def scan_mask(path: Path, two_classes: bool = False) -> Scan:
    """With `two_classes`, also see whether it is black and white but for blur."""
    with open_image(path) as image:
        values, jpeg = read_values(image, path), image.format in JPEG_FORMATS
        if image.mode in ('L', 'P'):
            pixels = {value: count for value, count in enumerate(image.histogram()) if count}
        else:
            distinct, counts = np.unique(values, return_counts=True)
            if len(distinct) > MAX_VALUES and not jpeg:
                raise ImageError(path, f'has {len(distinct)} different values: it is a picture, not a mask.')
            pixels = dict(zip(distinct.tolist(), counts.tolist(), strict=True))
        colours = palette_values(image).tolist() if image.mode == 'P' else None
        palette = {index: colours[index] for index in pixels} if colours else {}
        shades = {palette.get(value, value) for value in pixels}
        if shades <= {0, 255}:
            white: int | None = sum(count for value, count in pixels.items() if palette.get(value, value))
        else:
            white = _white_if_blurred(image, jpeg) if two_classes and _is_grey(shades, image) else None
    smeared = jpeg and len(pixels) > 1 and set(pixels) != {0, 255}
    return Scan(values.shape[::-1], pixels, palette, zlib.crc32(np.ascontiguousarray(values).data), smeared, white)


def _is_grey(values: Collection[int], image: Image.Image) -> bool:
    colours = np.array([value for value in values if value >= COLOUR], np.int64)[:, None] >> [16, 8, 0] & 255
    return image.mode in ('L', 'P', 'RGB', 'RGBA', 'LA') and bool((np.ptp(colours, axis=1) <= 8).all())


def _white_if_blurred(image: Image.Image, jpeg: bool) -> int | None:
    """Blur lies along the edges and fills no area. A value that does is a class, and there may be only two."""
    grey, window = grey_levels(image), np.ones((3, 3), np.uint8)
    counts = np.bincount(grey.ravel(), minlength=256)
    flat = np.bincount(grey[cv2.erode(grey, window) == cv2.dilate(grey, window)], minlength=256)
    solid = np.flatnonzero(flat > np.maximum(0.3 * counts, 256 if jpeg else 0))
    dark, light = (solid <= RINGING).sum(), (solid >= 255 - RINGING).sum()
    if max(dark, light) > 1 or dark + light < len(solid) or counts[RINGING:-RINGING].sum() > grey.size / 4:
        return None
    return int(counts[128:].sum())


def are_blurred(scans: Collection[Scan], named: bool) -> bool:
    """Whether the masks are black and white, saved as JPEG or resized smoothly. `named`: a list has at most two."""
    if any(scan.white is None for scan in scans) or not any(scan.white for scan in scans):
        return False
    shades = ({scan.palette.get(value, value) for value in scan.pixels} for scan in scans)
    between = max((sum(RINGING < shade != 255 for shade in found) for found in shades if len(found) > 2), default=0)
    return any(scan.smeared for scan in scans) or between >= (1 if named else 3)


def stray_values(scans: Collection[Scan]) -> set[int]:
    """Values that have at most 8 pixels in any file, or make a somewhat larger speck in only a few files."""
    files: Counter[int] = Counter()
    specks: set[int] = set()
    areas: set[int] = set()
    for scan in scans:
        files.update(scan.pixels.keys())
        limit = max(32, scan.size[0] * scan.size[1] // 10_000)
        small = {value: count for value, count in scan.pixels.items() if count <= limit}
        # Many rare values in one file are the blur of an edge.
        if sum(small.values()) > max(limit, scan.size[0] * scan.size[1] // 200):
            small = {}
        areas.update(scan.pixels.keys() - small.keys())
        specks.update(value for value, count in small.items() if count > 8)
    return {value for value in files.keys() - areas if value not in specks or files[value] <= max(2, len(scans) / 20)}
