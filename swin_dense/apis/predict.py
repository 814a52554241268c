"""Running a model over files, folders and videos, and writing what it finds."""

import errno
import json
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any, Protocol

import cv2
import numpy as np
from PIL import Image
from tqdm import tqdm

from swin_dense.apis.tiling import predict_tiled
from swin_dense.data.bands import Reader
from swin_dense.data.images import ImageError, read_georeferencing
from swin_dense.data.tiff import write_geotiff
from swin_dense.errors import Stopped
from swin_dense.files import OutputFolder, WriteError
from swin_dense.inference.jobs import FRAMES, GEOTIFF, IMAGES, LABELS, OVERLAY, RESULTS, VIDEO, Job, earlier_predictions
from swin_dense.inference.result import JPEG_QUALITY, Result
from swin_dense.inference.video import VideoReader, writing_video
from swin_dense.report.tags import colour

_LONGEST_JPEG_SIDE = 65500
_PALETTE = np.array([colour(label) for label in range(256)], np.uint8)
_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EIO)  # which the next input would meet as well
_INPUT_ERRORS = (ValueError, RuntimeError, MemoryError, cv2.error)  # PyTorch lacks memory with a RuntimeError


class LoadedModel(Protocol):
    """The part of a loaded model that prediction uses."""

    @property
    def class_names(self) -> Sequence[str]: ...
    @property
    def category_ids(self) -> Sequence[int] | None: ...
    @property
    def task(self) -> str: ...
    @property
    def reader(self) -> Reader: ...
    def __call__(self, image: np.ndarray, /) -> Result: ...


@dataclass
class Summary:
    # For each image or frame, its entry of images.json and its entries of results.json.
    finished: list[tuple[dict[str, Any], list[dict[str, Any]]]] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)

    @property
    def objects(self) -> list[dict[str, Any]]:
        return [entry for _, entries in self.finished for entry in entries]


class Predictor:
    """Writes a model's overlays, label maps and COCO files into `out`."""

    def __init__(
        self,
        model: LoadedModel,
        out: Path,
        score_threshold: float = 0.3,
        tile: int | None = None,
        overlap: float = 0.25,
    ) -> None:
        self.model, self.score_threshold, self.tile, self.overlap = model, score_threshold, tile, overlap
        self.out = output_folder(out)
        self.summary = Summary()

    def run(self, jobs: Sequence[Job]) -> Summary:
        """Bad inputs are reported and passed over. An interrupted run still records what it finished."""
        self.out.claim(self._outputs(jobs), earlier_predictions)
        try:
            for job in tqdm(jobs, unit='file', disable=None, leave=False):
                try:
                    (self._run_video if job.is_video else self._run_image)(job)
                except _INPUT_ERRORS as error:
                    if isinstance(error, WriteError) and getattr(error.__cause__, 'errno', 0) in _DISK_ERRORS:
                        raise
                    problem = error.problem if isinstance(error, ImageError) else str(error).strip() or 'out of memory.'
                    self.summary.failures.append(f'{job.source}: {problem}')
                    tqdm.write(self.summary.failures[-1], file=sys.stderr)
        finally:
            if self.summary.finished:
                self._write_records()
        return self.summary

    def _outputs(self, jobs: Sequence[Job]) -> Iterator[str]:
        semantic = self.model.task == 'semantic'
        yield from [IMAGES] if semantic else [IMAGES, RESULTS]
        for job in jobs:
            yield job.name + (VIDEO if job.is_video else OVERLAY)
            if semantic and job.is_video:
                frames = (self.out.path / (job.name + FRAMES)).glob(f'[0-9]*{LABELS}')
                yield from (f'{job.name}{FRAMES}/{path.name}' for path in frames)
            elif semantic:
                yield from (job.name + LABELS, job.name + GEOTIFF)

    def _run_image(self, job: Job) -> None:
        result = self._predict(self.model.reader.read(job.source))
        record = {'file_name': str(job.source), 'overlay': job.name + OVERLAY}
        picture = Image.fromarray(result.draw(self.score_threshold))
        picture.thumbnail((_LONGEST_JPEG_SIDE, _LONGEST_JPEG_SIDE))
        with self.out.write(record['overlay']) as file:
            picture.save(file, 'JPEG', quality=JPEG_QUALITY)
        if result.label_map is not None and (place := read_georeferencing(job.source)):
            record['geotiff'] = job.name + GEOTIFF
            with self.out.write(record['geotiff']) as file:
                write_geotiff(file, place.as_stored(_labels(result)), place.tags, _PALETTE)
        self._finish(result, record, job.name + LABELS)

    def _run_video(self, job: Job) -> None:
        video = VideoReader(job.source)
        cut_short: list[BaseException] = []

        def pictures() -> Iterator[np.ndarray]:
            try:
                for index, frame in enumerate(tqdm(video, job.source.name, unit='frame', disable=None, leave=False)):
                    result = self._predict(frame.pixels)
                    picture = result.draw(self.score_threshold)
                    record = {'file_name': str(job.source), 'frame': index, 'overlay': job.name + VIDEO}
                    self._finish(result, record, f'{job.name}{FRAMES}/{index:06d}{LABELS}')
                    yield picture, frame.seconds
            except (Stopped, KeyboardInterrupt, *_INPUT_ERRORS) as error:
                cut_short.append(error)  # The frames so far still make a video.

        frames = pictures()
        if (first := next(frames, None)) is not None:
            with self.out.write(job.name + VIDEO) as file, writing_video(file, job.source) as add:
                for picture, seconds in chain([first], frames):
                    add(picture, seconds)
        if cut_short:
            raise cut_short[0]
        if video.problem:
            raise ImageError(job.source, video.problem)

    def _predict(self, image: np.ndarray) -> Result:
        return predict_tiled(self.model, image, self.tile, self.overlap) if self.tile else self.model(image)

    def _finish(self, result: Result, record: dict[str, Any], labels_name: str) -> None:
        """Save the label map if there is one, and add the image or frame to the summary."""
        assert result.image is not None
        height, width = result.image.shape[:2]
        record = {'id': len(self.summary.finished) + 1, 'height': height, 'width': width, **record}
        if result.label_map is not None:
            record['labels'] = labels_name
            image = Image.fromarray(_labels(result))
            if image.mode == 'L':
                image.putpalette(_PALETTE.tobytes())  # which makes the labels visible in a viewer
            with self.out.write(labels_name) as file:
                image.save(file, 'PNG')
        objects = result.above(self.score_threshold).to_coco(record['id'], self.model.category_ids)
        self.summary.finished.append((record, objects))

    def _write_records(self) -> None:
        names = self.model.class_names
        files: dict[str, object] = {}
        if self.model.task == 'semantic':
            ids: Sequence[int] = range(len(names))
        else:
            ids = self.model.category_ids or range(1, len(names) + 1)
            files[RESULTS] = self.summary.objects
        categories = [{'id': number, 'name': name} for number, name in zip(ids, names, strict=True)]
        images = [record for record, _ in self.summary.finished]
        files[IMAGES] = {'info': {}, 'images': images, 'categories': categories, 'annotations': []}
        for name, content in files.items():
            with self.out.write(name) as file:
                file.write(json.dumps(content).encode())


def output_folder(out: Path) -> OutputFolder:
    return OutputFolder(out, 'give --out another folder')


def _labels(result: Result) -> np.ndarray:
    return np.asarray(result.label_map, np.uint8 if len(result.class_names) <= 256 else np.uint16)
