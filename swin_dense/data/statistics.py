"""Counting what a split holds: the sizes of its images and objects, and the balance of its classes."""

from collections import Counter
from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np

from swin_dense.data.spec import DatasetSpec, Sample

_PERCENTILES = {'min': 0, 'p10': 10, 'median': 50, 'p90': 90, 'max': 100}
_MASKS_MEASURED = 24
_FEWEST_OBJECTS = 10  # of a class whose size is planned for
_COCO_BANDS = (32**2, 96**2)


def split_statistics(spec: DatasetSpec, split: str) -> dict[str, Any]:
    """Plain JSON values. Sizes are in pixels, and leave crowds out. The spread of no values is None."""
    samples = spec.splits[split]
    widths, heights = np.array([(sample.width, sample.height) for sample in samples]).reshape(-1, 2).T
    sizes = {
        'width': spread(widths),
        'height': spread(heights),
        'long_side': spread(np.maximum(widths, heights)),
        'distinct': len({(sample.width, sample.height) for sample in samples}),
    }
    labels = _pixel_statistics if spec.task == 'semantic' else _object_statistics
    return {'images': len(samples), 'image_sizes': sizes} | labels(samples, spec.classes)


def spread(values: np.ndarray) -> dict[str, float] | None:
    if not len(values):
        return None
    return dict(zip(_PERCENTILES, np.percentile(values, list(_PERCENTILES.values())).round(4).tolist(), strict=True))


def _object_columns(samples: Sequence[Sample]) -> tuple[np.ndarray, ...]:
    """For each object but crowds: the side of a square as large as its box, its area, its image's side, its label."""
    rows = (
        (*item.box, item.area, max(sample.width, sample.height), item.label)
        for sample in samples
        for item in sample.instances
        if not item.crowd
    )
    x1, y1, x2, y2, *others = np.fromiter(chain.from_iterable(rows), float).reshape(-1, 7).T
    return np.sqrt((x2 - x1) * (y2 - y1)), *others


def _object_statistics(samples: Sequence[Sample], classes: list[str]) -> dict[str, Any]:
    counts = Counter(item.label for sample in samples for item in sample.instances)
    images = Counter(label for sample in samples for label in {item.label for item in sample.instances})
    sides, areas, long_sides, _ = _object_columns(samples)
    bands = np.bincount(np.digitize(areas, _COCO_BANDS), minlength=3).tolist()
    return {
        'objects': counts.total(),
        'crowds': counts.total() - len(sides),
        'images_without_objects': sum(not sample.instances for sample in samples),
        'most_objects_in_an_image': max((len(sample.instances) for sample in samples), default=0),
        'object_sizes': {
            'side': spread(sides),
            'share_of_long_side': spread(sides / long_sides),
            **dict(zip(('small', 'medium', 'large'), bands, strict=True)),
        },
        'objects_per_class': _by_name(counts, classes),
        'images_per_class': _by_name(images, classes),
        'imbalance': _imbalance(counts),
    }


def _pixel_statistics(samples: Sequence[Sample], classes: list[str]) -> dict[str, Any]:
    pixels: Counter[int] = Counter()
    for sample in samples:
        pixels.update(dict(zip(sample.mask_labels, sample.mask_pixels, strict=False)))
    return {
        'images_per_class': _by_name(Counter(label for sample in samples for label in sample.mask_labels), classes),
        'pixels_per_class': _by_name(pixels, classes),
        'ignored_pixels': sum(sample.width * sample.height for sample in samples) - pixels.total(),
        'imbalance': _imbalance(pixels),
    }


def _by_name(counts: Counter[int], classes: list[str]) -> dict[str, int]:
    return {name: counts[label] for label, name in enumerate(classes)}


def _imbalance(counts: Counter[int]) -> float | None:
    """The commonest class over the rarest that occurs."""
    return round(max(counts.values()) / min(counts.values()), 2) if counts else None


def finest_detail(spec: DatasetSpec) -> float:
    """The size of the finest thing to learn, as a share of its image's long side.

    For objects it is the side that nine in ten exceed, or the smallest class's median. For label maps it is the mean
    width of the thinnest class.
    """
    samples = spec.splits['train']
    if spec.task != 'semantic':
        return _finest_objects(samples)
    assert spec.label_mapping
    count = len(spec.classes)
    areas, edges = np.zeros((2, count + 1))
    for sample in samples[:: -(-len(samples) // _MASKS_MEASURED)]:
        labels = np.minimum(spec.label_mapping.read(sample.mask_path), count)  # type: ignore[arg-type]
        areas += np.bincount(labels.ravel(), minlength=count + 1) / max(labels.shape) ** 2
        for first, second in ((labels[1:], labels[:-1]), (labels[:, 1:], labels[:, :-1])):
            border = first != second
            edges += np.bincount(np.r_[first[border], second[border]], minlength=count + 1) / max(labels.shape)
    # A band of width w has twice as much edge as its area over w. A few stray pixels are no class to plan for.
    widths = (2 * areas / np.maximum(edges, 1e-9))[:count][areas[:count] > 1e-4 * areas.sum()]
    return float(widths.min(initial=1))


def _finest_objects(samples: Sequence[Sample]) -> float:
    sides, _, long_sides, labels = _object_columns(samples)
    if not len(labels):
        return 1.0
    shares, (classes, counts) = sides / long_sides, np.unique(labels, return_counts=True)
    medians = [np.median(shares[labels == label]) for label in classes[counts >= _FEWEST_OBJECTS]]
    return float(max(min([np.percentile(shares, 10), *medians]), 1e-4))
