"""What a folder of labelled images holds, whatever layout it came in."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

Kind = Literal['boxes', 'instances', 'semantic']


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


@dataclass(frozen=True)
class Finding:
    """Something the user should know about a file. An error stops training."""

    level: Literal['error', 'warning', 'note']
    file: str
    message: str


@dataclass
class DatasetSpec:
    root: Path
    task: Kind
    classes: list[str]
    splits: dict[str, list[Sample]]  # 'train' and 'val'
    category_ids: list[int] = field(default_factory=list)  # each label's id in the validation annotations
    findings: list[Finding] = field(default_factory=list)
