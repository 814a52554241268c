"""How unsure a model is of an image, from 0 to 1. Correcting the unsure ones teaches it most."""

import math

import numpy as np

_OBJECTS = 5  # Only the most doubtful count, so that neither many sure objects nor many faint ones outweigh them.
_POINTS = 400


def of_scores(scores: np.ndarray, threshold: float) -> float:
    """An object's doubt is 1 at the threshold, where it may as well be right as wrong, and 0 at a score of 0 or 1."""
    doubts = np.interp(scores, [0, min(max(threshold, 0.01), 0.99), 1], [0, 1, 0])
    return float(np.sort(doubts)[-_OBJECTS:].sum() / _OBJECTS)


def sampling_step(height: int, width: int) -> int:
    """Every so many rows and columns of logits are enough for `of_logits`."""
    return max(1, math.isqrt(height * width // _POINTS))


def of_logits(logits: np.ndarray) -> float:
    """From (classes, h, w): one less the mean lead of the likeliest class's probability over the next."""
    if len(logits) == 1:  # a sigmoid
        logits = np.concatenate([logits, np.zeros_like(logits)])
    odds = np.exp(logits - logits.max(0))
    return float(1 - ((1 - np.partition(odds, -2, axis=0)[-2]) / odds.sum(0)).mean())
