"""From a folder in any known layout to a checked DatasetSpec."""

import gc
import hashlib
import os
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from typing import Any

from swin_dense.data import pairs
from swin_dense.data.folder import Folder, Options
from swin_dense.data.formats import coco, masks, yolo
from swin_dense.data.spec import DatasetSpec, Level, Sample, quoted
from swin_dense.errors import UserError

VALIDATION_SHARE = 0.2


def read_folder(
    root: str | Path,
    *,
    splits: Sequence[str] = ('train', 'val'),
    held_out: Collection[str] | None = None,
    **options: Any,
) -> DatasetSpec:
    """Read and check a folder. `options` are the fields of `Options`; `splits=('val',)` is enough for testing.

    `held_out` is an earlier result's `held_out`. It takes the place of a newly drawn split, unless the folder has none
    of those images.

    A folder that cannot be understood raises UserError. Every other problem is among the result's findings.
    """
    known = [field.name for field in fields(Options)]
    if unknown := sorted(set(options) - set(known)):
        raise UserError(f'Unknown data options {quoted(unknown)}. The options are {quoted(known)}.')
    root = Path(root).expanduser().resolve()
    if not root.is_dir():
        raise UserError(f'{root} is not a folder. Give the folder that holds the images and their labels.')
    folder = Folder(root, Options(**options), tuple(splits))
    with _without_collection():
        spec = _read_layout(folder)
    if 'val' not in spec.splits and not (held_out and _restore_split(folder, spec, set(held_out))):
        _make_split(folder, spec)
    spec.splits = {split: spec.splits.get(split, []) for split in splits}
    _check_splits(folder, spec)
    spec.findings = folder.findings()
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


def _read_layout(folder: Folder) -> DatasetSpec:
    task = folder.options.task
    mask_files = pairs.find_masks(folder) if task in (None, 'semantic') else []
    if task != 'semantic':
        for find, read in ((coco.find_annotations, coco.read_coco), (yolo.find_descriptions, yolo.read_yolo)):
            if files := find(folder):
                if mask_files:
                    raise UserError(
                        f'{folder.root} has both objects ({files[0]}) and masks ({mask_files[0]}). '
                        'Choose with --task boxes, --task instances or --task semantic.'
                    )
                return read(folder, files)
    if mask_files:
        return masks.read_masks(folder, mask_files)
    expected = []
    if task != 'semantic':
        expected += ['COCO JSON (annotations/instances_train.json)', 'YOLO labels with a data.yaml']
    if task in (None, 'semantic'):
        expected += ['a mask for each image (images/NAME.jpg and masks/NAME.png)']
    other = {'semantic': 'objects, use cascade', 'detection': 'label maps, use upernet'}.get(task or '')
    hint = f' If it is labelled with {other}_swin_t_lite or a config like it.' if other else ''
    raise UserError(f'Found no labels in {folder.root}. Expected {", or ".join(expected)}.{hint}')


def _restore_split(folder: Folder, spec: DatasetSpec, held_out: set[str]) -> bool:
    paths = spec.relative_paths('train')
    missing = sorted(held_out.difference(paths))
    if len(missing) == len(held_out):
        return False
    samples, spec.splits, spec.made_split = spec.splits['train'], {'train': [], 'val': []}, True
    for sample, path in zip(samples, paths, strict=True):
        spec.splits['val' if path in held_out else 'train'].append(sample)
    folder.report(
        'note', '', f'no validation split: the {len(spec.splits["val"])} images that the run held out are used.'
    )
    if missing:
        folder.report('warning', missing[0], f'was held out by the run, but is gone ({len(missing)} such images).')
    return True


def _make_split(folder: Folder, spec: DatasetSpec) -> None:
    """Hold out images by a hash of their relative paths, which no library version, file order or location changes."""

    def source(sample: Sample) -> bytes:
        # Roboflow's augmented copies of one photograph, NAME.rf.HASH.jpg, must stay on one side.
        name = sample.path.as_posix().removeprefix(folder.root.as_posix()).partition('.rf.')[0]
        return hashlib.sha256(os.fsencode(name)).digest()

    samples = spec.splits['train']
    with_objects = {source(sample) for sample in samples if sample.instances}
    held_out: set[bytes] = set()
    # Drawn apart, so that both splits have objects even where most images have none.
    for sources in (with_objects, {source(sample) for sample in samples} - with_objects):
        if len(sources) > 1:
            held_out.update(sorted(sources)[: max(1, round(len(sources) * VALIDATION_SHARE))])
    spec.splits = {'train': [], 'val': []}
    for sample in samples:
        spec.splits['val' if source(sample) in held_out else 'train'].append(sample)
    spec.made_split = True
    message = f'no validation split: {len(spec.splits["val"])} of {len(samples)} images are held out, always the same.'
    advice = (
        'Give video frames a split of your own.' if 'train' in folder.splits else '--val-split all scores them all.'
    )
    folder.report('note', '', f'{message} {advice}')


def _check_splits(folder: Folder, spec: DatasetSpec) -> None:
    if any(finding.level == 'error' for finding in folder.findings()):
        return  # what follows would only repeat their consequences
    for split, samples in spec.splits.items():
        if not samples:
            folder.report('error', '', f'the {split} split has no images. Add some, in a folder or file named {split}.')
        elif spec.task != 'semantic':
            used = {item.label for sample in samples for item in sample.instances if not item.crowd}
            absent = [name for label, name in enumerate(spec.classes) if label not in used]
            if not used:
                folder.report('error', '', f'the {split} split has no objects. Check that its labels were exported.')
            elif absent:
                level: Level = 'warning' if split == 'train' else 'note'
                folder.report(level, '', f'the {split} split has no objects of {quoted(absent)}.')
    training = {str(sample.path) for sample in spec.splits.get('train', [])}
    shared = [sample.path for sample in spec.splits.get('val', []) if str(sample.path) in training]
    if shared:
        folder.report(
            'warning', shared[0], f'is in both splits ({len(shared)} such images), so scores will be too high.'
        )
