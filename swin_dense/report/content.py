"""What a report says, as plain values. Every part is optional, and an empty part is left off the page."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

# A detector's kinds of error, by their keys in errors.json: a name and a meaning.
CAUSES = {
    'wrong_class': ('wrong classes', 'On an object of another class'),
    'poor_box': ('poor boxes', 'On an object of its class, but with an IoU of only 0.1 to 0.5'),
    'class_and_box': ('class and box', 'On an object of another class, with an IoU of only 0.1 to 0.5'),
    'duplicate': ('duplicates', 'On an object that a surer detection has found'),
    'background': ('background', 'Where nothing is labelled'),
    'miss': ('misses', 'An object with no detection, not even one with a wrong class or a poor box'),
}


@dataclass
class Example:
    """One image, drawn twice. The page scales large pictures down."""

    caption: str
    truth: np.ndarray  # (H, W, 3) RGB
    prediction: np.ndarray


@dataclass
class Confusion:
    """`counts[i, j]` pixels of class i were predicted as class j. A detector's counts objects, with background last."""

    class_names: Sequence[str]
    counts: np.ndarray
    has_background: bool = False


@dataclass
class Suspect:
    """A sure detection that the labels contradict."""

    kind: str  # of the mistake, if the model is right
    image: int  # position among the scored images
    label: int
    score: float
    box: list[float]
    labelled: int | None  # the class of the object that it disputes


@dataclass
class Analysis:
    """A detector's errors, for boxes at IoU 0.5."""

    class_names: Sequence[str]
    threshold: float
    thresholds: np.ndarray
    curves: Mapping[str, np.ndarray]  # precision, recall and F1 at those: a row for each class, and a last for all
    ap_lost: Mapping[str, float]  # by the keys of CAUSES
    ap_lost_by_class: Mapping[str, Mapping[str, float]]  # for the classes that have objects
    suspects: Sequence[Suspect]


@dataclass
class Advice:
    """Which classes the model finds poorly or never, and what to try."""

    summary: str
    findings: Sequence[str]
    remedies: Sequence[str]

    def __str__(self) -> str:
        findings, remedies = (''.join(f'\n  {line}' for line in lines) for lines in (self.findings, self.remedies))
        return f'{self.summary}{findings}' + (remedies and f'\nWhat to try:{remedies}')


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
    advice: Sequence[Advice] = ()
    analysis: Analysis | None = None
    suspects: Sequence[Example] = ()
