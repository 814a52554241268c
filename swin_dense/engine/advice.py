"""Gathering from a run the evidence on its weakest class, and on the classes that it never found."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import replace
from statistics import fmean, median
from typing import Any

from swin_dense.config.tree import sections
from swin_dense.report.advice import Training, advise
from swin_dense.report.content import Advice
from swin_dense.report.scores import percentage

# Losses that score each class as a whole, however few pixels it has.
_BALANCED_LOSSES = ('Balanced', 'Dice', 'Lovasz', 'Tversky')


def advice_for(runner: Any, zooms: Mapping[str, float], steps: int | None) -> list[Advice]:
    """`zooms` has the factor by which images were resized for the model, by path. Other processes saw the rest."""
    metric = runner.metric
    if not (metric and metric.records):
        return []
    is_tiled = bool(runner.cfg.get('tile'))
    zooms = {} if is_tiled else zooms  # The model saw tiles, and not the loader's resized images.
    usual = median(zooms.values() or [1])
    by_path = defaultdict(lambda: usual, zooms)
    misses = metric.misses([by_path[str(sample.path)] for sample in metric.samples])
    if misses and (samples := getattr(getattr(metric.dataset, 'spec', None), 'splits', {}).get('train')):
        labels = (
            sample.mask_labels or {item.label for item in sample.instances if not item.crowd} for sample in samples
        )
        images = Counter(metric.classes[label] for present in labels for label in present)
        for miss in misses:
            miss.training_images = images[miss.name]
    training = Training(steps, is_balanced=_is_balanced(runner.cfg.model.get('decode_head')), is_tiled=is_tiled)
    if 'train' in runner.job.loaders:
        training.losses = [point['loss'] for point in runner.history.training]
        training.scores = list(map(_mean_score, runner.history.evaluations))
    labelled = sum(bool(row.get('objects') or row.get('pixels')) for row in metric.scores.per_class.values())
    weakest, never_found = metric.weakest(), advise(misses, labelled, training)
    if weakest and never_found:  # whose remedies rest on more evidence
        weakest = replace(weakest, remedies=[])
    return [advice for advice in (weakest, never_found) if advice]


def _mean_score(point: Mapping[str, Any]) -> float:
    return fmean([percentage(name, value) or 0 for name, value in point.items() if name != 'step'] or [0])


def _is_balanced(head: Any) -> bool:
    return any(
        part.get('class_weight') or any(word in str(part.get('type')) for word in _BALANCED_LOSSES)
        for part in sections(head)
    )
