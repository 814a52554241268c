"""Reading Label Studio's JSON and JSON-MIN exports, and the PNG files of its brush export."""

import json
import re
from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np

from swin_dense.data.folder import Folder
from swin_dense.data.formats import shapes
from swin_dense.data.formats.drawings import Drawing, assemble, part_of, read_shapes
from swin_dense.data.formats.shapes import NoArea, Shape, Size
from swin_dense.data.images import image_size, is_image, open_image
from swin_dense.data.locate import ImageFinder
from swin_dense.data.names import name_of, parent_of, stem_of
from swin_dense.data.objects import BadObject
from swin_dense.data.spec import DatasetSpec
from swin_dense.errors import UserError

Region = dict[str, Any]
_BRUSH_FILE = re.compile(r'(?P<task>task-\d+)-annotation-(?P<number>\d+)-by-[^-]*-[^-]+-(?P<name>.+)-\d+\.png')


@dataclass
class Annotation:
    task: str  # for messages
    rank: tuple[bool, str]  # ground truth, then the time of its last change
    regions: list[Region]


def find(folder: Folder) -> list[str]:
    return [file for file in folder.files_ending('.json') if folder.contains(file, b'"original_width"', b'labels"')]


def read(folder: Folder, files: list[str]) -> DatasetSpec:
    finder, drawings = ImageFinder(folder), []
    for file in files:
        try:
            content = json.loads(folder.read_bytes(file))
            images = _annotations_by_image(folder, file, content if isinstance(content, list) else [content])
        except UserError:
            raise
        except (ValueError, RecursionError) as error:
            raise UserError(f'{folder.root / file} is cut short or not UTF-8 JSON ({error}). Export again.') from error
        except (AttributeError, KeyError, TypeError) as error:
            raise UserError(f'{folder.root / file} is not a list of Label Studio tasks. Export as JSON.') from error
        for annotations, match in zip(images.values(), finder.match(file, list(images)), strict=True):
            if not annotations:
                message = 'has no finished annotation, and is left out.'
                folder.report('warning', file, message, 'unlabelled images', match.name)
                folder.accounted.add(match.image or '')
                continue
            chosen = max(reversed(annotations), key=lambda annotation: annotation.rank)
            if len(annotations) > 1:
                message = 'has several annotations. The ground truth is used, or else the latest.'
                folder.report('warning', file, message, 'images annotated more than once', chosen.task)
            sizes = [(region.get('original_width'), region.get('original_height')) for region in chosen.regions]
            size: Any = next((size for size in sizes if all(type(side) is int and side > 0 for side in size)), None)
            if size is None and chosen.regions and match.image:
                size = image_size(folder.root / match.image)
            records = ((f'region {number} of {chosen.task}', item) for number, item in enumerate(chosen.regions, 1))
            found = read_shapes(records, partial(_shape, size)) if size else []
            drawings.append(Drawing(file, match, size, found, part_of(folder, file, match)))
    return assemble(finder, drawings)


def _annotations_by_image(folder: Folder, file: str, tasks: list[dict[str, Any]]) -> dict[str, list[Annotation]]:
    images: dict[str, list[Annotation]] = defaultdict(list)
    for task in tasks:
        at, data = f'task {task.get("id")}', task.get('data', task)
        names = [_image_name(value) for value in data.values() if isinstance(value, str)]
        names = [_image_name(data['image'])] if isinstance(data.get('image'), str) else list(filter(is_image, names))
        if len(names) != 1:
            message = f'names {len(names)} images, but one is needed. Call its field "image".'
            folder.report('error', file, message, 'tasks without one image', at)
            continue
        if 'data' in task:
            entries = task.get('annotations') or task.get('completions') or []
        else:  # JSON-MIN has a row for each annotation, with a list of regions for each control
            lists = (value for value in task.values() if isinstance(value, list))
            result = [{'value': region} for regions in lists for region in regions if isinstance(region, dict)]
            entries = [task | {'result': result}] if result or task.get('annotation_id') else []
        images[names[0]] += [
            Annotation(at, (bool(entry.get('ground_truth')), str(entry.get('updated_at') or '')), _regions(entry))
            for entry in entries
            if not (entry.get('was_cancelled') or entry.get('skipped'))
        ]
    return images


def _image_name(address: str) -> str:
    """The path in /data/upload/3/NAME, /data/local-files/?d=PATH or a URL. Nothing is fetched."""
    if '?d=' in address:
        return unquote(address.partition('?d=')[2])
    return unquote(re.sub(r'^[\w-]{2,}://[^/]*', '', address).partition('?')[0])


def _regions(annotation: dict[str, Any]) -> list[Region]:
    """Results that share an id are one region, as when one control draws it and another labels it."""
    regions: dict[object, Region] = defaultdict(dict)
    for number, result in enumerate(annotation.get('result') or []):
        if {'x', 'points', 'rle', 'vertices', 'imageDataURL'} & result.get('value', {}).keys():
            regions[result.get('id') or number] |= result | result['value']
    return list(regions.values())


