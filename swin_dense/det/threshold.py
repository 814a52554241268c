"""Precision, recall and F1 against the score threshold, and the threshold at which F1 is best."""

from typing import Any

import numpy as np

from swin_dense.det.matching import Matches
from swin_dense.inference.result import SCORE_THRESHOLD

THRESHOLDS = np.arange(101) / 100  # at which the curves are taken


type Counts = np.ndarray | np.integer


def rates(hits: Counts, detections: Counts, objects: Counts) -> dict[str, Any]:
    """Precision is NaN without detections, recall without objects, and F1 without either."""
    with np.errstate(invalid='ignore'):
        return {'precision': hits / detections, 'recall': hits / objects, 'F1': 2 * hits / (detections + objects)}


def curves(matches: Matches) -> dict[str, np.ndarray]:
    """The `rates` at each of THRESHOLDS, with a row for each class and a last one for all objects together."""
    counts = np.zeros((2, matches.classes + 1, len(THRESHOLDS)), int)
    labels, hit, scores = matches.labels[matches.counted], matches.hit[matches.counted], matches.scores[matches.counted]
    ends = np.searchsorted(-scores, (-THRESHOLDS).astype(np.result_type(scores, np.float32)), 'right')
    for column, part in enumerate(map(slice, [*ends[1:], 0], ends)):
        counts[:, :-1, column] = [
            np.bincount(x, minlength=matches.classes) for x in (labels[part][hit[part]], labels[part])
        ]
    counts[:, -1] = counts.sum(1)
    hits, detections = counts[..., ::-1].cumsum(-1)[..., ::-1]
    return rates(hits, detections, np.append(matches.objects, matches.objects.sum())[:, None])


def best_threshold(matches: Matches) -> float:
    """For all objects together. Where nothing is found, no threshold is better than the default."""
    best = best_cut(matches.scores[matches.counted], matches.hit[matches.counted], int(matches.objects.sum()))
    return SCORE_THRESHOLD if best is None else min(best, 1.0)


def best_cut(scores: np.ndarray, hit: np.ndarray, objects: int) -> float | None:
    """The threshold with the best F1, for scores in falling order. Of equals, the highest. None without a hit."""
    if not hit.any():
        return None
    # F1 rises only at a hit, and a threshold cannot part equal scores.
    hits = np.flatnonzero(hit)
    ends = np.searchsorted(-scores, -scores[hits], 'right')
    end = ends[np.argmax(np.searchsorted(hits, ends) / (ends + objects))]
    return _between(float(scores[end]) if end < len(scores) else 0, float(scores[end - 1]), scores.dtype.type)


def _between(low: float, high: float, precision: type) -> float:
    """A short number well inside the gap, so that another runtime's rounding keeps the same objects."""
    middle = (low + high) / 2
    for digits in range(2, 9):
        if abs((value := round(middle, digits)) - middle) <= (high - low) / 4 and precision(value) > low:
            return value
    return high
