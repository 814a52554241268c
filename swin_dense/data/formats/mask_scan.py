"""What one mask file holds, and the dirt in a set of them: stray pixels, and two classes blurred into many values."""

import zlib
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

from swin_dense.data.images import JPEG_FORMATS, ImageError, open_image
from swin_dense.data.label_mapping import COLOUR, channels, mask_colours, palette_values, read_values, shares_of

MAX_VALUES = 10_000  # in one mask
RINGING = 32  # how far from black and white JPEG's noise stays, away from the very edge


@dataclass(slots=True)
class Scan:
    size: tuple[int, int]
    pixels: dict[int, int]  # by value
    palette: dict[int, int]  # the colour of each index in use; empty unless it is a palette image
    checksum: int
    smeared: bool  # a JPEG with more than black and white
    covered: int | None  # the pixels nearer to the foreground, if it may be that and black but for blur


def scan_mask(path: Path, foreground: int | None = None) -> Scan:
    """With `foreground`, also see whether the mask holds only that value and 0 but for blur."""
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
        covered = None
        if shades <= {0, foreground}:
            covered = sum(count for value, count in pixels.items() if palette.get(value, value))
        elif (
            foreground and image.mode in ('L', 'P', 'RGB', 'RGBA', 'LA') and (foreground >= COLOUR or _are_grey(shades))
        ):
            covered = _covered_if_blurred(mask_colours(image), foreground, jpeg)
    smeared = jpeg and len(pixels) > 1 and set(pixels) != {0, 255}
    return Scan(values.shape[::-1], pixels, palette, zlib.crc32(np.ascontiguousarray(values).data), smeared, covered)


def _are_grey(values: Collection[int]) -> bool:
    return all(np.ptp(channels(value)) <= 8 for value in values if value >= COLOUR)


def _covered_if_blurred(colours: np.ndarray, foreground: int, jpeg: bool) -> int | None:
    """Blur lies along the edges and fills no area. A value that does is a class, and there may be only two."""
    shares, window = shares_of(colours, foreground), np.ones((3, 3), np.uint8)
    if foreground != 255:
        other = np.abs(np.atleast_3d(colours) - shares[..., None] * (channels(foreground) / 255)).max(2) > 2 * RINGING
        if cv2.erode(other.view(np.uint8), window).any():
            return None
    counts = np.bincount(shares.ravel(), minlength=256)
    flat = np.bincount(shares[cv2.erode(shares, window) == cv2.dilate(shares, window)], minlength=256)
    solid = np.flatnonzero(flat > np.maximum(0.3 * counts, 256 if jpeg else 0))
    dark, light = (solid <= RINGING).sum(), (solid >= 255 - RINGING).sum()
    if max(dark, light) > 1 or dark + light < len(solid) or counts[RINGING:-RINGING].sum() > shares.size / 4:
        return None
    return int(counts[128:].sum())


def are_blurred(scans: Collection[Scan], foreground: int, named: bool) -> bool:
    """Whether masks of two classes were saved as JPEG or resized smoothly. `named`: a list says that there are two."""
    if any(scan.covered is None for scan in scans) or not any(scan.covered for scan in scans):
        return False
    for scan in scans:
        shades = {scan.palette.get(value, value) for value in scan.pixels}
        # Small values may be the indices of small objects. Without a list, one or two others may be thin classes.
        between = [shade for shade in shades if RINGING < shade != foreground] if len(shades) > 2 else []
        if scan.smeared or len(between) >= (1 if named and foreground == 255 else 3) or 254 in between:
            return True
    return False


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
