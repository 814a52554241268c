"""Reading labelme's files: a JSON file of shapes for each image. AnyLabeling and X-AnyLabeling write them too."""

import base64
import hashlib
import io
import json
import math
import os
import posixpath
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from PIL import Image

from swin_dense.data.copies import thumbnail
from swin_dense.data.folder import Folder
from swin_dense.data.formats import shapes
from swin_dense.data.formats.drawings import Drawing, assemble, part_of, read_shapes
from swin_dense.data.formats.shapes import NoArea, Shape, Size
from swin_dense.data.locate import ImageFinder, Match
from swin_dense.data.names import is_absolute, name_of, parent_of, without_suffix
from swin_dense.data.objects import BadObject
from swin_dense.data.spec import DatasetSpec
from swin_dense.errors import UserError
from swin_dense.files import write_atomically

LINE_WIDTH = 10  # of lines and dots in a label map, as in labelme's own conversion


class Record(msgspec.Struct):
    points: list[list[float | None]]
    label: str | int | None = None
    shape_type: str | None = None
    group_id: int | str | None = None
    mask: str | None = None
    difficult: Any = False


class LabelmeFile(msgspec.Struct, rename='camel'):
    shapes: list[Record]
    image_path: str | None = None
    image_data: str | None = None
    image_width: int | None = None
    image_height: int | None = None


def find(folder: Folder) -> list[str]:
    """Among such files, any JSON that has an image's name is a damaged one."""
    files = folder.files_ending('.json')
    found = {file for file in files if folder.contains(file, b'"shapes"', b'"imagePath"')}
    places = set(map(parent_of, found))
    stems = {name_of(without_suffix(image)) for image in folder.images} if found else set()
    return [f for f in files if f in found or (parent_of(f) in places and name_of(without_suffix(f)) in stems)]


def read(folder: Folder, files: list[str]) -> DatasetSpec:
    finder = ImageFinder(folder)
    by_place = defaultdict(list)
    for file in files:
        by_place[parent_of(file)].append(file)
    drawings = []
    for place, group in by_place.items():
        names, contents = [], []
        for file in group:
            content = _parse(folder, file)
            size = (content.image_width, content.image_height) if content.image_width and content.image_height else None
            records = ((f'shape {number}', record) for number, record in enumerate(content.shapes, 1))
            found = read_shapes(records, partial(_shape, size, folder.options.task == 'semantic'))
            contents.append((file, size, found, bool(content.image_data)))
            name = (content.image_path or name_of(without_suffix(file))).replace('\\', '/')
            names.append(name if is_absolute(name) else posixpath.normpath(posixpath.join(place, name)))
        stated = finder.match(f'{place}/', names, stated=False)
        namesakes = finder.match(f'{place}/', list(map(without_suffix, group)), stated=False)
        for (file, size, found, embedded), *matches in zip(contents, stated, namesakes, strict=True):
            image = _choose_image(folder, file, *matches, embedded=embedded)
            drawing = Drawing(file, image, size, found, part_of(folder, place, image), required=False)
            if embedded and not image.image:
                image.image, drawing.holds_image = _unpack(folder, file).as_posix(), True
            drawings.append(drawing)
    return assemble(finder, drawings)


def _parse(folder: Folder, file: str) -> LabelmeFile:
    try:
        return msgspec.convert(json.loads(folder.read_bytes(file)), LabelmeFile, strict=False)
    except msgspec.ValidationError as error:
        raise UserError(f'{folder.root / file} is not a valid labelme file: {error}.') from error
    except (ValueError, RecursionError) as error:
        raise UserError(f'{folder.root / file} is cut short or is not UTF-8 JSON ({error}). Save it again.') from error


def _choose_image(folder: Folder, file: str, stated: Match, namesake: Match, *, embedded: bool) -> Match:
    """imagePath wins. It goes stale when files are renamed, and then the picture inside the file can tell."""
    if not namesake.image or stated.image == namesake.image:
        return stated
    if stated.image and not (embedded and _shows(folder, file, namesake.image, stated.image)):
        return stated
    message = f'has the imagePath {stated.name}, but is taken for {namesake.image}, whose name it has.'
    folder.report('note', file, message, 'outdated file names')
    return namesake


def _unpack(folder: Folder, file: str) -> Path:
    """Write the picture inside the file to the user's cache, since the data folder is never changed."""
    try:
        content = base64.b64decode(_parse(folder, file).image_data or '')
    except ValueError as error:
        raise UserError(f'{folder.root / file} has damaged imageData, and its image is missing. Add it.') from error
    cache = Path(os.environ.get('XDG_CACHE_HOME') or Path.home() / '.cache', 'swin_dense', 'images').absolute()
    path = cache / hashlib.sha256(os.fsencode(file) + content).hexdigest()[:32] / name_of(without_suffix(file))
    if not path.exists():
        with write_atomically(path) as stream:
            stream.write(content)
    folder.report('note', file, f'has no image file, so the picture inside it is unpacked to {cache}.', 'such files')
    return path


def _shows(folder: Folder, file: str, image: str, other: str) -> bool:
    """Whether the picture inside the file is more like `image` than like `other`."""
    try:
        inside = thumbnail(_decode(_parse(folder, file).image_data))
    except BadObject:
        return False
    first, second = (np.abs(thumbnail(folder.root / name) - inside).sum() for name in (image, other))
    return bool(first < second)


def _decode(text: str | None) -> Image.Image:
    try:
        image = Image.open(io.BytesIO(base64.b64decode(text or '')), formats=('PNG', 'JPEG'))
        shapes.check_pixels(*image.size)
        image.load()
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):
        raise BadObject('has a damaged mask') from None
    return image


def _shape(size: Size | None, with_lines: bool, record: Record) -> Shape:
    if any(len(point) != 2 for point in record.points):
        raise BadObject('has a point without two coordinates')
    points = shapes.numbers(math.nan if value is None else value for point in record.points for value in point)
    kind = record.shape_type or 'polygon'
    if kind == 'polygon' or not points:
        shape = shapes.polygon(points)
    elif kind in ('rectangle', 'rotation', 'oriented_rectangle'):
        shape = shapes.rectangle(points) if len(points) <= 4 else shapes.polygon(points)
        shape.is_box = True
    elif kind == 'circle' and len(points) == 4:
        radius = math.dist(points[:2], points[2:])
        shape = shapes.ellipse(points[0], points[1], radius, radius)
    elif kind == 'mask' and size:
        shape = shapes.bitmap(np.asarray(_decode(record.mask).convert('L')) > 0, int(points[0]), int(points[1]), size)
    elif kind in ('line', 'linestrip', 'point') and with_lines and size:
        shape = shapes.stroke(points, LINE_WIDTH, size)
    elif kind in ('line', 'linestrip', 'point', 'points'):
        raise NoArea(kind)
    else:
        raise BadObject(f'has the shape_type {kind!r}, which is unknown or incomplete. Draw it as a polygon')
    shape.name = '' if record.label is None else str(record.label)
    shape.group, shape.crowd = record.group_id, record.difficult is True
    return shape
