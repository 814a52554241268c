"""Pictures of objects and label maps. Images are (H, W, 3) RGB arrays, and none is changed in place."""

import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from swin_dense.report.tags import Colour, Tagger, colour, render_tag, text_size
from swin_dense.rle import Rle, decode_crop

_PAPER = (255, 255, 255)
_GAP = 8
_BAND = 128  # rows of a label map that are coloured at once, which keeps the temporary arrays in the cache
_CLOSE_UP = 220  # pixels a side


def draw_instances(
    image: np.ndarray,
    boxes: ArrayLike,
    labels: ArrayLike,
    class_names: Sequence[str],
    scores: ArrayLike | None = None,
    rles: Sequence[Rle | None] | None = None,
) -> np.ndarray:
    """Draw xyxy boxes, their masks and their names. Colours tell classes apart, or objects if there is one class."""
    picture = image.copy()
    boxes = np.asarray(boxes, float).reshape(-1, 4).round().astype(int)
    labels = np.asarray(labels, int)
    colours = [colour(label if len(class_names) > 1 else index) for index, label in enumerate(labels)]
    tagger = Tagger(picture)
    sides = np.sqrt((boxes[:, 2:] - boxes[:, :2]).clip(0).prod(axis=1))
    # Small objects in a large image get finer lines and letters, which would otherwise bury them.
    sizes = np.clip(sides // 14 * 2, 10, tagger.size).astype(int).tolist()

    for index in np.argsort(-sides, kind='stable'):
        line = max(1 + int(sides[index] > 64), sizes[index] // 8)
        if rles is not None and (rle := rles[index]) is not None:
            _paint_mask(picture, rle, colours[index], line)
        cv2.rectangle(picture, boxes[index, :2].tolist(), (boxes[index, 2:] - 1).tolist(), colours[index], line)

    # Where tags compete for room, the surest object gets it.
    ranks = sides if scores is None else np.asarray(scores, float)
    for index in np.argsort(-ranks, kind='stable'):
        x1, y1, _, y2 = boxes[index]
        text = class_names[labels[index]] + ('' if scores is None else f' {ranks[index]:.2f}')
        spots = [(x1, y1, 0, 1), (x1, y1, 0, 0), (x1, y2, 0, 0), (x1, y2, 0, 1)]
        tagger.write(text, colours[index], spots, sizes[index])
    return picture


def close_up(image: np.ndarray, box: Sequence[float]) -> tuple[np.ndarray, Callable[[ArrayLike], np.ndarray]]:
    """The surroundings of a box at a fixed size, and a function that moves boxes into that picture."""
    start, end, size = np.array(box[:2]), np.array(box[2:]), np.array(image.shape[1::-1])
    sides = np.minimum(int(max(2.5 * max(end - start), 48)), size)
    left, top = corner = np.clip((start + end - sides) / 2, 0, size - sides).astype(int)
    zoom = _CLOSE_UP / sides.max()
    part = Image.fromarray(image[top : top + sides[1], left : left + sides[0]])
    part = part.resize(np.ceil(sides * zoom).astype(int).tolist())
    return np.array(part), lambda boxes: (np.reshape(boxes, (-1, 4)) - np.tile(corner, 2)) * zoom


def _paint_mask(picture: np.ndarray, rle: Rle, paint: Colour, line: int) -> None:
    mask, x, y = decode_crop(rle)
    if not mask.size:
        return
    region = picture[y : y + mask.shape[0], x : x + mask.shape[1]]
    tinted = cv2.convertScaleAbs(region, alpha=0.58)
    cv2.add(tinted, (*(round(0.42 * level) for level in paint), 0), region, mask.view(np.uint8))
    outlines, _ = cv2.findContours(mask.view(np.uint8), cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE, offset=(x, y))
    cv2.drawContours(picture, outlines, -1, paint, max(1, line // 2), cv2.LINE_AA)


def draw_label_map(image: np.ndarray, label_map: np.ndarray, class_names: Sequence[str]) -> np.ndarray:
    """Tint each class and name its regions. Pixels whose label is no class are ignored ones, and are darkened."""
    count = len(class_names)
    palette = np.array([*map(colour, range(count)), (0, 0, 0)], np.uint8)
    picture = np.empty(image.shape, np.uint8)
    line = max(1, text_size(image) // 12)
    for top in range(0, len(image), _BAND):
        rows = slice(top, top + _BAND)
        labels = label_map[rows]
        if labels.dtype == np.uint8:
            paint = cv2.applyColorMap(labels, palette.take(np.arange(256)[:, None], axis=0, mode='clip'))
        else:
            paint = palette.take(labels, axis=0, mode='clip')
        cv2.addWeighted(image[rows], 0.5, paint, 0.5, 0, picture[rows])
        below = label_map[np.minimum(np.arange(len(labels)) + top + line, len(image) - 1)]
        border = labels != below
        border[:, :-line] |= labels[:, :-line] != labels[:, line:]
        cv2.copyTo(paint, border.view(np.uint8), picture[rows])
    _name_regions(Tagger(picture), label_map, class_names)
    return picture


def _name_regions(tagger: Tagger, label_map: np.ndarray, class_names: Sequence[str]) -> None:
    """Write each class's name at the point that lies deepest inside it, or inside another of its regions."""
    step = math.ceil(max(label_map.shape) / 192)
    coarse = label_map[::step, ::step].copy()
    labels, areas = np.unique(coarse, return_counts=True)
    # A speck's name would hide more than it explains. The small classes go first, having the least choice of place.
    for area, label in sorted(zip(areas, labels.tolist(), strict=True)):
        if label >= len(class_names) or area < coarse.size / 1000:
            continue
        tagger.write(class_names[label], colour(label), _deepest(coarse == label, step, 2 * tagger.size))


def _deepest(region: np.ndarray, step: int, apart: int) -> Iterator[tuple[float, ...]]:
    depth = cv2.distanceTransform(np.pad(region, 1).view(np.uint8), cv2.DIST_L2, 3)[1:-1, 1:-1].copy()
    for _ in range(6):
        y, x = divmod(int(depth.argmax()), depth.shape[1])
        if not depth[y, x]:
            return
        yield (x + 0.5) * step, (y + 0.5) * step, 0.5, 0.5
        cv2.circle(depth, (x, y), max(1, apart // step), 0, cv2.FILLED)


def contact_sheet(images: Sequence[np.ndarray], captions: Sequence[str], columns: int | None = None) -> np.ndarray:
    """Lay images of any sizes out in a grid of equal cells, each with its caption below."""
    columns = columns or max(1, math.ceil(len(images) ** 0.5))
    aspect = np.clip(np.median([image.shape[0] / image.shape[1] for image in images] or [1]), 0.25, 1.5)
    width = int(np.clip(np.median([image.shape[1] for image in images] or [0]), 256, 640))
    height, caption_height = round(width * aspect), 22
    pitch_x, pitch_y = width + _GAP, height + caption_height + _GAP
    sheet = Image.new('RGB', (columns * pitch_x + _GAP, math.ceil(len(images) / columns) * pitch_y + _GAP), _PAPER)
    for index, (image, caption) in enumerate(zip(images, captions, strict=True)):
        x, y = _GAP + index % columns * pitch_x, _GAP + index // columns * pitch_y
        zoom = min(width / image.shape[1], height / image.shape[0])
        small = Image.fromarray(image).resize(
            (max(1, round(image.shape[1] * zoom)), max(1, round(image.shape[0] * zoom)))
        )
        sheet.paste((238, 240, 243), (x, y, x + width, y + height))
        sheet.paste(small, (x + (width - small.width) // 2, y + (height - small.height) // 2))
        sheet.paste(Image.fromarray(render_tag(caption, 14, _PAPER, width)), (x, y + height + 2))
    return np.array(sheet)


def is_contact_sheet(path: Path) -> bool:
    """Whether a file has a sheet's layout: a cell that starts exactly inside the margins, and a caption line last."""
    with Image.open(path, formats=('JPEG', 'PNG')) as image:
        grey = np.asarray(image.convert('L'))
    if min(grey.shape) < 100:
        return False
    paper = grey[:_GAP], grey[:, :_GAP], grey[-_GAP:], grey[:, -_GAP:], grey[-_GAP - 21]
    cell = grey[_GAP, _GAP : _GAP + 256], grey[_GAP : _GAP + 64, _GAP], grey[-_GAP - 23, _GAP : _GAP + 256]
    return all(part.mean() > 248 for part in paper) and all(part.mean() < 248 for part in cell)
