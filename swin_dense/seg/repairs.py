"""Repairs to mmseg 1.2.2."""

from importlib import import_module
from typing import Any

from mmseg.models.losses import cross_entropy as stock_cross_entropy
from torch import Tensor


def cross_entropy(
    logits: Tensor, labels: Tensor, weight: Tensor | None = None, ignore_index: int = -100, **options: Any
) -> Tensor:
    """mmseg's, which looks up a class weight for ignored pixels too, and fails. They count for nothing here."""
    weights = options.get('class_weight')
    if weights is not None and options.get('avg_factor') is None and options.get('reduction', 'mean') == 'mean':
        options['avg_factor'] = weights[labels[labels != ignore_index]].sum()
    return stock_cross_entropy(logits, labels, weight, ignore_index=ignore_index, **options)


def accuracy(logits: Tensor, labels: Tensor, ignore_index: int = 255) -> Tensor:
    """mmseg's share of right pixels, in percent. It picks the labelled ones out, for which the host must wait twice."""
    labelled = labels != ignore_index
    return 100 * ((logits.max(1).indices == labels) & labelled).sum() / labelled.sum().clamp(min=1)


import_module('mmseg.models.decode_heads.decode_head').accuracy = accuracy  # type: ignore[attr-defined]
import_module('mmseg.models.losses.cross_entropy_loss').cross_entropy = cross_entropy  # type: ignore[attr-defined]
