"""Turning the pixels of a mask file into labels.

A pixel's *value* is its index or grey level. A colour that is not grey has the value COLOUR + 0xRRGGBB.
"""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from swin_dense.data.images import ImageError, is_deep_colour, open_image, orientation, upright
from swin_dense.data.spec import Sample, ignore_index
from swin_dense.rle import Rle, decode_crop

COLOUR = 1 << 24


@dataclass(frozen=True)
class LabelMapping:
    labels: dict[int, int | None]  # by value; None is ignored
    num_classes: int
    palette_colours: bool = False  # a palette image is read by its colours, not its indices
    blurred: int | None = None  # the foreground's value in blurred masks: each pixel is the nearer of it and 0

    def read(self, mask_path: str | Path) -> np.ndarray:
        """(H, W) labels, with `ignore_index(num_classes)` for ignored pixels."""
        values = self._values(mask_path)
        if values.dtype.itemsize <= 2:
            labels = self._table.take(values)
        else:
            known = np.array(sorted(self.labels))
            index = known.searchsorted(values).clip(max=len(known) - 1)
            labels = np.where(known[index] == values, self._labels_of(known.tolist())[index], -1)
        if labels.min() < 0:
            raise ImageError(mask_path, f'{describe(int(values[labels < 0][0]))} belongs to no class.')
        return labels.astype(np.uint8 if self.num_classes <= 255 else np.uint16)

    def relabel(self, labels: Sequence[int], num_classes: int) -> 'LabelMapping':
        """The mapping in which label k has become labels[k]."""
        moved = {value: None if label is None else labels[label] for value, label in self.labels.items()}
        return replace(self, labels=moved, num_classes=num_classes)

    def __reduce__(self) -> tuple[type, tuple]:
        return type(self), tuple(getattr(self, entry.name) for entry in fields(self))  # without the cached table

    def _values(self, mask_path: str | Path) -> np.ndarray:
        with open_image(mask_path) as image:
            if self.blurred:
                return np.where(shares_of(mask_colours(image), self.blurred) >= 128, self.blurred, 0)
            values = read_values(image, mask_path)
            return palette_values(image).take(values) if self.palette_colours and image.mode == 'P' else values

    @cached_property
    def _table(self) -> np.ndarray:
        table = np.full(2**16, -1, np.int32)
        values = [value for value in self.labels if 0 <= value < len(table)]
        table[values] = self._labels_of(values)
        return table

    def _labels_of(self, values: list[int]) -> np.ndarray:
        labels = (self.labels[value] for value in values)
        return np.array([ignore_index(self.num_classes) if label is None else label for label in labels], np.int32)


@dataclass(frozen=True)
class PaintedMapping(LabelMapping):
    """For shapes that a labelling tool has saved in place of masks. A sample's `mask_path` is its image's path."""

    # By that path: the height, the width, and each shape's value and pixels from the bottom to the top.
    layers: dict[str, tuple[int, int, list[tuple[int, Rle]]]] = field(default_factory=dict, repr=False)

    def _values(self, mask_path: str | Path) -> np.ndarray:
        height, width, layers = self.layers[str(mask_path)]
        values = np.zeros((height, width), np.uint16)
        for value, rle in layers:
            pixels, x, y = decode_crop(rle)
            values[y : y + pixels.shape[0], x : x + pixels.shape[1]][pixels] = value
        return values

    def __deepcopy__(self, memo: object) -> 'PaintedMapping':
        return self  # it never changes, and mmengine copies all that goes with a sample


def count_labels(sample: Sample, label_map: np.ndarray, num_classes: int) -> None:
    """Note in the sample what its label map holds."""
    counts = np.bincount(label_map.ravel(), minlength=num_classes)[:num_classes]
    sample.mask_labels, sample.mask_pixels = tuple(np.flatnonzero(counts).tolist()), tuple(counts[counts > 0].tolist())
    sample.mask_checksum = zlib.crc32(label_map.data)


def mask_colours(image: Image.Image) -> np.ndarray:
    """(H, W) grey or (H, W, 3) colours of an open mask, with transparent pixels black."""
    pixels = np.asarray(image if image.mode == 'L' else image.convert('RGB'))
    if image.mode in ('RGBA', 'LA'):
        pixels = pixels * (np.asarray(image.getchannel('A')) > 0)[..., None]
    return np.ascontiguousarray(upright(pixels, orientation(image)))


def shares_of(colours: np.ndarray, value: int) -> np.ndarray:
    """How far each pixel lies on the way from black to the colour of `value`, from 0 to 255."""
    if colours.ndim == 2 and value == 255:
        return colours
    goal = channels(value)
    return cv2.transform(np.dstack([colours] * 3) if colours.ndim == 2 else colours, goal[None] * 255 / (goal @ goal))


def channels(value: int) -> np.ndarray:
    return np.array([value] * 3 if value < COLOUR else [value >> shift & 255 for shift in (16, 8, 0)])


def read_values(image: Image.Image, path: str | Path) -> np.ndarray:
    """(H, W) values of an open mask; the indices of a palette image."""
    tag = orientation(image)
    if is_deep_colour(image):
        raise ImageError(path, 'a 16-bit mask must have one channel. Save it as a grey PNG.')
    if image.mode in ('RGB', 'RGBA', 'LA', 'PA', 'CMYK'):
        pixels = np.asarray(image.convert('RGBA'))
        values = np.where(pixels[..., 3] == 0, 0, colour_values(pixels))
    else:
        values = np.asarray(image.convert('L') if image.mode == '1' else image)
    if values.dtype.kind == 'f':
        if not np.array_equal(values, values.round()):
            raise ImageError(path, 'holds fractions. A mask holds a whole number for each class.')
        values = values.astype(np.int32)
    return upright(values, tag)


def palette_values(image: Image.Image) -> np.ndarray:
    """The value of the colour at each of the 256 indices."""
    palette = image.getpalette() or []
    return colour_values(np.array(palette + [0] * (768 - len(palette))).reshape(256, 3))


def colour_values(colours: np.ndarray) -> np.ndarray:
    """(..., 3 or more) channels to (...) values."""
    red, green, blue = (colours[..., channel].astype(np.int32) for channel in range(3))
    return np.where((red == green) & (green == blue), red, COLOUR | red << 16 | green << 8 | blue)


def describe(value: int) -> str:
    if value < COLOUR:
        return f'value {value}'
    return 'colour {} {} {}'.format(*channels(value))
