"""Crops that seek out objects, for images in which most crops would hold none."""

from typing import Any

import numpy as np
from mmdet.datasets.transforms import RandomCrop
from mmdet.registry import TRANSFORMS


@TRANSFORMS.register_module()
class ObjectCrop(RandomCrop):
    """With the chance `prob`, the crop holds an object of a class that is drawn evenly from those in the image."""

    def __init__(self, crop_size: tuple[int, int], prob: float = 0.85) -> None:
        super().__init__(crop_size, allow_negative_crop=True, recompute_bbox=False)
        self.prob = prob
        self._box: np.ndarray | None = None

    def transform(self, results: dict) -> Any:
        labels, self._box = results['gt_bboxes_labels'], None
        if len(labels) and np.random.rand() < self.prob:
            chosen = np.random.choice(np.flatnonzero(labels == np.random.choice(np.unique(labels))))
            self._box = results['gt_bboxes'].numpy()[chosen]
        return super().transform(results)

    def _rand_offset(self, margin: tuple[int, int]) -> tuple[int, int]:
        """The top and the left, where the crop can move by `margin` down and across."""
        if self._box is None:
            return super()._rand_offset(margin)
        # Anywhere between the crop that ends with the box and the one that starts with it.
        first, last = self._box[2:] - self.crop_size, self._box[:2]
        left, top = (first + np.random.rand(2) * (last - first)).clip(0, margin[::-1]).round().astype(int).tolist()
        return top, left