def _shape(size: Size, region: Region) -> Shape:
    def pixels(values: Any) -> list[float]:
        """From percentages of the width and the height in turn."""
        return [value * size[index % 2] / 100 for index, value in enumerate(shapes.numbers(values))]

    (degrees,) = shapes.numbers([region.get('rotation') or 0])
    if 'rle' in region:
        shape = shapes.bitmap(_painted(_decode(region['rle'], size)), 0, 0, size)
    elif isinstance(points := region.get('points'), list) and all(isinstance(point, list) for point in points):
        shape = shapes.polygon(pixels(value for point in points for value in point))
    elif 'radiusX' in region:
        x, y, radius_x, radius_y = pixels(map(region.get, ('x', 'y', 'radiusX', 'radiusY')))
        shape = shapes.ellipse(x, y, radius_x, radius_y, degrees)
    elif 'height' in region:
        x, y, width, height = pixels(map(region.get, ('x', 'y', 'width', 'height')))
        shape = shapes.rectangle([x, y, x + width, y + height], degrees, pivot=(x, y))
    elif 'x' in region:
        raise NoArea('key point')
    else:
        raise BadObject(f'is of the type "{region.get("type")}". Use rectangles, polygons, ellipses or the brush')
    names = [
        name for key, value in region.items() if key.endswith('labels') and isinstance(value, list) for name in value
    ]
    if len(set(map(str, names))) > 1:
        raise BadObject(f'has the classes {names}, but an object has one')
    shape.name = str(names[0]) if names else ''
    return shape


def _decode(rle: Any, size: Size) -> np.ndarray:
    """The alpha channel of a brush region's RGBA pixels.

    The bits start with the number of values, their width, and four widths that a length may have. Each block then has a
    bit that says whether it repeats one value, which of the four widths its length has, that length, and its values.
    """
    shapes.check_pixels(*size)
    position = 0

    def take(count: int) -> int:
        nonlocal position
        position += count
        return int(bits[position - count : position], 2)

    try:
        bits = (np.unpackbits(np.frombuffer(bytes(list(rle)), np.uint8)) + ord('0')).tobytes()
        total, depth, widths = take(32), take(5) + 1, [take(4) + 1 for _ in range(4)]
        if total != size[0] * size[1] * 4:
            raise ValueError
        alpha, start = np.zeros(total // 4, np.uint8), 0
        while start < total:
            repeats, stop = take(1), start + 1 + take(widths[take(2)])
            if repeats:
                alpha[start // 4 : stop // 4] = take(depth)
            else:
                alpha[start // 4 : stop // 4] = [take(depth) for _ in range(stop - start)][3 - start % 4 :: 4]
            start = stop
    except (ValueError, TypeError, OverflowError):
        raise BadObject('has a damaged brush mask') from None
    return alpha.reshape(size[::-1])


def _painted(alpha: np.ndarray) -> np.ndarray:
    """A stroke has soft edges, and need not be opaque."""
    return alpha > alpha.max() // 2


def find_brushes(folder: Folder) -> list[str]:
    """These files repeat what the JSON export holds, so they count only without it."""
    files = [file for file in folder.files_ending('.png', '.npy') if _BRUSH_FILE.match(f'{stem_of(file)}.png')]
    return files if files and not find(folder) else []


def read_brushes(folder: Folder, files: list[str]) -> DatasetSpec:
    """A file for each region, named after its task. Nothing in this export says which image that is."""
    finder = ImageFinder(folder)
    tasks: dict[str, dict[int, list[tuple[str, str]]]] = defaultdict(lambda: defaultdict(list))
    for file in files:
        if named := _BRUSH_FILE.fullmatch(name_of(file)):
            tasks[named['task']][int(named['number'])].append((file, named['name']))
    matches = finder.match(files[0], list(tasks))
    if not any(match.image for match in matches):
        raise UserError(
            f'{folder.root / files[0]} is of a Label Studio brush export, which does not name its images. Export the '
            'project as JSON into this folder, which holds the same masks. Or, with PNG, name the images task-N.jpg.'
        )
    drawings = []
    for annotations, match in zip(tasks.values(), matches, strict=True):
        *earlier, latest = (annotations[number] for number in sorted(annotations))
        for file, _ in (region for regions in earlier for region in regions):
            folder.report_unused(file, 'its task has a later annotation.')
        file = latest[0][0]
        size = image_size(folder.root / file)
        records = ((name_of(path), (folder.root / path, name)) for path, name in latest)
        found = read_shapes(records, partial(_brush_shape, size))
        drawings.append(Drawing(file, match, size, found, part_of(folder, parent_of(file), match)))
    return assemble(finder, drawings)


def _brush_shape(size: Size, region: tuple[Path, str]) -> Shape:
    with open_image(region[0]) as image:
        shape = shapes.bitmap(_painted(np.asarray(image.convert('L'))), 0, 0, size)
    shape.name = region[1]
    return shape
