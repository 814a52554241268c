"""Predictions as a data set, in a layout that `check-data` and the labelling tools read."""

import json
import re
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import yaml
from PIL import Image
from pycocotools import mask as coco_mask

from swin_dense.data.images import JPEG_FORMATS, is_deep_colour, is_image, list_files, open_image, orientation
from swin_dense.data.names import class_name, fold
from swin_dense.data.polygons import inset, to_polygons
from swin_dense.errors import UserError
from swin_dense.files import OutputFolder
from swin_dense.inference.base import BaseModel
from swin_dense.inference.jobs import Job
from swin_dense.inference.result import Result
from swin_dense.report.tags import colour

Record = dict[str, Any]  # an entry of images.json
_UNPORTABLE = re.compile(r'[/\\:*?"<>|#%\x00-\x1f\ud800-\udfff]|^[\s.]|[\s.]$')  # in some file system, list or URL
_MISLEADING = re.compile(r'(?i).*(_mask|\.overlay|\.labels)|classes|labelmap')  # to a reader of data sets
_FRAME = re.compile(r'_frame\d{6,}$')
_JPEG = ('.jpg', '.jpeg', '.jpe', '.jfif', '.mpo')


class DataSet:
    """Images lie in one flat folder, since several importers look no deeper. Subclasses add the labels."""

    tasks: ClassVar[tuple[str, ...]] = ('boxes', 'instances')
    images: ClassVar[str] = 'images'
    label_file: ClassVar[str] = ''  # of each image, with {} for its stem
    listings: ClassVar[tuple[str, ...]]  # the files that `describe` makes

    def __init__(self, model: BaseModel, out: OutputFolder, jobs: Sequence[Job]) -> None:
        if model.task not in self.tasks:
            gives = 'label maps' if model.task == 'semantic' else 'objects'
            fitting = ' or '.join(f'--labels {name}' for name, kind in FORMATS.items() if model.task in kind.tasks)
            raise UserError(f'This model gives {gives}, which that format does not hold. Use {fitting}.')
        self.model, self.out, self.stems = model, out, _flat_stems(jobs)
        self.names = list(map(class_name, model.class_names))

    def outputs(self) -> Iterator[str]:
        """The files that are there and would be written again. Any other would be taken for part of the data set."""
        for job in self.stems:
            if job.source.resolve().is_relative_to(self.out.path.resolve()):
                raise UserError(
                    f'{job.source} lies in {self.out.path}, which gets a copy of it. Give --out a new folder.'
                )
        images = {name for job, stem in self.stems.items() if not job.is_video for name in self._files(job, stem)}
        videos = {stem: job for job, stem in self.stems.items() if job.is_video}
        for name in _data_set_files(self.out.path):
            stem = Path(name).stem
            video = videos.get(_FRAME.sub('', stem)) if _FRAME.search(stem) else None
            if not (name in self.listings or name in images or (video and name in self._files(video, stem))):
                raise UserError(
                    f'{self.out.path / name} is not from these inputs in this format, and would be mixed into the '
                    'data set. Give --out another folder.'
                )
            yield name

    def add(self, job: Job, result: Result) -> tuple[str, Any]:
        """Write an image and its labels. Return its file, and what `describe` needs to know of it."""
        stem = self.stems[job] + ('' if result.frame is None else f'_frame{result.frame:06d}')
        image, *label_files = self._files(job, stem)
        labels = self.convert(result)
        with self.out.write(image) as file:
            if not job.is_video and (self.model.reader.scaling or _all_tools_agree_on(job.source, image)):
                with job.source.open('rb') as original:
                    shutil.copyfileobj(original, file)
            else:
                assert result.image is not None
                kind = 'PNG' if image.endswith('.png') else 'JPEG'
                Image.fromarray(result.image).save(file, kind, quality=95, subsampling=0, compress_level=3)
        for name in label_files:
            with self.out.write(name) as file:
                self.save(labels, file)
        return image, None if label_files else labels

    def convert(self, result: Result) -> Any:
        raise NotImplementedError

    def save(self, labels: Any, file: Any) -> None:
        file.write(labels.encode())

    def describe(self, records: Sequence[Record], labels: Sequence[Any]) -> Sequence[str]:
        """The texts of `listings`."""
        raise NotImplementedError

    def _files(self, job: Job, stem: str) -> list[str]:
        suffix = job.source.suffix.lower()
        if job.is_video or suffix in _JPEG:
            suffix = '.jpg'
        elif not self.model.reader.scaling:  # whose bands and depth only the file itself holds
            suffix = '.png'
        return [f'{self.images}/{stem}{suffix}', *filter(None, [self.label_file.format(stem)])]


class Coco(DataSet):
    listings = ('annotations/instances_default.json',)

    @property
    def ids(self) -> Sequence[int]:
        ids = self.model.category_ids
        return ids if ids and min(ids) > 0 else range(1, len(self.names) + 1)  # CVAT takes 0 for no class.

    def convert(self, result: Result) -> list[dict[str, Any]]:
        entries = result.to_coco(0, self.ids)
        for index, entry in enumerate(entries):
            rle = entry.get('segmentation')
            polygons = [polygon.round(2).ravel().tolist() for polygon in _outline(result, index)] if rle else []
            area = (rle and int(coco_mask.area(rle))) or round(entry['bbox'][2] * entry['bbox'][3], 2)
            entry.update(segmentation=polygons, area=area, iscrowd=0)
        return entries

    def describe(self, records: Sequence[Record], labels: Sequence[Any]) -> Sequence[str]:
        images = [
            {key: record[key] for key in ('id', 'height', 'width', 'uncertainty')}
            | {'file_name': Path(record['image']).name}
            for record in records
        ]
        pairs = ((image['id'], entry) for image, entries in zip(images, labels, strict=True) for entry in entries)
        annotations = [entry | {'id': number, 'image_id': owner} for number, (owner, entry) in enumerate(pairs, 1)]
        categories = [{'id': key, 'name': name} for key, name in zip(self.ids, self.names, strict=True)]
        content = {'info': {}, 'licenses': [], 'images': images, 'categories': categories, 'annotations': annotations}
        return [json.dumps(content)]


