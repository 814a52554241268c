"""Reading CVAT's own XML, "CVAT for images 1.1" and "CVAT for video 1.1", of a job, a task or a project."""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from functools import partial
from xml.etree.ElementTree import Element

import numpy as np

from swin_dense.data.folder import Folder
from swin_dense.data.formats import shapes
from swin_dense.data.formats.drawings import Drawing, assemble, part_of, read_shapes
from swin_dense.data.formats.shapes import NoArea, Shape, Size
from swin_dense.data.locate import ImageFinder
from swin_dense.data.names import parent_of, stem_of
from swin_dense.data.objects import BadObject
from swin_dense.data.spec import DatasetSpec
from swin_dense.errors import UserError

_WITHOUT_AREA = ('tag', 'points', 'polyline', 'skeleton', 'cuboid')


@dataclass
class Frame:
    size: Size | None
    elements: list[Element] = field(default_factory=list)


def find(folder: Folder) -> list[str]:
    files = folder.files_ending('.xml')
    # Pascal VOC has a file for each image, and there is no need to look into them all.
    stems = set(map(stem_of, folder.images)) if files else set()
    return [
        file for file in files if stem_of(file) not in stems and folder.contains(file, b'<annotations>', b'<version')
    ]


def read(folder: Folder, files: list[str]) -> DatasetSpec:
    finder, drawings = ImageFinder(folder), []
    classes: list[str] = []
    for file in files:
        root = folder.read_xml(file)
        labels = [label for label in root.findall('meta/*/labels/label') if label.find('parent') is None]
        classes += [
            label.findtext('name', '').strip() for label in labels if label.findtext('type') not in _WITHOUT_AREA
        ]
        try:
            subsets = _frames(folder, file, root)
        except ValueError as error:
            raise UserError(f'{folder.root / file} has a size, frame or z_order that is no number: {error}.') from error
        for subset, frames in subsets.items():
            place = f'{file}/{subset}'
            for (name, frame), match in zip(frames.items(), finder.match(place, list(frames)), strict=True):
                records = ((f'shape {number} of {name}', item) for number, item in enumerate(frame.elements, 1))
                found = read_shapes(records, partial(_shape, frame.size))
                drawings.append(Drawing(file, match, frame.size, found, part_of(folder, place, match)))
    return assemble(finder, drawings, list(filter(None, classes)))


def _frames(folder: Folder, file: str, root: Element) -> dict[str, dict[str, Frame]]:
    """By subset and image name. A project's images lie in a folder for each subset."""
    subsets: dict[str, dict[str, Frame]] = defaultdict(dict)
    default = root.findtext('meta/*/subset') or ''

    def frame_of(holder: Element, name: str, size: Size | None) -> Frame:
        subset = holder.get('subset')
        return subsets[subset or default].setdefault(f'{subset}/{name}' if subset else name, Frame(size))

    tasks: dict[tuple[str | None, str], str | None] = {}

    def check_task(holder: Element, name: str) -> None:
        if tasks.setdefault((holder.get('subset'), name), holder.get('task_id')) != holder.get('task_id'):
            raise UserError(f'{folder.root / file}: several tasks have an image {name}. Export each task on its own.')

    for image in root.findall('image'):
        check_task(image, image.get('name', ''))
        frame_of(image, image.get('name', ''), _size(image.get('width'), image.get('height'))).elements += list(image)
    size = _size(root.findtext('meta//original_size/width'), root.findtext('meta//original_size/height'))
    for track in root.findall('track'):
        for element in track:
            if element.get('outside') != '1' and 'frame' in element.attrib:
                element.attrib |= {key: track.get(key, '') for key in ('label', 'group_id')}
                name = f'frame_{int(element.attrib["frame"]):06d}'
                check_task(track, name)
                frame_of(track, name, None if track.get('task_id') else size).elements.append(element)
    if root.find('track') is not None and root.find('meta/project') is None:  # frames that no track passes through
        for picture in folder.images:
            if parent_of(picture) == f'{parent_of(file)}/images'.lstrip('/') and re.fullmatch(
                r'frame_\d{6}', stem_of(picture)
            ):
                subsets[default].setdefault(stem_of(picture), Frame(size))
    for frames in subsets.values():
        for frame in frames.values():
            frame.elements.sort(key=lambda element: int(element.get('z_order', 0)))
    return subsets


def _size(width: str | None, height: str | None) -> Size | None:
    return (int(width), int(height)) if width and height else None


def _shape(size: Size | None, element: Element) -> Shape:
    def values(*names: str) -> list[float]:
        return shapes.numbers(element.get(name, 0 if name == 'rotation' else None) for name in names)

    if element.tag == 'box':
        *corners, degrees = values('xtl', 'ytl', 'xbr', 'ybr', 'rotation')
        shape = shapes.rectangle(corners, degrees)
    elif element.tag == 'polygon':
        shape = shapes.polygon(shapes.numbers(re.findall('[^,;]+', element.get('points', ''))))
    elif element.tag == 'ellipse':
        shape = shapes.ellipse(*values('cx', 'cy', 'rx', 'ry', 'rotation'))
    elif element.tag == 'mask':
        left, top, width, height = map(int, values('left', 'top', 'width', 'height'))
        if size is None:
            raise BadObject('is a mask on an image of unknown size. Export as "CVAT for images"')
        shape = shapes.bitmap(_decode(element.get('rle', ''), width, height), left, top, size)
    else:
        raise NoArea(element.tag)
    shape.name, group = element.get('label', ''), element.get('group_id')
    shape.group = None if group in ('', '0') else group
    return shape


def _decode(text: str, width: int, height: int) -> np.ndarray:
    """The runs go along the rows of the mask's box, and start with the background."""
    shapes.check_pixels(width, height)
    runs = [int(run) for run in text.split(',') if run.strip().isdecimal() and len(run) < 19]
    if sum(runs) != width * height:
        raise BadObject('has a damaged mask: its runs do not add up to its width and height')
    return np.repeat(np.arange(len(runs)) % 2 == 1, runs).reshape(height, width)
