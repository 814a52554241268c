"""What to tell the user when a model never found some classes: which, the evidence, and what to try."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from swin_dense.report.content import Advice

NEXT_TO_NOTHING = 2  # of AP or IoU, from 0 to 100

_FEW_IMAGES = 10
# In pixels of the model's input, whose finest features lie 4 apart: an object's side, and a region's thickness.
SMALL_OBJECT, THIN_REGION = 16, 6
_RARE_SHARE = 0.02
_SHORT_RUN = 1000  # steps
_CLASSES_SHOWN = 10


@dataclass
class Miss:
    """A class that has ground truth, and a score of next to nothing. What is not known stays None."""

    name: str
    outcome: str  # its score, and what was predicted in its place
    size: float | None = None  # its usual size as the model sees it
    least_size: float = 0  # that a model can be expected to find
    share: float | None = None  # of the labelled pixels
    crowd: int = 0  # the most objects in one of its images, among those whose detections were cut off
    training_images: int | None = None

    @property
    def is_tiny(self) -> bool:
        return self.size is not None and self.size < self.least_size

    @property
    def is_scarce(self) -> bool:
        return self.training_images is not None and self.training_images < _FEW_IMAGES

    @property
    def is_rare(self) -> bool:
        return self.share is not None and self.share < _RARE_SHARE


@dataclass
class Training:
    """What is known of how the model was trained."""

    steps: int | None = None
    losses: Sequence[float] = ()
    scores: Sequence[float] = ()  # of each validation, from 0 to 100
    is_balanced: bool = True  # whether its loss makes up for the classes' shares of the pixels
    is_tiled: bool = False  # at full resolution, where a larger input would leave the objects as they are


def advise(misses: Sequence[Miss], classes: int, training: Training) -> Advice | None:
    """`classes` is how many have ground truth."""
    if not misses:
        return None
    findings = list(map(_finding, misses[:_CLASSES_SHOWN]))
    if rest := misses[_CLASSES_SHOWN:]:
        findings.append(f'Also: {", ".join(miss.name for miss in rest)}')
    remedies = _for_the_classes(misses, training) + _for_the_run(training)
    if not remedies or len(misses) == classes:
        remedies.append('Look at the labels with `swin-dense check-data`, and at the worst images in report.html.')
    return Advice(
        f'Never found: {len(misses)} of {classes} {"class" if classes == 1 else "classes"}', findings, remedies
    )


def _finding(miss: Miss) -> str:
    facts = [miss.outcome]
    if miss.is_scarce:
        facts.append(f'in {miss.training_images or "none"} of the training images')
    if miss.is_tiny:
        facts.append(f'about {miss.size:.1f} pixels across as the model sees it')
    if miss.is_rare:
        facts.append(f'{100 * (miss.share or 0):.2g}% of the pixels')
    return f'{miss.name}: {"; ".join(facts)}'


def _for_the_classes(misses: Sequence[Miss], training: Training) -> list[str]:
    remedies = []
    if scarce := [miss for miss in misses if miss.is_scarce]:
        remedies.append(f'Label more training images of {_names(scarce)}: some dozens, if you can.')
    if (tiny := [miss for miss in misses if miss.is_tiny]) and not training.is_tiled:
        zoom = max(1.5, *(miss.least_size / max(miss.size or 0, 0.1) for miss in tiny))
        remedies.append(f'Train with an --image-size about {round(zoom, 1):g} times as large, for {_names(tiny)}.')
    if crowd := max(miss.crowd for miss in misses):
        remedies.append(f'Keep more detections, with --max-detections {2 * crowd}: images hold up to {crowd} objects.')
    if (rare := [miss for miss in misses if miss.is_rare]) and not training.is_balanced:
        remedies.append(
            f'Give {_names(rare)} more weight in the loss: train without a CONFIG, which balances the classes, or set '
            'class_weight in model.decode_head.loss_decode.'
        )
    return remedies


def _for_the_run(training: Training) -> list[str]:
    scores, losses, fifth = training.scores, training.losses, len(training.losses) // 5
    if scores and max(scores) > max(2 * scores[-1], scores[-1] + NEXT_TO_NOTHING):
        return [f'Use best.pth, or train with a lower --lr: the score fell from {max(scores):.1f} to {scores[-1]:.1f}.']
    remedies = []
    if fifth >= 10 and (change := fmean(losses[-fifth:]) / (fmean(losses[:fifth]) or 1)) > 0.9:
        rate, trend = ('lower', 'rose') if change > 1.1 else ('higher', 'hardly fell')
        remedies.append(f'Train with a {rate} --lr, by a factor of 3 to 10: the loss {trend}.')
    if training.steps is not None and training.steps < _SHORT_RUN:
        remedies.append(f'Train for longer, with --minutes: the model is only at step {training.steps}.')
    elif len(scores) > 1 and scores[-1] > 1.05 * max(scores[:-1]):
        remedies.append('Train for longer, with --minutes: the score was still rising.')
    return remedies


def _names(misses: Sequence[Miss]) -> str:
    rest = len(misses) - _CLASSES_SHOWN
    return ', '.join(miss.name for miss in misses[:_CLASSES_SHOWN]) + (f' and {rest} more' if rest > 0 else '')
