"""Checking and cleaning each object's box, mask and area, and deciding whether a set of objects has masks."""

from pathlib import Path
from typing import Any

from pycocotools import mask as coco_mask

from swin_dense.data.folder import Folder
from swin_dense.data.spec import Instance, Kind, Level, Sample
from swin_dense.errors import UserError
from swin_dense.rle import covers, to_rle

Box = tuple[float, float, float, float]
Mask = list[list[float]] | dict[str, Any]
# Published ground truth overshoots the edge by rounding. Clipping that would change published scores.
EDGE_TOLERANCE = 1.0
MAX_COORDINATE = 1e6  # pycocotools allocates memory in proportion to a polygon's perimeter
NOWHERE: Box = (0, 0, 0, 0)


class BadObject(ValueError):
    """An object that cannot be understood. The text continues a sentence that names it."""


class ObjectCleaner:
    """Every object of every format passes through `add`."""

    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self._seen: set[int] = set()

    def add(self, file: str | Path, at: str, sample: Sample, item: Instance) -> None:
        """Give the sample an object from the place `at` in `file`. An area of 0 is worked out here."""

        def report(message: str, kind: str, level: Level = 'warning') -> None:
            self.folder.report(level, file, f'({sample.path.name}) {message}', kind, at)

        if is_empty(item.box) and item.segmentation:
            item.box, item.area = bounds(item.segmentation), 0
            if not is_empty(item.box):
                report('has no usable box, so its outline gives it one.', 'boxes from outlines', 'note')
        if is_empty(item.box):
            self.folder.with_empty_objects.add(sample.path)
            return report('has no width or no height, and is left out.', 'empty objects')
        x1, y1, x2, y2 = item.box
        width, height, slack = sample.width, sample.height, EDGE_TOLERANCE
        if x1 < -slack or y1 < -slack or x2 > width + slack or y2 > height + slack:
            where = f'runs from ({x1:g}, {y1:g}) to ({x2:g}, {y2:g}) in {width}x{height}'
            if x1 >= width or y1 >= height or x2 <= 0 or y2 <= 0:
                return report(f'{where}, outside the image, and is left out.', 'objects outside their image')
            report(f'{where}, past the edge, and is clipped.', 'clipped boxes')
            item.box = (max(x1, 0), max(y1, 0), min(x2, width), min(y2, height))
            if not item.segmentation:
                item.area = 0
        key = hash((id(sample), item.label, item.box))
        if key in self._seen and any(_same(item, other) for other in sample.instances):
            return report('repeats an earlier object exactly, and counts once.', 'repeated objects')
        self._seen.add(key)
        if item.area <= 0:
            item.area = measure(item, sample)
        sample.instances.append(item)

    def refuse(self, file: str | Path, at: str, error: BadObject) -> None:
        self.folder.report('error', file, f'{error}.', 'bad objects', at)


def report_not_finite(folder: Folder, file: str | Path, at: str) -> None:
    message = 'has NaN, infinity or null for a coordinate, so that box or outline is left out.'
    folder.report('warning', file, message, 'objects with such numbers', at)


def is_empty(box: Box) -> bool:
    return box[2] <= box[0] or box[3] <= box[1]


def _same(a: Instance, b: Instance) -> bool:
    return a.box == b.box and (a.label, a.crowd, a.segmentation) == (b.label, b.crowd, b.segmentation)


def clean_polygons(polygons: list[Any], box: Box | None) -> list[list[float]]:
    if not isinstance(polygons[0], list):
        polygons = [polygons]
    for polygon in polygons:
        if not isinstance(polygon, list) or len(polygon) % 2:
            raise BadObject('has a polygon that is not a list x1, y1, x2, y2, ...')
        if len(polygon) < 6:
            kept = [part for part in polygons if not isinstance(part, list) or len(part) >= 6]
            if kept:
                return clean_polygons(kept, box)
            # A point or a line has no inside. An empty list is no mask at all.
            return [outline(box)] if box and any(polygons) else []
    return polygons


def clean_rle(size: list[int], counts: str | list[int], sample: Sample) -> dict[str, Any]:
    if size != [sample.height, sample.width]:
        raise BadObject(f'has a mask of size {size}, but the image has [{sample.height}, {sample.width}]')
    if not covers(counts, sample.height * sample.width):
        raise BadObject('has a damaged RLE mask: its counts do not add up to the image')
    return to_rle({'size': size, 'counts': counts}, sample.height, sample.width)


def outline(box: Box) -> list[float]:
    x1, y1, x2, y2 = box
    return [x1, y1, x2, y1, x2, y2, x1, y2]


def bounds(mask: Mask) -> Box:
    if isinstance(mask, dict):
        x, y, width, height = coco_mask.toBbox(mask).tolist()
        return x, y, x + width, y + height
    xs, ys = ([value for polygon in mask for value in polygon[axis::2]] for axis in (0, 1))
    return min(xs), min(ys), max(xs), max(ys)


def measure(item: Instance, sample: Sample) -> float:
    """The mask's area, or else the box's."""
    if item.segmentation:
        return float(coco_mask.area(to_rle(item.segmentation, sample.height, sample.width)))
    x1, y1, x2, y2 = item.box
    return (x2 - x1) * (y2 - y1)


def settle_task(folder: Folder, splits: dict[str, list[Sample]]) -> Kind:
    """Leave every object with a mask ('instances') or none ('boxes')."""
    samples = [sample for split in splits.values() for sample in split]
    objects = [item for sample in samples for item in sample.instances]
    bare = [sample for sample in samples for item in sample.instances if not (item.segmentation or item.crowd)]
    any_mask = any(item.segmentation for item in objects)
    task = None if folder.options.task == 'detection' else folder.options.task
    if task == 'instances' and objects and not any_mask:
        raise UserError(f'{folder.root} has boxes but no masks. Leave out --task instances.')
    if bare and any_mask and task != 'boxes':
        result = 'Their boxes serve as masks.'
        if task is None:
            result = 'Only boxes are used. To train masks, outline them, or pass --task instances to fill their boxes.'
        folder.report('warning', bare[0].path, f'{len(bare)} of {len(objects)} objects have no mask. {result}')
    if task == 'boxes' or not any_mask or (bare and task is None):
        for item in objects:
            item.segmentation = None
        return 'boxes'
    for item in objects:
        item.segmentation = item.segmentation or [outline(item.box)]
    if task is None and all(item.segmentation == [outline(item.box)] for item in objects):
        folder.report('note', '', "every mask is just its object's box. --task boxes trains faster.")
    return 'instances'
