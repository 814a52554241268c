"""OpenCV's geometry for any number of channels, and for images that a resize would make thinner than a pixel.

OpenCV 5 takes 128 channels at most, and 4 for a border value or for most interpolations. mmcv 2.1 passes it what it
is given, and rounds the short side of a 1200x1 image to 0.
"""

from collections.abc import Callable
from typing import Any

import cv2
import numpy as np

_CHANNELS = 4


def _in_groups(function: Callable[..., np.ndarray], fill: str = '') -> Callable[..., np.ndarray]:
    """`function` on a few channels at a time. Its argument `fill` is a number, or one for each channel in turn."""

    def apply(image: np.ndarray, *arguments: Any, **options: Any) -> np.ndarray:
        if image.ndim < 3 or image.shape[2] in (1, 3):
            return function(image, *arguments, **options)
        values, parts = np.resize(options.get(fill, 0), image.shape[2]).tolist(), []
        for start in range(0, image.shape[2], _CHANNELS):
            group = slice(start, start + _CHANNELS)
            parts.append(function(image[..., group], *arguments, **options | ({fill: values[group]} if fill else {})))
        return np.dstack(parts)

    return apply


def resize(image: np.ndarray, size: tuple[int, int], **options: Any) -> np.ndarray:
    return _in_groups(cv2.resize)(image, (max(size[0], 1), max(size[1], 1)), **options)


class _OpenCV:
    resize = staticmethod(resize)
    copyMakeBorder = staticmethod(_in_groups(cv2.copyMakeBorder, 'value'))
    warpAffine = staticmethod(_in_groups(cv2.warpAffine, 'borderValue'))

    def __getattr__(self, name: str) -> Any:
        return getattr(cv2, name)


def repair_mmcv_geometry() -> None:
    """Every resize, pad and rotation of mmcv, mmdet and mmseg reaches OpenCV through this one name."""
    from mmcv.image import geometric

    geometric.cv2 = _OpenCV()
