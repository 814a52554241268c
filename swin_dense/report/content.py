"""What a report says, as plain values. Every part is optional, and an empty part is left off the page."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np


@dataclass
class Example:
    """One image, drawn twice. The page scales large pictures down."""

    caption: str
    truth: np.ndarray  # (H, W, 3) RGB
    prediction: np.ndarray


@dataclass
class Confusion:
    """`counts[i, j]` pixels of class i were predicted as class j."""

    class_names: Sequence[str]
    counts: np.ndarray


@dataclass
class Advice:
    """Which classes the model never found, and what to try."""

    summary: str
    findings: Sequence[str]
    remedies: Sequence[str]

    def __str__(self) -> str:
        findings, remedies = (''.join(f'\n  {line}' for line in lines) for lines in (self.findings, self.remedies))
        return f'{self.summary}{findings}\nWhat to try:{remedies}'


@dataclass
class Report:
    """A score that is None or NaN is shown as not available."""

    title: str
    settings: Mapping[str, object] = field(default_factory=dict)
    metrics: Mapping[str, float | None] = field(default_factory=dict)  # as in metrics.json
    training: Sequence[Mapping[str, float]] = ()  # 'step', 'lr', 'loss', and terms with 'loss' in their names
    evaluations: Sequence[Mapping[str, float | None]] = ()  # 'step' and scores
    per_class: Mapping[str, Mapping[str, float | None]] = field(default_factory=dict)  # name -> column -> value
    precision_recall: Mapping[str, Sequence[float]] = field(default_factory=dict)  # name -> 101 precisions at IoU 0.5
    confusion: Confusion | None = None
    worst: Sequence[Example] = ()
    advice: Advice | None = None
