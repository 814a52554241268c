"""Counting what a data set holds, and choosing samples that show it."""

import random
from collections import Counter
from dataclasses import asdict
from typing import Any

from swin_dense.data.spec import DatasetSpec, Sample


def summarise(spec: DatasetSpec) -> dict[str, Any]:
    """The task, classes, counts and findings, as plain JSON values."""
    splits: dict[str, dict[str, Any]] = {}
    for name, samples in spec.splits.items():
        splits[name] = {'images': len(samples)}
        if spec.task == 'semantic':
            counts = Counter(label for sample in samples for label in sample.mask_labels)
            key = 'images_per_class'
        else:
            counts = Counter(item.label for sample in samples for item in sample.instances)
            key = 'objects_per_class'
            splits[name] |= {
                'objects': counts.total(),
                'images_without_objects': sum(not sample.instances for sample in samples),
                'most_objects_in_an_image': max((len(sample.instances) for sample in samples), default=0),
            }
        splits[name][key] = {title: counts[label] for label, title in enumerate(spec.classes)}
    return {
        'root': str(spec.root),
        'layout': spec.layout,
        'task': spec.task,
        'classes': spec.classes,
        'splits': splits,
        'made_split': spec.made_split,
        'findings': [asdict(finding) for finding in spec.findings],
    }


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
