"""Which detection found which object, by COCO's rules for boxes at IoU 0.5, for a whole data set at once."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from hotcoco.primitives import bbox_iou

from swin_dense.data.spec import Sample
from swin_dense.inference.result import Result

MATCH_IOU, BACKGROUND_IOU = 0.5, 0.1
_BLOCK = 2048  # detections compared at once: an image predicted in tiles may hold tens of thousands


@dataclass
class Pairs:
    """Detections and objects that overlap, each by its position in `Matches`."""

    detection: np.ndarray
    object: np.ndarray
    iou: np.ndarray

    def where(self, keep: np.ndarray) -> 'Pairs':
        index = np.flatnonzero(keep)
        return Pairs(self.detection[index], self.object[index], self.iou[index])

    def closest(self, detections: int) -> tuple[np.ndarray, np.ndarray]:
        """For each detection, the object that it overlaps most (or -1) and that IoU. Of equals, the last."""
        objects, most = np.full(detections, -1), np.zeros(detections)
        np.maximum.at(most, self.detection, self.iou)
        best = np.flatnonzero(self.iou == most[self.detection])
        np.maximum.at(objects, self.detection[best], self.object[best])
        return objects, most

    def assign(self, detections: int, objects: int) -> np.ndarray:
        """Each detection's object (or -1), when each in turn takes the closest one that is still free."""
        assigned, taken, pairs = np.full(detections, -1), np.zeros(objects, bool), self
        while len(pairs.iou):
            # A detection need not wait for its turn if no earlier one could take the object that it wants.
            first = np.full(objects, detections)
            np.minimum.at(first, pairs.object, pairs.detection)
            offered = np.flatnonzero(first < detections)
            settled = offered[pairs.closest(detections)[0][first[offered]] == offered]
            assigned[first[settled]], taken[settled] = settled, True
            pairs = pairs.where(~taken[pairs.object])
            pairs = pairs.where(assigned[pairs.detection] < 0)
        return assigned


class Matches:
    """The detections of all images, surest first, against the labelled objects.

    A higher threshold only shortens the list, and changes no match. Every detection counts, however many an image has,
    since `predict` returns them all.
    """

    def __init__(self, samples: Sequence[Sample], results: Sequence[Result], classes: int) -> None:
        self.classes, self.image_count = classes, len(samples)
        items = [item for sample in samples for item in sample.instances]
        self.object_boxes = np.array([item.box for item in items], float).reshape(-1, 4)
        self.object_labels = np.array([item.label for item in items], int)
        self.object_images = np.repeat(np.arange(len(samples)), [len(sample.instances) for sample in samples])
        self.crowd = np.array([item.crowd for item in items], bool)
        self.objects = np.bincount(self.object_labels[~self.crowd], minlength=classes)  # of each class

        self._boxes, scores, labels = (
            np.concatenate([getattr(result, name) for result in results]) for name in ('boxes', 'scores', 'labels')
        )
        images = np.repeat(np.arange(len(results)), [len(result.scores) for result in results])
        self._order = np.argsort(-scores, kind='stable')
        # NumPy sorts 16-bit numbers by radix, which makes grouping by class cheap.
        self.labels = labels.astype(np.min_scalar_type(classes))[self._order]
        self.scores, self.images, count = scores[self._order], images[self._order], len(scores)

        pairs = self._overlaps(images)
        same, in_crowd = self.labels[pairs.detection] == self.object_labels[pairs.object], self.crowd[pairs.object]
        self.same_class, self.other_class = pairs.where(same & ~in_crowd), pairs.where(~same & ~in_crowd)
        self.matched = self.same_class.where(self.same_class.iou >= MATCH_IOU).assign(count, len(items))
        self.hit = self.matched >= 0
        self.counted = np.ones(count, bool)  # All are, but those that lie in a crowd of their class and found nothing.
        self.counted[pairs.detection[same & in_crowd & (pairs.iou >= MATCH_IOU)]] = False
        self.counted |= self.hit

    def box(self, detection: int) -> np.ndarray:
        return self._boxes[self._order[detection]]

    def kept(self, threshold: float) -> np.ndarray:
        """Which detections count at this threshold."""
        return self.counted & (self.scores >= threshold)

    def missed(self, kept: np.ndarray) -> np.ndarray:
        """Which objects none of the `kept` detections found."""
        missed = ~self.crowd
        missed[self.matched[kept & self.hit]] = False
        return missed

    def by_class(self, kept: np.ndarray, labels: np.ndarray | None = None) -> list[np.ndarray]:
        """The positions of each class's `kept` detections, surest first."""
        index = np.flatnonzero(kept)
        labels = (self.labels if labels is None else labels)[index]
        order = np.argsort(labels, kind='stable')
        return np.split(index[order], np.searchsorted(labels[order], np.arange(1, self.classes)))

    def _overlaps(self, images: np.ndarray) -> Pairs:
        found, truth = as_xywh(self._boxes), as_xywh(self.object_boxes)
        edges = np.arange(self.image_count + 1)
        rows, columns = (np.searchsorted(owners, edges).tolist() for owners in (images, self.object_images))
        cells, ious, blocks = [np.zeros(0, int)], [np.zeros(0)], [(0, 0, 1)]
        for top, bottom, left, right in zip(rows, rows[1:], columns, columns[1:], strict=False):
            for row in range(top, bottom, _BLOCK) if right > left else ():
                block = bbox_iou(found[row : min(row + _BLOCK, bottom)], truth[left:right], self.crowd[left:right])
                cells.append((block.ravel() >= BACKGROUND_IOU).nonzero()[0])
                ious.append(block.take(cells[-1]))
                blocks.append((row, left, right - left))
        first_row, first_column, width = np.repeat(np.transpose(blocks), list(map(len, cells)), axis=1)
        down, across = np.divmod(np.concatenate(cells), width)
        rank = np.empty_like(self._order)
        rank[self._order] = np.arange(len(rank))
        return Pairs(rank[first_row + down], first_column + across, np.concatenate(ious))


def as_xywh(boxes: Any) -> np.ndarray:
    boxes = np.array(boxes, np.float64)
    boxes[:, 2] -= boxes[:, 0]
    boxes[:, 3] -= boxes[:, 1]
    return boxes
