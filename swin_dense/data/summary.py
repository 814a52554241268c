"""What `check-data` says of a data set: its statistics, what would spoil a result, and samples that show it."""

import random
from dataclasses import asdict
from typing import Any

from swin_dense.data.copies import report_look_alikes
from swin_dense.data.findings import by_level
from swin_dense.data.folder import Folder
from swin_dense.data.spec import DatasetSpec, Sample, quoted
from swin_dense.data.statistics import split_statistics

# A class is rare below these shares of the commonest class's objects or pixels.
RARE = {'objects': 1 / 20, 'pixels': 1 / 100}
TINY = 1 / 64  # of the long side: 8 pixels in an image scaled to 512, which is two of Swin's patches


def summarise(spec: DatasetSpec, compare_all: bool = False) -> dict[str, Any]:
    """The task, classes, statistics and findings, as plain JSON values. This makes the checks that training omits."""
    splits = {split: split_statistics(spec, split) for split in spec.splits}
    folder = Folder(spec.root)
    if splits.keys() >= {'train', 'val'} and not any(finding.level == 'error' for finding in spec.findings):
        report_look_alikes(folder, spec, compare_all)
        _report_sizes(folder, splits['train'], splits['val'])
        _report_balance(folder, splits['train'], 'pixels' if spec.task == 'semantic' else 'objects')
    return {
        'root': str(spec.root),
        'layout': spec.layout,
        'task': spec.task,
        'classes': spec.classes,
        'splits': splits,
        'made_split': spec.made_split,
        'validation_copies': len(spec.copies),
        'findings': [asdict(finding) for finding in by_level(spec.findings + folder.findings.as_list())],
    }


def _report_sizes(folder: Folder, train: dict[str, Any], val: dict[str, Any]) -> None:
    sides, val_side = train['image_sizes']['long_side'], val['image_sizes']['long_side']['median']
    if not sides['min'] / 2 < val_side < sides['max'] * 2:
        message = f'validation images are about {val_side:.0f} pixels long, and training images {sides["median"]:.0f}.'
        folder.report('warning', '', f'{message} Check that both were exported alike.')
    shares = train.get('object_sizes', {}).get('share_of_long_side')
    if shares and shares['median'] < TINY:
        message = (
            f'half of the objects span under {shares["median"]:.1%} of their image, so scaling it down hides them.'
        )
        folder.report('warning', '', f'{message} Train with a larger --image-size, or cut the images into tiles.')


def _report_balance(folder: Folder, train: dict[str, Any], unit: str) -> None:
    counts = train[f'{unit}_per_class']
    commonest = max(counts, key=counts.get)
    if rare := [name for name, count in counts.items() if 0 < count < counts[commonest] * RARE[unit]]:
        message = f'the classes are unbalanced: {commonest!r} has over {1 / RARE[unit]:.0f} times the {unit} of'
        folder.report('note', '', f'{message} {quoted(rare)}. Expect lower scores for those, and label more of them.')


def pick_samples(samples: list[Sample], count: int) -> list[Sample]:
    """A repeatable random choice that favours images with a class not yet shown."""
    shown: set[int] = set()
    novel, others = [], []
    for sample in random.Random(0).sample(samples, min(len(samples), 50 * count)):
        labels = {item.label for item in sample.instances} | set(sample.mask_labels)
        if labels - shown:
            novel.append(sample)
        else:
            others.append(sample)
        shown |= labels
    return (novel + others)[:count]
