"""Outlining masks with polygons that fill back to the same pixels, holes and specks included.

pycocotools fills the pixels whose centres a polygon holds. OpenCV, and with it most YOLO tools, fills every pixel that
an outline touches. So right and bottom edges run through the centres of the last pixels: the least that the first
needs, and the nearest to what the second wants.
"""

import cv2
import numpy as np
from pycocotools import mask as coco_mask

from swin_dense.rle import Rle, decode_crop

_TOLERANCES = (2.0, 1.2, 0.8)  # pixels by which an outline may cut corners, so that a person has few points to move
_FAITHFUL = 0.975  # the IoU that it must keep
_INSET = 0.004  # pixels


def to_polygons(rle: Rle, joined: bool = False) -> list[np.ndarray]:
    """(N, 2) x and y for each part of a mask, or for all in one if `joined`. Cuts of no width lead to the holes."""
    mask, left, top = decode_crop(rle)
    if not mask.size:
        return []
    # At twice the size, OpenCV's outlines pass through the top left corners and the centres of the pixels.
    doubled = mask.repeat(2, 0).repeat(2, 1).view(np.uint8)
    rings, hierarchy = cv2.findContours(doubled, cv2.RETR_CCOMP, cv2.CHAIN_APPROX_SIMPLE)
    parts: dict[int, list[np.ndarray]] = {}
    for index, (ring, (*_, parent)) in enumerate(zip(rings, hierarchy[0], strict=True)):
        parts.setdefault(0 if joined else index if parent < 0 else parent, []).append(ring)
    for tolerance in (*_TOLERANCES, 0):
        polygons = [_join([_simplify(ring, tolerance) for ring in part]) for part in parts.values()]
        if not tolerance or _is_faithful(polygons, mask):
            break
    return [polygon + np.array([left, top]) for polygon in polygons]


def inset(polygon: np.ndarray) -> np.ndarray:
    """Move the points by a hair, so that a tool which rounds them finds the same pixels as one which truncates."""
    return polygon + np.where(polygon % 1 < 0.25, _INSET, -_INSET)


def without_inset(values: list[float]) -> list[float]:
    """Undo `inset`, for pycocotools. Polygons from elsewhere stay as they are."""
    if all(abs(abs(value % 1 - 0.25) - (0.25 - _INSET)) < _INSET / 4 for value in values):
        return [round(2 * value) / 2 for value in values]
    return values


def _simplify(ring: np.ndarray, tolerance: float) -> np.ndarray:
    simple = cv2.approxPolyDP(ring, 2 * tolerance, closed=True) if tolerance else ring
    return (simple if len(simple) >= 4 else ring)[:, 0] / 2


def _join(rings: list[np.ndarray]) -> np.ndarray:
    """Go around the longest ring, with a detour to each other one from the nearest point and back."""
    main, *others = sorted(rings, key=len, reverse=True)
    if not others:
        return main
    from scipy.spatial import KDTree  # slow to import, and seldom needed

    tree, places, detours = KDTree(main), [], []
    for ring in others:
        distances, nearest = tree.query(ring)
        start = distances.argmin()
        detours.append(np.vstack([main[nearest[start]], ring[start:], ring[: start + 1]]))
        places += [nearest[start]] * len(detours[-1])
    return np.insert(main, places, np.vstack(detours), axis=0)


def _is_faithful(polygons: list[np.ndarray], mask: np.ndarray) -> bool:
    """By pycocotools, and by OpenCV too where the mask is large enough for the two to agree."""
    filled = coco_mask.merge(coco_mask.frPyObjects([polygon.ravel().tolist() for polygon in polygons], *mask.shape))
    if coco_mask.iou([filled], [coco_mask.encode(np.asfortranarray(mask, np.uint8))], [0])[0, 0] < _FAITHFUL:
        return False
    wide = np.pad(mask, (0, 1))
    rounded = [(polygon + 0.5).astype(np.int32) for polygon in polygons]
    touched = cv2.fillPoly(np.zeros(wide.shape, np.uint8), rounded, 1) > 0
    grown = wide | np.roll(wide, 1, 0) | np.roll(wide, 1, 1)  # what OpenCV makes of the exact outline, at worst
    return bool((touched & wide).sum() / (touched | wide).sum() >= min(0.96, wide.sum() / grown.sum() - 0.01))
