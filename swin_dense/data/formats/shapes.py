"""The shapes that people draw in a labelling tool, as boxes, polygons and run-length masks."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np

from swin_dense.data.images import MAX_PIXELS
from swin_dense.data.objects import MAX_COORDINATE, NOWHERE, BadObject, Box, Mask, bounds, outline
from swin_dense.rle import encode_crop

Size = tuple[int, int]  # width, height


class NotFinite(BadObject):
    """A coordinate is NaN or infinite."""


class NoArea(BadObject):
    """A point, a line or a tag, which is no object. The text is the tool's word for it."""


@dataclass(slots=True)
class Shape:
    box: Box
    mask: Mask | None = None
    is_box: bool = False  # it was drawn as a box, so a mask is only that box turned
    name: str = ''  # of its class
    at: str = ''  # its place in the file
    group: object = None  # outlines of one class and group are one object
    crowd: bool = False
    problem: BadObject | None = None  # why it is empty; told only if its image is used


def numbers(values: Iterable[Any]) -> list[float]:
    """Coordinates, from text or numbers."""
    values = list(values)
    try:
        found = list(map(float, values))
    except (TypeError, ValueError, OverflowError):
        raise BadObject(f'has coordinates that are missing or not numbers: {str(values)[:60]}') from None
    if not math.isfinite(sum(found)):
        raise NotFinite
    if found and max(map(abs, found)) > MAX_COORDINATE:
        raise BadObject(f'has coordinates beyond {MAX_COORDINATE:,.0f} pixels')
    return found


def rectangle(corners: Sequence[float], degrees: float = 0, pivot: Sequence[float] | None = None) -> Shape:
    """From two opposite corners, turned clockwise about `pivot` or else its centre."""
    if len(corners) != 4:
        raise BadObject('is a rectangle without two corners')
    x1, y1, x2, y2 = corners
    box = min(x1, x2), min(y1, y2), max(x1, x2), max(y1, y2)
    if not degrees % 360:
        return Shape(box, is_box=True)
    points = [_turn(outline(box), degrees, pivot or ((x1 + x2) / 2, (y1 + y2) / 2))]
    return Shape(bounds(points), points, is_box=True)


def polygon(points: list[float]) -> Shape:
    """From x1, y1, x2, y2, ... One that was given up before its third point is empty."""
    if len(points) % 2:
        raise BadObject('has a point without two coordinates')
    return Shape(bounds([points]), [points]) if len(points) >= 6 else Shape(NOWHERE)


def ellipse(x: float, y: float, radius_x: float, radius_y: float, degrees: float = 0) -> Shape:
    # With this many corners, the polygon stays within a tenth of a pixel of the curve.
    corners = 4 * math.ceil(2 * math.sqrt(max(abs(radius_x), abs(radius_y), 4)))
    angles = np.arange(corners) * (2 * np.pi / corners)
    points = np.column_stack([x + radius_x * np.cos(angles), y + radius_y * np.sin(angles)])
    return polygon(_turn(points.ravel().tolist(), degrees, (x, y)))


def bitmap(pixels: np.ndarray, left: int, top: int, size: Size) -> Shape:
    """From the part of a mask whose top left pixel is at (left, top)."""
    check_pixels(*size)
    rle = encode_crop(pixels, left, top, size[1], size[0])
    return Shape(bounds(rle), rle)


def stroke(points: list[float], thickness: int, size: Size) -> Shape:
    """A line through the points, or a dot at a single one."""
    check_pixels(*size)
    path = np.reshape(points, (-1, 2)).round().astype(np.int32)
    left, top = (path.min(0) - thickness).clip(0, size).tolist()
    right, bottom = (path.max(0) + thickness).clip(0, size).tolist()
    pixels = np.zeros((bottom - top + 1, right - left + 1), np.uint8)
    cv2.polylines(pixels, [np.vstack([path, path[-1:]]) - np.array([left, top], np.int32)], False, 1, thickness)
    return bitmap(pixels > 0, left, top, size)


def check_pixels(width: int, height: int) -> None:
    if min(width, height) < 1 or width * height > MAX_PIXELS:
        raise BadObject(f'is a mask of {width}x{height}, outside the limits of 1 to {MAX_PIXELS:,} pixels')


def _turn(points: list[float], degrees: float, pivot: Sequence[float]) -> list[float]:
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    return ((np.reshape(points, (-1, 2)) - pivot) @ [[cos, sin], [-sin, cos]] + pivot).ravel().round(9).tolist()
