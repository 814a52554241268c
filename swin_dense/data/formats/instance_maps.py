"""Objects from pictures in which each object has a value of its own."""

from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from swin_dense.data import objects
from swin_dense.data.folder import Folder
from swin_dense.data.formats.shapes import bitmap
from swin_dense.data.images import ImageError, open_image
from swin_dense.data.label_mapping import read_values
from swin_dense.data.spec import DatasetSpec, Instance, Sample

Window = tuple[slice, slice]
# From a value, its box in the image and its pixels there: its label and whether it is a crowd, or None for no object.
Classifier = Callable[[int, Window, np.ndarray], tuple[int, bool] | None]


def read_instances(
    folder: Folder,
    classes: list[str],
    splits: dict[str, list[tuple[Sample, str]]],
    classifier: Callable[[Sample], Classifier],
) -> DatasetSpec:
    """Give each sample the objects in the file that it is paired with."""
    cleaner = objects.ObjectCleaner(folder)
    samples = {folder.root / file: sample for pairs in splits.values() for sample, file in pairs}

    def read(path: Path) -> list[tuple[int, Instance]]:
        return list(_instances(path, samples[path], classifier(samples[path])))

    for (path, sample), found in zip(samples.items(), folder.read_each(read, list(samples)), strict=True):
        sample.mask_path, sample.mask_labels, sample.mask_pixels = None, (), ()
        for value, item in found or ():
            cleaner.add(path, f'value {value}', sample, item)
    kept = {split: [sample for sample, _ in pairs] for split, pairs in splits.items()}
    task = objects.settle_task(folder, kept)
    return DatasetSpec(folder.root, task, classes, kept, list(range(1, len(classes) + 1)))


def _instances(path: Path, sample: Sample, classify: Classifier) -> Iterator[tuple[int, Instance]]:
    from scipy.ndimage import find_objects  # slow to import, and seldom needed

    with open_image(path) as image:
        values = read_values(image, path)
    if values.shape != (sample.height, sample.width):
        raise ImageError(
            path, f'is {values.shape[1]}x{values.shape[0]}, but its image is {sample.width}x{sample.height}.'
        )
    distinct = np.unique(values)
    for value, window in zip(distinct.tolist(), find_objects(distinct.searchsorted(values) + 1), strict=True):
        pixels = values[window] == value
        if value and (kind := classify(value, window, pixels)):
            shape = bitmap(pixels, window[1].start, window[0].start, (sample.width, sample.height))
            yield value, Instance(kind[0], shape.box, 0, kind[1], shape.mask)
