"""From named shapes drawn on images to a data set: what the readers of VOC, CVAT, labelme and Label Studio share."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pycocotools import mask as coco_mask

from swin_dense.data import objects
from swin_dense.data.folder import Folder
from swin_dense.data.formats.class_list import stated_order
from swin_dense.data.formats.mask_values import is_void
from swin_dense.data.formats.shapes import NoArea, NotFinite, Shape, Size, bitmap
from swin_dense.data.label_mapping import PaintedMapping, count_labels
from swin_dense.data.locate import ImageFinder, Match
from swin_dense.data.names import class_name, parent_of
from swin_dense.data.objects import BadObject
from swin_dense.data.spec import DatasetSpec, Instance, Sample, quoted
from swin_dense.errors import UserError
from swin_dense.rle import decode_crop, to_rle

BACKGROUND, IGNORE = '_background_', '__ignore__'  # labelme's names for an eraser and for unlabelled pixels


@dataclass(slots=True)
class Drawing:
    """The labels of one image."""

    file: str
    image: Match
    size: Size | None  # as the file states it
    shapes: list[Shape] = field(default_factory=list)  # from the bottom to the top
    part: str | None = None  # as `Folder.split_of` names it
    required: bool = True  # or else the file is only left over from a deleted image
    holds_image: bool = False  # the image has been unpacked from the file


def part_of(folder: Folder, place: str, image: Match) -> str | None:
    """The split that the labels' place names, or else the image's folder."""
    return folder.split_of(f'{parent_of(image.image or "")}/{place}')


def read_shapes[Record](records: Iterable[tuple[str, Record]], read: Callable[[Record], Shape]) -> list[Shape]:
    """Apply `read` to each (place, record). It may raise BadObject."""
    shapes = []
    for at, record in records:
        try:
            shape = read(record)
            shape.name, shape.at = class_name(shape.name), at
            if not (shape.name or objects.is_empty(shape.box)):
                raise BadObject('has no class. Label it and export again')
        except BadObject as error:
            shape = Shape(objects.NOWHERE, at=at, problem=error.with_traceback(None))
        shapes.append(shape)
    return shapes


def _sound_shapes(folder: Folder, drawing: Drawing) -> list[Shape]:
    for shape in drawing.shapes:
        if isinstance(shape.problem, NotFinite):
            objects.report_not_finite(folder, drawing.file, shape.at)
        elif isinstance(shape.problem, NoArea):
            message = f'is of the type "{shape.problem}", which outlines no object, and is left out.'
            folder.report('warning', drawing.file, message, 'shapes without an area', shape.at)
        elif shape.problem:
            folder.report('error', drawing.file, f'{shape.problem}.', 'bad objects', shape.at)
    return [shape for shape in drawing.shapes if not shape.problem]


def assemble(finder: ImageFinder, drawings: list[Drawing], declared: Sequence[str] = ()) -> DatasetSpec:
    """The classes are those `declared`, or those of a class list, or else in alphabetical order."""
    folder = finder.folder
    parts = defaultdict(list)
    for drawing in drawings:
        parts[drawing.part].append(drawing)
    chosen = folder.choose_splits(parts)
    # The training labels count even where they are not asked for, so that testing numbers the classes alike.
    named = {*chosen.values(), 'train' if 'train' in parts else None}
    shapes = (shape for part in named for drawing in parts.get(part, []) for shape in drawing.shapes)
    used = {shape.name for shape in shapes if not objects.is_empty(shape.box)} - {BACKGROUND, IGNORE}
    classes = list(
        dict.fromkeys([*(map(class_name, declared) if declared else stated_order(folder, used)), *sorted(used)])
    )
    for file in dict.fromkeys(drawing.file for part in parts.keys() - named - {'test'} for drawing in parts[part]):
        folder.report_unused(file, 'it is in no split.')
    folder.accounted.update(drawing.image.image or '' for drawing in parts.get('test', []))
    pairs = {split: _read_samples(finder, parts[part]) for split, part in chosen.items()}
    splits = {split: [sample for _, sample in pairs[split]] for split in pairs}
    drawn = [pair for split in pairs.values() for pair in split]
    _check_slips(folder, [drawing for drawing, _ in drawn], used)
    if folder.options.task == 'semantic':
        return _paint(folder, drawn, classes, splits)
    cleaner, labels = objects.ObjectCleaner(folder), {name: label for label, name in enumerate(classes)}
    for drawing, sample in drawn:
        for shape in _as_objects(folder, drawing, sample):
            mask = None if shape.is_box and folder.options.task != 'instances' else shape.mask
            item = Instance(labels.get(shape.name, -1), shape.box, 0, shape.crowd, mask)
            cleaner.add(drawing.file, shape.at, sample, item)
    task = objects.settle_task(folder, splits)
    return DatasetSpec(folder.root, task, classes, splits, list(range(1, len(classes) + 1)))


def _check_slips(folder: Folder, drawings: list[Drawing], names: set[str]) -> None:
    """Class names are typed by hand, and a converter may leave coordinates as fractions."""
    spellings = defaultdict(list)
    for name in sorted(names):
        spellings[re.sub(r'[\s_-]', '', name.lower())].append(name)
    for alike in (alike for alike in spellings.values() if len(alike) > 1):
        files = ([d.file for d in drawings if any(shape.name == name for shape in d.shapes)] for name in alike)
        message = f'{quoted(alike)} count as different classes. If they are one, spell them alike.'
        folder.report('warning', (min(files, key=len) or [''])[0], message)
    boxes = [shape.box for drawing in drawings for shape in drawing.shapes if not objects.is_empty(shape.box)]
    if boxes and all(max(box) <= 1 for box in boxes):
        folder.report('error', drawings[0].file, 'the coordinates look like fractions of the image. Give pixels.')


def _read_samples(finder: ImageFinder, drawings: list[Drawing]) -> list[tuple[Drawing, Sample]]:
    folder = finder.folder
    owners: dict[Path, Drawing] = {}
    any_found = any(drawing.image.image for drawing in drawings)
    for drawing in drawings:
        if any_found and not (drawing.required or drawing.image.image or drawing.image.candidates):
            folder.report_unused(drawing.file, 'its image is missing.')
            continue
        path = finder.claim(drawing.file, drawing.image)
        if path and (other := owners.setdefault(path, drawing)) is not drawing:
            message = f'labels {drawing.image.image}, and so does {other.file}. Keep one, or name the right image.'
            folder.report('error', drawing.file, message, 'images with two sets of labels')
    pairs: list[tuple[Drawing, Sample]] = []
    for (path, drawing), header in zip(owners.items(), folder.inspect_images(list(owners)), strict=True):
        if header and (drawing.size is None or folder.check_size(path, header, drawing.size, drawing.file)):
            source = folder.root / drawing.file if drawing.holds_image else None
            sample = Sample(len(pairs) + 1, path, header.width, header.height, source=source)
            pairs.append((replace(drawing, shapes=_sound_shapes(folder, drawing)), sample))
    return pairs


def _as_objects(folder: Folder, drawing: Drawing, sample: Sample) -> list[Shape]:
    """Join each group's outlines, and cut the erased parts out of the outlines below them."""
    groups: dict[object, list[Shape]] = defaultdict(list)
    for shape in drawing.shapes:
        if shape.name == BACKGROUND:
            for group in groups.values():
                group[:] = [_erase(below, shape, sample) for below in group]
        elif shape.name == IGNORE:
            folder.report('note', drawing.file, f'is {IGNORE}, and is left out.', 'ignored shapes', shape.at)
        else:
            groups[id(shape) if shape.group is None else (shape.name, shape.group)].append(shape)
    shapes = []
    for group in groups.values():
        outlines = [shape for shape in group if shape.mask and not shape.is_box]
        shapes += [_join(outlines, sample)] if outlines else group  # a box grouped with an outline is its box
    return shapes


