"""A detector's threshold and errors, as figures and as words."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from swin_dense.det.errors import Errors, confusion
from swin_dense.det.matching import Matches
from swin_dense.det.threshold import THRESHOLDS, best_cut, best_threshold, curves, rates
from swin_dense.engine.metric import Scores, number
from swin_dense.report.content import CAUSES, Advice, Analysis, Confusion
from swin_dense.report.scores import as_text

_LOOSE = 'loose_box'  # not one of TIDE's: what the stricter IoUs cost
_REMEDIES = {
    'wrong_class': 'Check that these classes are labelled consistently, and label more of those that are confused.',
    'poor_box': 'Train with a larger --image-size or for longer, and check that the labelled boxes are tight.',
    'duplicate': "Look for neighbours that have one label between them, or lower the iou_threshold of the model's nms.",
    'background': 'Look for objects without a label, under "Doubtful labels" in report.html. If these detections are '
    'really wrong, add training images with such backgrounds.',
    'miss': 'Label more of it, or train with a larger --image-size if it is small. In crowded images, raise '
    '--max-detections.',
}
_REMEDIES |= {'class_and_box': _REMEDIES['wrong_class'], _LOOSE: _REMEDIES['poor_box']}
_NOTABLE = 0.005  # of AP
_WORTH_A_THRESHOLD = 0.05  # of F1


def analyse(scores: Scores, matches: Matches, names: Sequence[str]) -> None:
    """Add to `scores` what holds at the best threshold, and the errors."""
    threshold, errors = best_threshold(matches), Errors(matches)
    counts = confusion(matches, threshold)
    hits, detections = counts.diagonal()[:-1], counts.sum(0)[:-1]
    overall = rates(hits.sum(), detections.sum(), matches.objects.sum())
    scores.metrics |= {'score_threshold': threshold} | {key: number(value) for key, value in overall.items()}
    columns = rates(hits, detections, matches.objects)
    for label, index in enumerate(matches.by_class(matches.counted)):
        row = scores.per_class[names[label]]
        row |= {key: number(values[label]) for key, values in columns.items()}
        row['best_threshold'] = best_cut(matches.scores[index], matches.hit[index], matches.objects[label])
    lost = errors.ap_lost()
    by_class = {
        names[i]: {kind: float(lost[kind][i]) for kind in CAUSES} for i in np.flatnonzero(matches.objects).tolist()
    }
    mean = {kind: float(np.nanmean(lost[kind])) for kind in CAUSES if by_class}
    scores.confusion = Confusion(names, counts, has_background=True)
    scores.analysis = Analysis(
        names, threshold, THRESHOLDS, curves(matches), mean, by_class, errors.suspects(threshold)
    )


def image_rows(matches: Matches, threshold: float, names: Sequence[str]) -> list[dict[str, Any]]:
    """What was found, missed and falsely detected in each image."""
    kept = matches.kept(threshold)
    groups = {
        'objects': matches.object_images[~matches.crowd],
        'detections': matches.images[kept],
        'found': matches.images[kept & matches.hit],
        'missed': matches.object_images[missed := matches.missed(kept)],
        'false': matches.images[false := kept & ~matches.hit],
    }
    counts = {key: np.bincount(images, minlength=matches.image_count) for key, images in groups.items()}
    columns: dict[str, list] = {key: values.tolist() for key, values in counts.items()}
    for key, values in rates(counts['found'], counts['detections'], counts['objects']).items():
        columns[key] = list(map(number, values))
    for key, labels in (('missed', matches.object_labels[missed]), ('false', matches.labels[false])):
        listed: list[list[str]] = [[] for _ in range(matches.image_count)]
        for cell in np.unique(groups[key] * len(names) + labels).tolist():
            listed[cell // len(names)].append(names[cell % len(names)])
        columns[f'{key}_classes'] = list(map(', '.join, listed))
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def weakest_class(scores: Scores) -> Advice | None:
    """The class with the lowest box AP, and where its AP went."""
    assert scores.analysis and scores.confusion
    kind = 'bbox' if 'bbox_mAP' in scores.metrics else 'segm'
    rows: Mapping[str, Any] = scores.per_class
    labelled = scores.analysis.ap_lost_by_class
    name = min(labelled, key=lambda name: (rows[name][f'{kind}_AP'], -rows[name]['objects']), default=None)
    if name is None or (ap := rows[name][f'{kind}_AP']) > 1 - _NOTABLE:
        return None
    lost, loose = labelled[name], rows[name][f'{kind}_AP50'] - ap
    findings = [f'At the threshold {scores.analysis.threshold:g}: {_outcomes(scores.confusion, name)}.']
    own_best = np.nanmax(scores.analysis.curves['F1'][list(rows).index(name)])
    if own_best > rows[name]['F1'] + _WORTH_A_THRESHOLD:
        findings.append(
            f'At its own best threshold, {rows[name]["best_threshold"]:g}, its F1 would be about {100 * own_best:.0f}, '
            f'not {100 * rows[name]["F1"]:.0f}.'
        )
    ranked = [cause for cause in sorted(lost, key=lambda cause: -lost[cause]) if lost[cause] >= _NOTABLE]
    if ranked:
        findings.append(f'AP lost at IoU 0.5: {", ".join(f"{100 * lost[c]:.1f} to {CAUSES[c][0]}" for c in ranked)}.')
    costs = {cause: lost[cause] for cause in ranked}
    if loose >= _NOTABLE:
        findings.append(f'The stricter IoUs cost {100 * loose:.1f} more: what it finds is not outlined as labelled.')
        costs[_LOOSE] = loose
    remedies = dict.fromkeys(_REMEDIES[cause] for cause in sorted(costs, key=lambda cause: -costs[cause])[:2])
    figures = f'AP {as_text("AP", ap)}, and {as_text("AP", ap + loose)} at IoU 0.5'
    return Advice(f'Weakest class: {name} ({"box" if kind == "bbox" else "mask"} {figures})', findings, list(remedies))


def _outcomes(confusion: Confusion, name: str) -> str:
    label = list(confusion.class_names).index(name)
    row, column = confusion.counts[label], confusion.counts[:, label]

    def most_confused(line: np.ndarray, words: str) -> str:
        others = np.where(np.arange(len(line)) == label, 0, line)[:-1]
        return f', {others.max()} {words} {confusion.class_names[int(others.argmax())]}' if others.any() else ''

    return (
        f'{row[label]} of {row.sum()} found{most_confused(row, "taken for")}; '
        f'{column.sum() - column[label]} of {column.sum()} detections false{most_confused(column, "of them on")}'
    )
