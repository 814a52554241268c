"""InstaBoost's default form (Fang et al., 2019): cut each object out, fill the hole, and paste it back a little off."""

from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
from mmcv.transforms import BaseTransform
from mmdet.registry import TRANSFORMS
from PIL import Image, ImageEnhance
from pycocotools import mask as coco_mask
from scipy.sparse.csgraph import connected_components

from swin_dense.rle import Rle, decode_crop, encode_crop

_MARGIN = 8  # pixels of surroundings that are cut out with an object
_RIM = 2  # pixels by which a hole is widened, because outlines are loose
_INPAINT_SIDE = 64  # larger holes are filled at reduced size: most of the fill is covered again


@dataclass
class _Patch:
    """An array whose top left pixel lies at (left, top) in the image."""

    pixels: np.ndarray
    left: int
    top: int

    @property
    def region(self) -> tuple[slice, slice]:
        height, width = self.pixels.shape[:2]
        return slice(self.top, self.top + height), slice(self.left, self.left + width)

    @property
    def box(self) -> np.ndarray:
        return np.array([[0, 0], self.pixels.shape[1::-1]]) + np.array([self.left, self.top])

    def warp(self, matrix: np.ndarray, shape: tuple[int, int]) -> '_Patch':
        """Apply a (2, 3) map of image coordinates. Keep what lands in an image of `shape`, one pixel at least."""
        corners = _move_points(self.box[[[0, 0], [0, 1], [1, 0], [1, 1]], [0, 1]], matrix)
        size = np.array(shape[::-1])
        start = np.clip(np.floor(corners.min(0)), 0, size - 1).astype(int)
        stop = np.clip(np.ceil(corners.max(0)), start + 1, size).astype(int)
        # Annotations put a pixel's centre at +0.5, and OpenCV at 0.
        offset = _move_points(self.box[0] + 0.5, matrix) - start - 0.5
        local = np.column_stack([matrix[:, :2], offset])
        return _Patch(cv2.warpAffine(self.pixels, local, (stop - start).tolist()), *start.tolist())


# mmdet's own, which needs a compiled package, has the name InstaBoost.
@TRANSFORMS.register_module('PasteJitter')
class InstaBoost(BaseTransform):
    """Moves the objects of `results['instances']` in `results['img']`, with their masks and boxes.

    Objects that overlap move as one. Crowds, objects without a mask and whatever overlaps them stay in place.
    An object that ends up wholly hidden or outside the image is removed.

    Args:
        prob: the share of images that are changed.
        scale: the range of an object's change in size.
        shift: the largest move, as a fraction of the object's width and height.
        degrees: the largest turn.
        color_prob: the share of changed images whose saturation, brightness and contrast also vary.
    """

    def __init__(
        self,
        prob: float = 0.5,
        scale: tuple[float, float] = (0.8, 1.2),
        shift: float = 1 / 15,
        degrees: float = 1.0,
        color_prob: float = 0.5,
    ) -> None:
        self.prob = prob
        self.scale = scale
        self.shift = shift
        self.degrees = degrees
        self.color_prob = color_prob

    def transform(self, results: dict[str, Any]) -> dict[str, Any]:
        if not results.get('instances') or np.random.rand() >= self.prob:
            return results
        results['img'], results['instances'] = self._jitter(results['img'], results['instances'])
        if np.random.rand() < self.color_prob:
            picture = Image.fromarray(results['img'])
            for enhancer in (ImageEnhance.Color, ImageEnhance.Brightness, ImageEnhance.Contrast):
                picture = enhancer(picture).enhance(np.random.uniform(0.8, 1.2))
            results['img'] = np.array(picture)
        return results

    def _jitter(self, image: np.ndarray, instances: list[dict]) -> tuple[np.ndarray, list[dict]]:
        shape = image.shape[0], image.shape[1]
        masks = [_to_rle(instance.get('mask') or _outline(instance['bbox']), shape) for instance in instances]
        groups = _movable_groups(instances, masks)
        cutouts = [_cut_out(image, coco_mask.merge([masks[index] for index in group])) for group in groups]

        canvas = image.copy()
        for colours, alpha in cutouts:
            _fill_hole(canvas, colours, alpha)
        for index in set(range(len(instances))).difference(*groups):  # a hole's rim may have cut into these
            still = _Patch(*decode_crop(masks[index]))
            np.copyto(canvas[still.region], image[still.region], where=still.pixels[..., None])

        # Each group is pasted over the earlier ones, so an object is hidden where `depth` exceeds its own layer.
        depth = np.zeros(shape, np.int32)
        placed = {
            index: (0, item.get('mask'), _Patch(*decode_crop(masks[index]))) for index, item in enumerate(instances)
        }
        for layer, (group, (colours, alpha)) in enumerate(zip(groups, cutouts, strict=True), start=1):
            matrix = self._draw_motion(alpha.pixels > 0.5, alpha.box[0])
            _paste(canvas, colours.warp(matrix, shape), alpha.warp(matrix, shape))
            for index in group:
                polygons, mask = _move_mask(*placed[index][1:], matrix, shape)
                depth[mask.region][mask.pixels] = layer
                placed[index] = layer, polygons, mask
        updated = (_annotate(instances[index], *place, depth) for index, place in placed.items())
        return canvas, [instance for instance in updated if instance is not None]

    def _draw_motion(self, mask: np.ndarray, origin: np.ndarray) -> np.ndarray:
        left, top, *size = cv2.boundingRect(mask.view(np.uint8))
        centre = origin + np.array([left, top]) + np.array(size) / 2
        angle, scale = np.random.uniform(-self.degrees, self.degrees), np.random.uniform(*self.scale)
        matrix = cv2.getRotationMatrix2D(centre.tolist(), angle, scale)
        shift = np.random.uniform(-self.shift, self.shift, 2) * size
        return np.column_stack([matrix[:, :2], matrix[:, 2] + shift])


