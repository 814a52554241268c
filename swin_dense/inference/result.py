"""What a model found in one image."""

import io
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from swin_dense.errors import UserError
from swin_dense.files import write_atomically
from swin_dense.report.draw import draw_instances, draw_label_map
from swin_dense.rle import Rle, decode_crop

JPEG_QUALITY = 92
SCORE_THRESHOLD = 0.3  # for a model that has none of its own
_NOTEBOOK_SIDE = 960


@dataclass(kw_only=True, repr=False, eq=False)
class Result:
    """Objects from a detector, or a label map from a segmenter, in the pixels of the upright image."""

    class_names: Sequence[str]
    image: np.ndarray | None = None  # (H, W, 3) RGB
    boxes: np.ndarray = field(default_factory=lambda: np.zeros((0, 4), np.float32))  # (N, 4): x1, y1, x2, y2
    scores: np.ndarray = field(default_factory=lambda: np.zeros(0, np.float32))
    labels: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))  # positions in class_names
    rles: list[Rle] | None = None  # one COCO run-length mask per object; None without a mask head
    label_map: np.ndarray | None = None  # (H, W) positions in class_names
    source: Any = None  # the path of the image or video; None for an image from memory
    frame: int | None = None  # in a video, from 0
    seconds: float | None = None  # from the video's first frame
    score_threshold: float = SCORE_THRESHOLD  # the lowest score that is drawn
    capped: bool = False  # whether the cap on detections may have cost objects above that score
    uncertainty: float = 0.0  # how unsure the model is of the image, from 0 to 1

    def __len__(self) -> int:
        """The number of objects."""
        return len(self.boxes)

    def __bool__(self) -> bool:
        return len(self) > 0 or self.label_map is not None

    @property
    def masks(self) -> np.ndarray | None:
        """(N, H, W) booleans, decoded at each access; None without a mask head."""
        if self.rles is None:
            return None
        size = self.rles[0]['size'] if self.rles else (0, 0) if self.image is None else self.image.shape[:2]
        masks = np.zeros((len(self.rles), *size), bool)
        for mask, (crop, x, y) in zip(masks, map(decode_crop, self.rles), strict=True):
            mask[y : y + crop.shape[0], x : x + crop.shape[1]] = crop
        return masks

    def above(self, threshold: float | None = None) -> 'Result':
        """The same result with only the objects that score at least `threshold`, by default `score_threshold`."""
        threshold = self.score_threshold if threshold is None else threshold
        return replace(self.take(np.flatnonzero(self.scores >= threshold)), score_threshold=threshold)

    def take(self, keep: np.ndarray) -> 'Result':
        """The same result with only the objects at the positions `keep`, or where it is true."""
        keep = np.arange(len(self))[keep]
        rles = None if self.rles is None else [self.rles[index] for index in keep]
        return replace(self, boxes=self.boxes[keep], scores=self.scores[keep], labels=self.labels[keep], rles=rles)

    def draw(self, score_threshold: float | None = None) -> np.ndarray:
        """The result painted over a copy of the image, as an RGB array."""
        if self.image is None:
            raise UserError('This result has no image to draw on. Set result.image to an RGB array first.')
        if self.label_map is not None:
            return draw_label_map(self.image, self.label_map, self.class_names)
        shown = self.above(score_threshold)
        return draw_instances(self.image, shown.boxes, shown.labels, self.class_names, shown.scores, shown.rles)

    def save(self, path: str | PathLike[str], score_threshold: float | None = None) -> None:
        """Write the picture that `draw` makes, in the format that the suffix names."""
        save_picture(Path(path), self.draw(score_threshold))

    def to_coco(self, image_id: int, category_ids: Sequence[int] | None = None) -> list[dict[str, Any]]:
        """The objects as entries of a COCO results file. Without `category_ids`, classes are numbered from 1."""
        ids: list[int] = [] if category_ids is None else np.asarray(category_ids).tolist()
        entries = []
        for index, (x1, y1, x2, y2) in enumerate(self.boxes.tolist()):
            label = int(self.labels[index])
            entry = {
                'image_id': image_id,
                'category_id': ids[label] if ids else label + 1,
                'bbox': [round(value, 3) for value in (x1, y1, x2 - x1, y2 - y1)],
                'score': round(float(self.scores[index]), 6),
            }
            entries.append(entry if self.rles is None else entry | {'segmentation': self.rles[index]})
        return entries

    def _repr_png_(self) -> bytes | None:
        """What a notebook shows. Without an image, it falls back on the text."""
        if self.image is None:
            return None
        picture, file = Image.fromarray(self.draw()), io.BytesIO()
        picture.thumbnail((_NOTEBOOK_SIDE, _NOTEBOOK_SIDE))
        picture.save(file, 'PNG', compress_level=3)
        return file.getvalue()

    def __repr__(self) -> str:
        if self.label_map is not None:
            height, width = self.label_map.shape
            return f'Result(label map of {width}x{height}, {len(self.class_names)} classes)'
        labels, counts = np.unique(self.labels, return_counts=True)
        found = [f'{counts[index]} {self.class_names[labels[index]]}' for index in np.argsort(-counts, kind='stable')]
        summary = ', '.join(found[:5] + ['...'] * (len(found) > 5)) or 'none'
        return f'Result({"boxes" if self.rles is None else "boxes and masks"}: {summary})'


def save_picture(path: Path, picture: np.ndarray | Image.Image) -> None:
    """Write an RGB array or a Pillow image, in the format that the suffix names."""
    kind = Image.registered_extensions().get(path.suffix.lower())
    if kind not in Image.SAVE:
        raise UserError(f'Cannot write a picture as {path}. End the name in .jpg or .png.')
    with write_atomically(path) as file:
        (Image.fromarray(picture) if isinstance(picture, np.ndarray) else picture).save(
            file, kind, quality=JPEG_QUALITY
        )
