"""From a folder in any known format to a checked DatasetSpec."""

import gc
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from typing import Any

from swin_dense.data.copies import report_copies
from swin_dense.data.folder import Folder, Options
from swin_dense.data.formats import read_labels
from swin_dense.data.names import is_mask_folder, parent_of
from swin_dense.data.spec import DatasetSpec, Level, quoted, relative_path
from swin_dense.data.splits import hold_out
from swin_dense.errors import UserError


def read_folder(
    root: str | Path,
    *,
    splits: Sequence[str] = ('train', 'val'),
    held_out: Collection[str] | None = None,
    skip_missing: bool = False,
    **options: Any,
) -> DatasetSpec:
    """Read and check a folder. `options` are the fields of `Options`; `splits=('val',)` is enough for testing.

    `held_out` is an earlier result's `held_out`. It takes the place of a newly drawn split, unless the folder has none
    of those images. With `skip_missing`, an image that the labels list but that is gone is a warning and not an error,
    so that a run can go on without it.

    A folder that cannot be understood raises UserError. Every other problem is among the result's findings.
    """
    known = [field.name for field in fields(Options)]
    if unknown := sorted(set(options) - set(known)):
        raise UserError(f'Unknown data options {quoted(unknown)}. The options are {quoted(known)}.')
    root = Path(root).expanduser().resolve()
    if not root.is_dir():
        raise UserError(f'{root} is not a folder. Give the folder that holds the images and their labels.')
    folder = Folder(root, Options(**options), tuple(splits))
    folder.skip_missing = skip_missing
    with _without_collection():
        spec = read_labels(folder)
        if 'val' not in spec.splits:
            hold_out(folder, spec, held_out or ())
        spec.splits = {split: spec.splits.get(split, []) for split in splits}
        if not folder.findings.has_errors():  # or else these would only repeat their consequences
            _check_splits(folder, spec)
            if {'train', 'val'} <= set(splits):
                _report_unused_images(folder, spec)
                report_copies(folder, spec)
    spec.findings = folder.findings.as_list()
    return spec


@contextmanager
def _without_collection() -> Iterator[None]:
    """Python's cycle collector would walk the millions of new lists of a large annotation file again and again."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def _check_splits(folder: Folder, spec: DatasetSpec) -> None:
    for split, samples in spec.splits.items():
        if not samples:
            folder.report('error', '', f'the {split} split has no images. Add some, in a folder or file named {split}.')
        elif spec.task != 'semantic':
            used = {item.label for sample in samples for item in sample.instances if not item.crowd}
            absent = [name for label, name in enumerate(spec.classes) if label not in used]
            if not used:
                remedy = 'Check that its labels were exported.'
                if any(sample.instances for sample in samples):
                    remedy = 'All are marked iscrowd or difficult, which means "ignore". Set that mark to 0.'
                folder.report('error', '', f'the {split} split has no objects. {remedy}')
            elif absent:
                level: Level = 'warning' if split == 'train' else 'note'
                folder.report(level, '', f'the {split} split has no objects of {quoted(absent)}.')


def _report_unused_images(folder: Folder, spec: DatasetSpec) -> None:
    """Name each image that is in no sample, or its folder if none of that folder's is."""
    samples = [sample for split in spec.splits.values() for sample in split]
    paths = (path for sample in samples for path in (sample.path, sample.mask_path) if path)
    used = {relative_path(path, folder.root) for path in paths}
    unused = defaultdict(list)
    for image in folder.images:
        if image not in used and image not in folder.accounted:
            unused[parent_of(image)].append(image)
    in_use = set(map(parent_of, used))
    reason = 'not used: the labels of the training and validation splits leave'
    for place, images in unused.items():
        if folder.test_set_aside and folder.split_of(place) == 'test':
            continue
        if place in in_use or len(images) <= 3:
            level: Level = 'warning' if place in in_use and not folder.test_set_aside else 'note'
            for image in images:
                folder.report(level, image, f'{image} is {reason} it out.', 'unused images')
        else:
            what = 'masks' if is_mask_folder(place) else 'images'
            message = f'the {len(images)} {what} in {place or "."}/, such as {images[0]}, are {reason} them out.'
            folder.report('note', f'{place or "."}/', message, 'unused folders')
