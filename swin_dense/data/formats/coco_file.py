"""The records of a COCO annotation file, typed loosely enough for what labelling tools write."""

import codecs
import mmap
from pathlib import Path
from typing import Annotated, Any

import msgspec

from swin_dense.data.folder import Folder
from swin_dense.errors import UserError

Id = int | float | str
# pycocotools allocates memory in proportion to a polygon's perimeter.
Coordinate = Annotated[float, msgspec.Meta(ge=-1e6, le=1e6)]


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
        return msgspec.json.decode(content, type=CocoFile, strict=False)
    except msgspec.ValidationError as error:
        raise UserError(f'{path} is not a valid COCO annotation file: {error}.') from error
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise UserError(f'{path} is cut short or is not UTF-8 JSON ({error}). Export it again.') from error


def may_be_coco(path: Path, if_damaged: bool) -> bool:
    """Tell annotations from other JSON without parsing. An empty or cut file cannot be told, and gives `if_damaged`."""
    try:
        with path.open('rb') as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            if content[-256:].rstrip()[-1:] not in (b'}', b']'):
                return if_damaged
            return content.find(b'"images"') >= 0 and content.find(b'"file_name"') >= 0
    except (OSError, ValueError):
        return if_damaged


def plain_id(value: Id | None) -> Id | None:
    """Make 7, 7.0 and '7' one id."""
    if isinstance(value, str):
        return int(value) if value.strip().isdecimal() and len(value) < 19 else value
    return int(value) if isinstance(value, float) and value.is_integer() else value
