"""Running a model over files, folders and videos, and writing what it finds."""

import json
import os
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from PIL import Image
from tqdm import tqdm

from swin_dense.apis.tiling import predict_tiled
from swin_dense.data.images import IMAGE_SUFFIXES, list_files, read_image
from swin_dense.errors import UserError
from swin_dense.files import write_atomically
from swin_dense.inference.result import Result, save_picture
from swin_dense.inference.video import VIDEO_SUFFIXES, VideoReader, write_video
from swin_dense.report.tags import colour

# Endings of their own keep outputs from replacing a photograph or a label map that already lies in the output folder.
_OVERLAY, _VIDEO, _LABELS = _ENDINGS = ('.overlay.jpg', '.overlay.mp4', '.labels.png')
_LONGEST_JPEG_SIDE = 65500


class LoadedModel(Protocol):
    """The part of a loaded model that prediction uses."""

    @property
    def class_names(self) -> Sequence[str]: ...
    @property
    def category_ids(self) -> Sequence[int] | None: ...
    @property
    def task(self) -> str: ...
    def __call__(self, image: np.ndarray, /) -> Result: ...


@dataclass(frozen=True)
class Job:
    source: Path
    name: str  # what its outputs are called in the output folder, less their endings


@dataclass
class Summary:
    images: list[dict[str, Any]] = field(default_factory=list)  # the entries of images.json
    objects: list[dict[str, Any]] = field(default_factory=list)  # the entries of results.json
    failures: list[str] = field(default_factory=list)


def plan_jobs(inputs: Sequence[Path], out: Path) -> list[Job]:
    """List each input file once, with an output name that is neither another's nor that of any input."""
    found: dict[str, tuple[Path, str]] = {}
    for given in inputs:
        for source, name in _expand(given):
            found.setdefault(os.path.realpath(source), (source, name))
    for record in (out / 'results.json', out / 'images.json'):
        if os.path.realpath(record) in found:
            raise UserError(f'{record} is an input, and would be replaced. Give --out another folder.')
    # Compared without case, as macOS and Windows do.
    taken = {path.casefold() for path in found}
    taken |= {os.path.realpath(source.parent).casefold() for source, _ in found.values()}
    jobs = []
    copies: Counter[str] = Counter()
    for source, stem in found.values():
        while True:
            copies[stem] += 1
            name = stem if copies[stem] == 1 else f'{stem}-{copies[stem]}'
            targets = {os.path.realpath(out / f'{name}{ending}').casefold() for ending in (*_ENDINGS, '.frames')}
            if taken.isdisjoint(targets):
                break
        taken |= targets
        jobs.append(Job(source, name))
    return jobs


def _expand(given: Path) -> list[tuple[Path, str]]:
    if not given.exists():
        raise UserError(f'There is no file or folder {given}. Check the path.')
    if not given.is_dir():
        return [(given, given.stem)]
    suffixes = IMAGE_SUFFIXES | VIDEO_SUFFIXES
    files = [Path(name) for name in list_files(given) if not name.endswith(_ENDINGS)]
    sources = [(given / file, file.with_suffix('').as_posix()) for file in files if file.suffix.lower() in suffixes]
    if not sources:
        raise UserError(f'{given} holds no images or videos. Their names end in {", ".join(sorted(suffixes))}.')
    return sources


@dataclass
class Predictor:
    """Writes a model's overlays, label maps and COCO files into `out`."""

    model: LoadedModel
    out: Path
    score_threshold: float = 0.3
    tile: int | None = None
    tile_overlap: float = 0.25

    def run(self, jobs: Sequence[Job]) -> Summary:
        """Unreadable inputs are reported and passed over. An interrupted run still records what it finished."""
        summary = Summary()
        try:
            for job in tqdm(jobs, unit='file', disable=None, leave=False):
                is_video = job.source.suffix.lower() in VIDEO_SUFFIXES
                if failure := (self._run_video if is_video else self._run_image)(job, summary):
                    summary.failures.append(failure)
                    tqdm.write(failure, file=sys.stderr)
        finally:
            if summary.images:
                self._write_records(summary)
        return summary

    def _run_image(self, job: Job, summary: Summary) -> str | None:
        try:
            image = read_image(job.source)
        except UserError as error:
            return str(error)
        record = {'file_name': str(job.source), 'overlay': job.name + _OVERLAY}
        picture = Image.fromarray(self._predict(image, record, job.name + _LABELS, summary))
        picture.thumbnail((_LONGEST_JPEG_SIDE, _LONGEST_JPEG_SIDE))
        save_picture(self.out / record['overlay'], picture)
        return None

    def _run_video(self, job: Job, summary: Summary) -> str | None:
        video = VideoReader(job.source)

        def pictures() -> Iterator[np.ndarray]:
            for index, frame in enumerate(tqdm(video, job.source.name, unit='frame', disable=None, leave=False)):
                record = {'file_name': str(job.source), 'frame': index, 'overlay': job.name + _VIDEO}
                yield self._predict(frame, record, f'{job.name}.frames/{index:06d}{_LABELS}', summary)

        write_video(self.out / (job.name + _VIDEO), pictures(), video)
        return f'{job.source}: {video.problem}' if video.problem else None

    def _predict(self, image: np.ndarray, record: dict[str, Any], labels_name: str, summary: Summary) -> np.ndarray:
        """Add one image or frame to the summary, save its label map if it has one, and return its overlay."""
        result = predict_tiled(self.model, image, self.tile, self.tile_overlap) if self.tile else self.model(image)
        record = {'id': len(summary.images) + 1, 'height': image.shape[0], 'width': image.shape[1], **record}
        if result.label_map is not None:
            record['labels'] = labels_name
            save_picture(self.out / labels_name, _label_image(result.label_map, len(result.class_names)))
        summary.images.append(record)
        summary.objects += result.above(self.score_threshold).to_coco(record['id'], self.model.category_ids)
        return result.draw(self.score_threshold)

    def _write_records(self, summary: Summary) -> None:
        names = self.model.class_names
        files: dict[str, object] = {}
        if self.model.task == 'semantic':
            ids: Sequence[int] = range(len(names))
        else:
            ids = self.model.category_ids or range(1, len(names) + 1)
            files['results.json'] = summary.objects
        categories = [{'id': number, 'name': name} for number, name in zip(ids, names, strict=True)]
        files['images.json'] = {'info': {}, 'images': summary.images, 'categories': categories, 'annotations': []}
        for name, content in files.items():
            with write_atomically(self.out / name) as file:
                file.write(json.dumps(content).encode())


def _label_image(label_map: np.ndarray, num_classes: int) -> Image.Image:
    """Pixel values are labels. A palette, where PNG allows one, makes them visible in a viewer."""
    if num_classes > 256:
        return Image.fromarray(label_map.astype(np.uint16, copy=False))
    image = Image.fromarray(label_map.astype(np.uint8, copy=False))
    image.putpalette([channel for label in range(256) for channel in colour(label)])
    return image