def _rle(shape: Shape, sample: Sample) -> Any:
    return to_rle(shape.mask or [objects.outline(shape.box)], sample.height, sample.width)


def _join(shapes: list[Shape], sample: Sample) -> Shape:
    if len(shapes) == 1:
        return shapes[0]
    mask: Any = [polygon for shape in shapes if isinstance(shape.mask, list) for polygon in shape.mask]
    if len(mask) < len(shapes):
        mask = to_rle(dict(coco_mask.merge([_rle(shape, sample) for shape in shapes])), sample.height, sample.width)
    return replace(shapes[0], box=objects.bounds(mask), mask=mask)


def _erase(shape: Shape, eraser: Shape, sample: Sample) -> Shape:
    common = coco_mask.merge([_rle(shape, sample), _rle(eraser, sample)], intersect=True)
    if shape.is_box or not coco_mask.area(common):
        return shape
    (pixels, left, top), (hole, x, y) = decode_crop(_rle(shape, sample)), decode_crop(dict(common))
    pixels[y - top :, x - left :][: hole.shape[0], : hole.shape[1]] &= ~hole
    rest = bitmap(pixels, left, top, (sample.width, sample.height))
    return replace(shape, box=rest.box, mask=rest.mask)


def _paint(
    folder: Folder, drawn: list[tuple[Drawing, Sample]], names: list[str], splits: dict[str, list[Sample]]
) -> DatasetSpec:
    """Label maps from the shapes. What no shape covers is the background."""
    shapes = [shape for drawing, _ in drawn for shape in drawing.shapes]
    if shapes and all(shape.is_box for shape in shapes):
        raise UserError(f'{folder.root} has only boxes, which make no label map. Use cascade_swin_t_lite or the like.')
    background = [] if folder.options.mask_zero == 'ignore' else ['background']
    classes = list(dict.fromkeys([*background, *(name for name in names if not is_void(name))]))
    position = {name: label for label, name in enumerate(classes)}
    values = {name: value for value, name in enumerate([BACKGROUND, IGNORE, *names])}
    labels = {value: position.get(name) for name, value in values.items()} | {0: 0 if background else None}
    layers = {
        str(sample.path): (
            sample.height,
            sample.width,
            [(values.get(s.name, 0), _rle(s, sample)) for s in drawing.shapes],
        )
        for drawing, sample in drawn
    }
    mapping = PaintedMapping(labels, len(classes), layers=layers)
    for _, sample in drawn:
        sample.mask_path = sample.path
        count_labels(sample, mapping.read(sample.path), len(classes))
    reading = "'background'" if background else 'ignored'
    folder.report('note', '', f'the shapes are painted into label maps, in which all other pixels are {reading}.')
    return DatasetSpec(folder.root, 'semantic', classes, splits, label_mapping=mapping)