class Yolo(DataSet):
    label_file = 'labels/{}.txt'
    listings = ('data.yaml', 'classes.txt')  # Label Studio reads the second.

    def convert(self, result: Result) -> str:
        assert result.image is not None
        size, lines = np.array(result.image.shape[1::-1]), []
        for index, (low, high) in enumerate(result.boxes.reshape(-1, 2, 2).astype(float).clip(0, size)):
            if result.rles is None:
                words = [f'{value:.6f}' for value in (np.array([(low + high) / 2, high - low]) / size).ravel()]
            else:
                points = (inset(_outline(result, index, joined=True)[0]) / size).clip(0, 1)
                words = [f'{value:.8f}' for value in points.ravel()]
            lines.append(f'{result.labels[index]} {" ".join(words)}\n')
        return ''.join(lines)

    def describe(self, records: Sequence[Record], labels: Sequence[Any]) -> Sequence[str]:
        settings = {'train': self.images, 'names': dict(enumerate(self.names))}
        return [yaml.safe_dump(settings, sort_keys=False), _lines(self.names)]


class Masks(DataSet):
    """CVAT's "Segmentation mask", which is the layout of Pascal VOC."""

    tasks = ('semantic',)
    images, label_file = 'JPEGImages', 'SegmentationClass/{}.png'
    listings = ('labelmap.txt', 'ImageSets/Segmentation/default.txt')

    def __init__(self, model: BaseModel, out: OutputFolder, jobs: Sequence[Job]) -> None:
        super().__init__(model, out, jobs)
        self.palette = distinct_colours(len(self.names))

    def convert(self, result: Result) -> Image.Image:
        if len(self.names) <= 256:
            return label_picture(result, self.palette)
        return Image.fromarray(self.palette[result.label_map])

    def save(self, labels: Any, file: Any) -> None:
        labels.save(file, 'PNG')

    def describe(self, records: Sequence[Record], labels: Sequence[Any]) -> Sequence[str]:
        names = [f'"{name}"' if name.startswith('#') else name for name in self.names]  # which would be a comment
        classes = [f'{name}:{r},{g},{b}::' for name, (r, g, b) in zip(names, self.palette, strict=True)]
        return [_lines(classes), _lines([Path(record['image']).stem for record in records])]


FORMATS: dict[str, type[DataSet]] = {'coco': Coco, 'yolo': Yolo, 'masks': Masks}


def distinct_colours(count: int) -> np.ndarray:
    """(count, 3) colours of the overlays, of which no two are quite the same."""
    chosen: dict[int, None] = {}
    for label in range(count):
        value = int.from_bytes(bytes(colour(label)))
        while value in chosen:
            value = (value + 1) % 2**24
        chosen[value] = None
    return np.array([tuple(value.to_bytes(3)) for value in chosen], np.uint8)


def label_picture(result: Result, palette: np.ndarray) -> Image.Image:
    """The label map with a palette, which makes it visible in a viewer, or as 16-bit grey above 256 classes."""
    picture = Image.fromarray(np.asarray(result.label_map, np.uint8 if len(result.class_names) <= 256 else np.uint16))
    if picture.mode == 'L':
        picture.putpalette(palette.tobytes().ljust(768, b'\0'))
    return picture


def _outline(result: Result, index: int, joined: bool = False) -> list[np.ndarray]:
    """An object whose mask came out empty gets its box, so that it is not lost."""
    assert result.rles is not None
    return to_polygons(result.rles[index], joined) or [
        result.boxes[index][[[0, 1], [2, 1], [2, 3], [0, 3]]].astype(float)
    ]


def _all_tools_agree_on(source: Path, name: str) -> bool:
    """Tools differ over EXIF turns and deep pixels, and go by the suffix."""
    with open_image(source, verify=False) as image:
        fits = image.format == 'PNG' if name.endswith('.png') else image.format in JPEG_FORMATS
        plain = image.mode in ('RGB', 'L', 'P') and not (is_deep_colour(image) or image.has_transparency_data)
        return fits and plain and orientation(image) == 1


def _flat_stems(jobs: Sequence[Job]) -> dict[Job, str]:
    stems: dict[Job, str] = {}
    taken: set[str] = set()
    has_video = any(job.is_video for job in jobs)
    for job in jobs:
        plain = _UNPORTABLE.sub('_', job.name.encode(errors='replace')[-180:].decode(errors='ignore'))
        if _MISLEADING.fullmatch(plain) or any(map(is_image, plain.split())):
            plain = plain.replace('.', '_') + '_'
        stem, copies = plain, 1
        while fold(stem) in taken or (has_video and _FRAME.search(stem)):
            stem, copies = f'{plain}-{copies + 1}', copies + 1
        stems[job] = stem
        taken.add(fold(stem))
    return stems


def _data_set_files(out: Path) -> Iterator[str]:
    """Whatever lies where any of the formats keeps its files."""
    names = (name for kind in FORMATS.values() for name in (kind.images, kind.label_file, *kind.listings))
    for place in sorted({name.partition('/')[0] for name in names if name}):
        if (out / place).is_dir():
            yield from (f'{place}/{name}' for name in list_files(out / place))
        elif (out / place).exists():
            yield place


def _lines(lines: Sequence[str]) -> str:
    return ''.join(f'{line}\n' for line in lines)
