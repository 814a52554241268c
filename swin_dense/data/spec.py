"""What a folder of labelled images holds, whatever layout it came in."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import msgspec

from swin_dense.errors import UserError

if TYPE_CHECKING:
    from swin_dense.data.label_mapping import LabelMapping

Kind = Literal['boxes', 'instances', 'semantic']
Level = Literal['error', 'warning', 'note']


def ignore_index(num_classes: int) -> int:
    """The label of pixels that count in neither loss nor score. Label maps are uint8 for 255 and uint16 otherwise."""
    return 255 if num_classes <= 255 else 65535


@dataclass(slots=True)
class Instance:
    """One object, in the pixels of the upright image."""

    label: int  # position in DatasetSpec.classes
    box: tuple[float, float, float, float]  # x1, y1, x2, y2
    area: float  # decides COCO's size band
    crowd: bool = False
    segmentation: list[list[float]] | dict[str, Any] | None = None  # polygons, or compressed RLE with text counts


@dataclass(slots=True)
class Sample:
    """One image with its labels."""

    id: int  # unique in its split; the annotation file's own id where that is an integer
    path: Path
    width: int
    height: int
    instances: list[Instance] = field(default_factory=list)
    mask_path: Path | None = None  # the label map; for detection, the COCO-Stuff map if there is one
    mask_labels: tuple[int, ...] = ()  # the labels that occur in a semantic mask
    mask_pixels: tuple[int, ...] = ()  # how many pixels each of them has
    mask_checksum: int = 0  # of a semantic mask's values
    source: Path | None = None  # the label file that the image was unpacked from, which stands for it in a split
    text_id: str | None = None  # the annotation file's own id where that is text

    @property
    def own_id(self) -> int | str:
        return self.id if self.text_id is None else self.text_id


@dataclass(frozen=True)
class Finding:
    """Something the user should know about a file. An error stops training."""

    level: Level
    file: str
    message: str
    places: tuple[str, ...] = ()  # where it stands for several of one kind: each one's file and line

    def __str__(self) -> str:
        return f'{self.file}: {self.message}'


@dataclass
class DatasetSpec:
    root: Path
    task: Kind
    classes: list[str]
    splits: dict[str, list[Sample]]  # 'train' and 'val'
    category_ids: list[int] = field(default_factory=list)  # each label's id in the validation annotations
    findings: list[Finding] = field(default_factory=list)
    layout: str = ''  # the name of its entry in formats.FORMATS
    made_split: bool = False  # the folder has no validation split, so 'val' was drawn from its images
    label_mapping: 'LabelMapping | None' = None  # reads Sample.mask_path when the task is semantic
    copies: set[Path] = field(default_factory=set)  # validation images found to repeat training images
    text_ids: dict[str, str] = field(default_factory=dict)  # by class, the annotations' own ids where they are text

    @property
    def held_out(self) -> list[str] | None:
        """A made split's validation images, which `read_folder` takes back. None if the folder has its own split."""
        return self.relative_paths('val') if self.made_split else None

    def relative_paths(self, split: str) -> list[str]:
        return [relative_path(sample.source or sample.path, self.root) for sample in self.splits[split]]

    def label_digest(self, split: str) -> str:
        """Changes with the classes, and with any image's objects or mask, but not when the folder moves."""
        values = list(self.label_mapping.labels.items()) if self.label_mapping else None
        digest = hashlib.sha256(msgspec.msgpack.encode([self.classes, values]))
        for sample in self.splits[split]:
            digest.update(msgspec.msgpack.encode([sample.instances, sample.mask_checksum]))
        return digest.hexdigest()[:16]

    def raise_on_errors(self, shown: int = 5) -> None:
        errors = [finding for finding in self.findings if finding.level == 'error']
        if errors:
            lines = [f'The data in {self.root} cannot be used:', *(f'  {error}' for error in errors[:shown])]
            if len(errors) > shown:
                lines.append('  `swin-dense check-data` on that folder lists more.')
            raise UserError('\n'.join(lines))

    def with_classes(self, names: Sequence[str]) -> 'DatasetSpec':
        """The same data, labelled by position in a model's class list. Spaces around a name do not count.

        A category that an annotation file lists but never uses need not be among the names.
        """
        position = {name.strip(): label for label, name in enumerate(names)}
        used = {item.label for split in self.splits.values() for sample in split for item in sample.instances}
        needed = [name for label, name in enumerate(self.classes) if label in used or not used]
        unknown = [name for name in needed if name not in position]
        if unknown:
            raise UserError(
                f'{self.root} has classes that the model does not know: {quoted(unknown)}. '
                f'The model has {quoted(names)}. Spell the names alike, or train on this data.'
            )
        labels = [position.get(name, -1) for name in self.classes]
        splits = self.splits
        if labels != list(range(len(labels))):
            splits = {name: [relabel(sample, labels) for sample in samples] for name, samples in splits.items()}
        ids = dict(zip(labels, self.category_ids, strict=False))
        return replace(
            self,
            classes=list(names),
            splits=splits,
            category_ids=fill_ids([ids.get(label) for label in range(len(names))]) if ids else [],
            label_mapping=self.label_mapping.relabel(labels, len(names)) if self.label_mapping else None,
        )


def relative_path(path: Path, root: Path) -> str:
    """With forward slashes, and with '..' for a file outside the root."""
    text, start = path.as_posix(), f'{root.as_posix()}/'
    if text.startswith(start):
        return text[len(start) :]
    return Path(os.path.relpath(path, root)).as_posix() if path.anchor == root.anchor else text


def relabel(sample: Sample, labels: Sequence[int]) -> Sample:
    """A copy of the sample in which label k has become labels[k]."""
    instances = [replace(item, label=labels[item.label]) for item in sample.instances]
    return replace(sample, instances=instances, mask_labels=tuple(labels[label] for label in sample.mask_labels))


def fill_ids(ids: Sequence[object]) -> list[int]:
    """Keep the integer ids, and give the other entries numbers that are not in use."""
    unused = count(max((value for value in ids if isinstance(value, int)), default=0) + 1)
    return [value if isinstance(value, int) else next(unused) for value in ids]


def quoted(names: Sequence[object], shown: int = 10) -> str:
    """The start of a list, for a message."""
    rest = f' and {len(names) - shown} more' if len(names) > shown else ''
    return ', '.join(map(repr, names[:shown])) + rest
