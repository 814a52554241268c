"""What went wrong: TIDE's kinds of error (Bolya et al., 2020), the confusion of classes, and doubtful labels."""

import numpy as np
from hotcoco.metrics import average_precision

from swin_dense.det.matching import BACKGROUND_IOU, MATCH_IOU, Matches
from swin_dense.report.content import Suspect

_SAME_THING = 0.3  # the IoU from which a detection and a label are taken to be about one object
_MOST_SUSPECTS = 200


class Errors:
    """The reason why each detection that found nothing failed, whatever its score."""

    def __init__(self, matches: Matches) -> None:
        self.matches, failed = matches, ~matches.hit
        self.own, self.own_iou = matches.same_class.closest(len(failed))
        self.other, self.other_iou = matches.other_class.closest(len(failed))
        tests = {
            'poor_box': (self.own >= 0) & (self.own_iou <= MATCH_IOU),
            'wrong_class': self.other_iou >= MATCH_IOU,
            'duplicate': self.own >= 0,
            'background': self.other_iou <= BACKGROUND_IOU,
            'class_and_box': ~matches.hit,
        }
        self.kinds: dict[str, np.ndarray] = {}
        for kind, test in tests.items():  # The first that applies.
            self.kinds[kind] = failed & test
            failed &= ~self.kinds[kind]
        self.meant = np.where(self.kinds['poor_box'], self.own, self.other)  # the object of a near miss

    def ap_lost(self) -> dict[str, np.ndarray]:
        """By how much each class's AP at IoU 0.5 would rise without one kind of error. NaN if it has no objects."""
        matches = self.matches
        unfound = matches.missed(matches.hit)
        # Of the near misses on an object that was not found, the surest becomes a hit. Other errors are dropped.
        near = self._surest_near_misses(True, unfound)
        unfound[self.meant[near]] = False

        members = matches.by_class(matches.counted)
        hits, mended = [matches.hit[index] for index in members], {}
        for kind, wrong in self.kinds.items():
            fixed = near[wrong[near]]
            labels, hit, kept = matches.labels.copy(), matches.hit.copy(), matches.counted & ~wrong
            labels[fixed], hit[fixed], kept[fixed] = matches.object_labels[self.meant[fixed]], True, True
            mended[kind] = _ap([hit[index] for index in matches.by_class(kept, labels)], matches.objects)
        missed = np.bincount(matches.object_labels[unfound], minlength=matches.classes)
        # Where every object of a class was missed, all of its AP was lost that way.
        mended['miss'] = np.nan_to_num(_ap(hits, matches.objects - missed), nan=1)
        base = _ap(hits, matches.objects)
        return {kind: np.maximum(values - base, 0) for kind, values in mended.items()}

    def suspects(self, threshold: float) -> list[Suspect]:
        """The surest detections that the labels contradict, where the model has no other answer that agrees."""
        matches, kept = self.matches, self.matches.kept(threshold)
        false = kept & ~matches.hit
        near = self._surest_near_misses(false, matches.missed(kept))
        alone = np.flatnonzero(false & (np.maximum(self.own_iou, self.other_iou) < _SAME_THING))
        suspects = []
        for index in np.union1d(near, alone[:_MOST_SUSPECTS])[:_MOST_SUSPECTS]:
            kind, labelled = 'missing label', None
            if index in near:
                kind = 'poor box' if self.kinds['poor_box'][index] else 'wrong class'
                labelled = int(matches.object_labels[self.meant[index]])
            image, label, score = int(matches.images[index]), int(matches.labels[index]), float(matches.scores[index])
            suspects.append(Suspect(kind, image, label, score, matches.box(index).tolist(), labelled))
        return suspects

    def _surest_near_misses(self, detections: np.ndarray | bool, objects: np.ndarray) -> np.ndarray:
        """For each of the `objects`, the first of the `detections` that has it with a poor box or a wrong class."""
        near = np.flatnonzero(detections & (self.kinds['poor_box'] | self.kinds['wrong_class']))
        near = near[objects[self.meant[near]]]
        return near[np.unique(self.meant[near], return_index=True)[1]]


def confusion(matches: Matches, threshold: float) -> np.ndarray:
    """Objects by true and by predicted class, with the background last. Each object and detection counts once.

    The diagonal holds the hits. The detections that are left then take, in turn, the objects that are left.
    """
    kept, pairs, size = matches.kept(threshold), matches.other_class, matches.classes + 1
    missed = matches.missed(kept)
    pairs = pairs.where((kept & ~matches.hit)[pairs.detection] & missed[pairs.object] & (pairs.iou >= MATCH_IOU))
    taken = np.maximum(matches.matched, pairs.assign(len(kept), len(missed)))[kept]
    missed[taken[taken >= 0]] = False
    true = np.append(matches.object_labels, matches.classes)  # so that -1 is the background
    cells = [true[taken] * size + matches.labels[kept], matches.object_labels[missed] * size + matches.classes]
    return np.bincount(np.concatenate(cells), minlength=size * size).reshape(size, size)


def _ap(hits: list[np.ndarray], objects: np.ndarray) -> np.ndarray:
    """COCO's AP for each class, from whether each of its detections was a hit, surest first."""
    return np.array(
        [
            average_precision(-np.arange(len(hit), dtype=float), hit, count) if count else np.nan
            for hit, count in zip(hits, objects.tolist(), strict=True)
        ]
    )