def _move_points(points: Any, matrix: np.ndarray) -> np.ndarray:
    return points @ matrix[:, :2].T + matrix[:, 2]


def _outline(box: list[float]) -> list[list[float]]:
    x1, y1, x2, y2 = box
    return [[x1, y1, x2, y1, x2, y2, x1, y2]]


def _to_rle(mask: list | Rle, shape: tuple[int, int]) -> Rle:
    if isinstance(mask, dict):
        return coco_mask.frPyObjects(mask, *shape) if isinstance(mask['counts'], list) else mask
    polygons = [list(polygon) for polygon in mask if len(polygon) >= 6] or _outline([0, 0, 0, 0])
    return coco_mask.merge(coco_mask.frPyObjects(polygons, *shape))


def _movable_groups(instances: list[dict], masks: list[Rle]) -> list[list[int]]:
    """Join objects that share pixels. The largest group comes first, so that it is pasted behind the others."""
    count, labels = connected_components(coco_mask.iou(masks, masks, [False] * len(masks)) > 0)
    areas = np.array([coco_mask.area(mask) for mask in masks])
    movable = np.array([bool(item.get('mask')) and not item.get('ignore_flag') for item in instances]) & (areas > 0)
    groups = [np.flatnonzero(labels == label).tolist() for label in range(count)]
    return sorted(
        (group for group in groups if movable[group].all()), key=lambda group: areas[group].sum(), reverse=True
    )


def _cut_out(image: np.ndarray, rle: Rle) -> tuple[_Patch, _Patch]:
    """Return the colours and the opacity of an object, with a margin."""
    mask, x, y = decode_crop(rle)
    left, top = max(x - _MARGIN, 0), max(y - _MARGIN, 0)
    colours = image[top : y + mask.shape[0] + _MARGIN, left : x + mask.shape[1] + _MARGIN]
    alpha = np.zeros(colours.shape[:2], np.float32)
    alpha[_Patch(mask, x - left, y - top).region] = mask
    # The edge is softened outwards only, which leaves thin parts opaque.
    return _Patch(colours, left, top), _Patch(np.maximum(alpha, cv2.blur(alpha, (3, 3))), left, top)


def _fill_hole(canvas: np.ndarray, colours: _Patch, alpha: _Patch) -> None:
    hole = cv2.dilate((alpha.pixels == 1).view(np.uint8), np.ones((2 * _RIM + 1,) * 2, np.uint8))
    size = np.array(hole.shape[::-1])
    reduced = np.ceil(size * min(1, _INPAINT_SIDE / size.max())).astype(int).tolist()
    # Sampling, where averaging would mix the object's colour into the surroundings.
    small = [cv2.resize(array, reduced, interpolation=cv2.INTER_NEAREST_EXACT) for array in (colours.pixels, hole)]
    fill = cv2.resize(cv2.inpaint(small[0], small[1], 3, cv2.INPAINT_NS), size.tolist())
    np.copyto(canvas[colours.region], fill, where=hole[..., None] > 0)


def _paste(canvas: np.ndarray, colours: _Patch, alpha: _Patch) -> None:
    canvas[alpha.region] = cv2.blendLinear(colours.pixels, canvas[alpha.region], alpha.pixels, 1 - alpha.pixels)


def _move_mask(source: Any, mask: _Patch, matrix: np.ndarray, shape: tuple[int, int]) -> tuple[list | None, _Patch]:
    """Return the moved polygons, if `source` holds any, and the moved pixels."""
    if isinstance(source, list):
        polygons = [_move_points(np.reshape(polygon, (-1, 2)), matrix).ravel().tolist() for polygon in source]
        return polygons, _Patch(*decode_crop(_to_rle(polygons, shape)))
    moved = _Patch(mask.pixels.astype(np.float32), mask.left, mask.top).warp(matrix, shape)
    return None, _Patch(moved.pixels >= 0.5, moved.left, moved.top)


def _annotate(instance: dict, layer: int, source: Any, mask: _Patch, depth: np.ndarray) -> dict | None:
    """Describe what is still visible of an object. Polygons stay polygons unless something now covers them."""
    visible = mask.pixels & (depth[mask.region] <= layer)
    covered = not np.array_equal(visible, mask.pixels)
    if not layer and not (covered and source):
        return instance
    if not visible.any():
        return None
    if covered or not isinstance(source, list):
        source = encode_crop(visible, mask.left, mask.top, *depth.shape)
    x, y, width, height = cv2.boundingRect(visible.view(np.uint8))
    x, y = x + mask.left, y + mask.top
    return instance | {'bbox': [float(edge) for edge in (x, y, x + width, y + height)], 'mask': source}
