"""Making a validation split for a folder that has none, and taking back one that was made earlier."""

import hashlib
import os
from collections.abc import Collection

from swin_dense.data.copies import same_bytes
from swin_dense.data.folder import Folder
from swin_dense.data.spec import DatasetSpec, Sample

VALIDATION_SHARE = 0.2


def hold_out(folder: Folder, spec: DatasetSpec, stored: Collection[str] = ()) -> None:
    """Move some of the 'train' samples to 'val'. Stored paths of which none is here belong to another data set."""
    samples, paths, stored = spec.splits['train'], spec.relative_paths('train'), set(stored)
    chosen = [path in stored for path in paths]
    if any(chosen):
        folder.report('note', '', f'no validation split: the {sum(chosen)} images that the run held out are used.')
        for path in sorted(stored.difference(paths)):
            folder.report('warning', path, 'was held out by the run, but is gone.', 'missing validation images')
    else:
        chosen = _with_copies(samples, _draw(folder, samples))
        message = f'no validation split: {sum(chosen)} of {len(samples)} images are held out, always the same.'
        training = 'train' in folder.splits
        advice = 'Give video frames a split of your own.' if training else '--val-split all scores them all.'
        folder.report('note', '', f'{message} {advice}')
    spec.splits, spec.made_split = {'train': [], 'val': []}, True
    for sample, held in zip(samples, chosen, strict=True):
        spec.splits['val' if held else 'train'].append(sample)


def _with_copies(samples: list[Sample], chosen: list[bool]) -> list[bool]:
    """A copy of a validation image must not be trained on, unless that would leave nothing to train on."""
    sides = ([sample.path for sample, held in zip(samples, chosen, strict=True) if held == side] for side in (0, 1))
    copies = {path for originals, _ in same_bytes(*sides) for path in originals}
    wider = [held or sample.path in copies for sample, held in zip(samples, chosen, strict=True)]
    return chosen if all(wider) else wider


def _draw(folder: Folder, samples: list[Sample]) -> list[bool]:
    """Choose by a hash of the relative paths, which no library version, file order or location changes."""
    # Roboflow's augmented copies of one photograph, NAME.rf.HASH.jpg, must stay on one side.
    paths = ((sample.source or sample.path).as_posix() for sample in samples)
    names = [path.removeprefix(folder.root.as_posix()).partition('.rf.')[0] for path in paths]
    sources = [hashlib.sha256(os.fsencode(name)).digest() for name in names]
    # Objects that cleaning has left out still count, so that the choice rests on the files and not on our rules.
    labelled = [bool(sample.instances) or sample.path in folder.with_empty_objects for sample in samples]
    with_objects = {source for source, has_objects in zip(sources, labelled, strict=True) if has_objects}
    held_out: set[bytes] = set()
    # Drawn apart, so that both splits have objects even where most images have none.
    for group in (with_objects, set(sources) - with_objects):
        if len(group) > 1:
            held_out.update(sorted(group)[: max(1, round(len(group) * VALIDATION_SHARE))])
    return [source in held_out for source in sources]
