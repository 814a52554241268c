"""The records of a COCO annotation file, typed loosely enough for what labelling tools write."""

import codecs
import json
import math
from pathlib import Path
from typing import Annotated, Any

import msgspec

from swin_dense.data.folder import Folder
from swin_dense.data.objects import MAX_COORDINATE, report_not_finite
from swin_dense.errors import UserError

Id = int | float | str
Coordinate = Annotated[float, msgspec.Meta(ge=-MAX_COORDINATE, le=MAX_COORDINATE)]


class Category(msgspec.Struct):
    id: Id
    name: str | int
    supercategory: Any = None


class ImageEntry(msgspec.Struct):
    id: Id
    file_name: str
    width: int | None = None
    height: int | None = None


class Rle(msgspec.Struct):
    size: list[int]
    counts: str | list[int]


class Annotation(msgspec.Struct):
    image_id: Id
    id: Any = None
    category_id: Id | None = None
    bbox: list[Coordinate] | None = None
    area: float | None = None
    iscrowd: bool | float | None = None
    segmentation: list[list[Coordinate] | Coordinate] | Rle | None = None
    attributes: Any = None


class CocoFile(msgspec.Struct):
    images: list[ImageEntry]
    annotations: list[Annotation] = []
    categories: list[Category] = []


def parse(folder: Folder, file: str | Path) -> CocoFile:
    path = folder.root / file
    content = folder.read_bytes(file).removeprefix(codecs.BOM_UTF8)
    if not content:
        raise UserError(f'{path} is empty. Export the annotations again.')
    try:
        try:
            return msgspec.json.decode(content, type=CocoFile, strict=False)
        except msgspec.DecodeError:
            # NaN is not JSON, but Python writes it, and only Python's slower parser reads it.
            return msgspec.convert(_without_nan(folder, file, json.loads(content)), CocoFile, strict=False)
    except msgspec.ValidationError as error:
        raise UserError(f'{path} is not a valid COCO annotation file: {error}.') from error
    except (ValueError, RecursionError) as error:
        raise UserError(f'{path} is cut short or is not UTF-8 JSON ({error}). Export it again.') from error


def _without_nan(folder: Folder, file: str | Path, content: Any) -> Any:
    """Remove the boxes and polygons that have NaN, infinity or null for a number."""

    def spoilt(value: Any) -> bool:
        return value is None or (isinstance(value, float) and not math.isfinite(value))

    records = content.get('annotations') if isinstance(content, dict) else None
    for record in records if isinstance(records, list) else []:
        if not isinstance(record, dict):
            continue
        box, polygons = before = record.get('bbox'), record.get('segmentation')
        if any(map(spoilt, box if isinstance(box, list) else [box])):
            box = None
        if any(map(spoilt, polygons if isinstance(polygons, list) else [polygons])):
            polygons = None
        elif isinstance(polygons, list):
            polygons = [part for part in polygons if not (isinstance(part, list) and any(map(spoilt, part)))]
        if (box, polygons) != before:
            report_not_finite(folder, file, f'annotation {record.get("id")}')
        record.update(bbox=box, segmentation=polygons, area=None if spoilt(record.get('area')) else record['area'])
    return content


def plain_id(value: Id | None) -> Id | None:
    """Make 7, 7.0 and '7' one id."""
    if isinstance(value, str):
        return int(value) if value.strip().isdecimal() and len(value) < 19 else value
    return int(value) if isinstance(value, float) and value.is_integer() else value
