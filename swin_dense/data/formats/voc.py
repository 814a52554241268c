"""Reading Pascal VOC: an XML file of boxes for each image, and the splits listed in ImageSets."""

import math
import re
from collections import Counter, defaultdict
from dataclasses import replace
from xml.etree.ElementTree import Element

from swin_dense.data.folder import Folder
from swin_dense.data.formats import shapes
from swin_dense.data.formats.drawings import Drawing, assemble, part_of, read_shapes
from swin_dense.data.formats.image_sets import ImageSets
from swin_dense.data.formats.shapes import NoArea, Shape, Size
from swin_dense.data.locate import ImageFinder
from swin_dense.data.names import fold, name_of, parent_of, stem_of, without_suffix
from swin_dense.data.spec import DatasetSpec
from swin_dense.errors import UserError

_CORNERS = ('xmin', 'ymin', 'xmax', 'ymax')


def find(folder: Folder) -> list[str]:
    """In a folder that has such files, any other XML is a damaged one, unless it is a GIS program's."""
    files = [file for file in folder.files_ending('.xml') if not file.lower().endswith('.aux.xml')]
    places: set[str] = set()
    for file in files:
        if parent_of(file) not in places and folder.contains(file, b'<annotation', b'<object', b'box'):
            places.add(parent_of(file))
    if not places:
        return []
    return [file for file in files if parent_of(file) in places or folder.contains(file, b'<annotation', b'<filename')]


def read(folder: Folder, files: list[str]) -> DatasetSpec:
    finder, lists = ImageFinder(folder), ImageSets(folder, ('main', 'segmentation'))
    by_place = defaultdict(list)
    for file in files:
        by_place[parent_of(file)].append(file)
    drawings: list[Drawing] = []
    continuous: set[str] = set()
    for place, group in by_place.items():
        stated = []
        for file, match in zip(group, finder.match(f'{place}/', list(map(without_suffix, group)), False), strict=True):
            root = folder.read_xml(file)
            if root.tag != 'annotation':
                folder.report_unused(file, 'it is not Pascal VOC.')
                continue
            records = ((f'object {number}', item) for number, item in enumerate(root.findall('object'), 1))
            drawings.append(Drawing(file, match, _size(folder, file, root), read_shapes(records, _shape)))
            stated.append(name_of((root.findtext('filename') or '').strip().replace('\\', '/')))
            if '.' in (root.findtext('object/bndbox/xmin') or '') or root.findtext('owner/name') == 'Label Studio':
                continuous.add(file)
        _consult_file_names(finder, place, drawings[len(drawings) - len(stated) :], stated)
    _count_from_zero(folder, [drawing for drawing in drawings if drawing.file not in continuous])
    if difficult := sum(shape.crowd for drawing in drawings for shape in drawing.shapes):
        folder.report('note', '', f'{difficult} objects are marked difficult, so are neither learnt nor scored.')
    return assemble(finder, _assign_splits(finder, drawings, lists))


def _consult_file_names(finder: ImageFinder, place: str, drawings: list[Drawing], names: list[str]) -> None:
    """In VOC, an image has the name of its XML file. <filename> goes stale on renaming, so it comes second."""
    folder, taken = finder.folder, {drawing.image.image for drawing in drawings}
    pairs = zip(drawings, names, strict=True)
    odd = [(d, name) for d, name in pairs if name and (not d.image.image or stem_of(name) != stem_of(d.file))]
    for (drawing, name), stated in zip(
        odd, finder.match(f'{place}/', [f'{place}/{n}' for _, n in odd], False), strict=True
    ):
        own = drawing.image.image
        if own is None:
            drawing.image = stated if stated.image and stated.image not in taken else drawing.image
        elif stated.image and stated.image not in taken:
            message = f'has the name of {own}, but its <filename> is {stated.image}. Make the two agree.'
            folder.report('error', drawing.file, message, 'unclear image names')
        elif fold(name) != fold(name_of(own)):
            message = f'has the <filename> {name}, but is taken for {own}, whose name it has.'
            folder.report('warning' if stated.image else 'note', drawing.file, message, 'outdated file names')


def _assign_splits(finder: ImageFinder, drawings: list[Drawing], lists: ImageSets) -> list[Drawing]:
    folder, assigned = finder.folder, []
    for drawing in drawings:
        parts = listed = lists.parts_of(drawing.file, drawing.image.image or '')
        if parts is None:
            parts = [part_of(folder, parent_of(drawing.file), drawing.image)]
        elif not parts:
            folder.report_unused(drawing.file, 'no list in ImageSets has it.')
            folder.accounted.add(drawing.image.image or '')
        assigned += [replace(drawing, part=part, required=listed is not None) for part in parts]
    for (file, part), names in lists.unmatched().items():
        for match in finder.match(file, names, stated=False):
            assigned.append(Drawing(file, match, None, [], part))
            if part != 'test' and match.image:
                message = 'has no XML file, so it counts as having no objects.'
                folder.report('warning', file, message, 'listed images without labels', match.name)
    return assigned


def _size(folder: Folder, file: str, root: Element) -> Size | None:
    """LabelImg writes 0 where it could not tell."""
    try:
        width, height = (int(float((root.findtext(f'size/{side}') or '').strip() or 0)) for side in ('width', 'height'))
    except (ValueError, OverflowError):
        raise UserError(f'{folder.root / file} has a <size> that is not a number. Correct or remove it.') from None
    return (width, height) if width and height else None


def _shape(item: Element) -> Shape:
    box, turned, points = item.find('bndbox'), item.find('robndbox'), item.find('polygon')
    corners = [point.text for point in points if re.fullmatch(r'[xy]\d+', point.tag)] if points is not None else []
    if corners:  # Roboflow's
        shape = shapes.polygon(shapes.numbers(corners))
    elif turned is not None:  # roLabelImg's
        x, y, width, height, angle = shapes.numbers(map(turned.findtext, ('cx', 'cy', 'w', 'h', 'angle')))
        shape = shapes.rectangle([x - width / 2, y - height / 2, x + width / 2, y + height / 2], math.degrees(angle))
    elif box is not None:
        turn = item.find('attributes') is not None and item.findtext('attributes/attribute[name="rotation"]/value')
        *sides, degrees = shapes.numbers([*map(box.findtext, _CORNERS), turn or 0])  # CVAT's attribute
        shape = shapes.rectangle(sides, degrees)
    else:
        raise NoArea('object without a bndbox')
    shape.name = item.findtext('name') or ''
    shape.crowd = (item.findtext('difficult') or '').strip().lower() in ('1', 'true')
    return shape


def _count_from_zero(folder: Folder, drawings: list[Drawing]) -> None:
    """VOC numbers pixels from 1 and includes the last. Many scripts do not, which shows where boxes touch the edge."""
    boxes = [shape for drawing in drawings for shape in drawing.shapes if not shape.mask]
    boxes = [shape for shape in boxes if shape.box[:2] != shape.box[2:]]  # a mere click stays empty
    starts = Counter(value for shape in boxes for value in shape.box[:2] if value <= 1)
    if boxes and (not starts[0] or starts[1] > 4 * starts[0]):
        folder.report('note', '', 'the boxes are read as VOC defines them, with (1, 1) as the top left pixel.')
        for shape in boxes:
            x1, y1, x2, y2 = shape.box
            shape.box = (x1 - 1 if x1 >= 1 else x1, y1 - 1 if y1 >= 1 else y1, x2, y2)
