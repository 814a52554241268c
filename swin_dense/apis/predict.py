"""Running a model over files, folders and videos, and writing what it finds."""

import errno
import json
import sys
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import simplejpeg
from PIL import Image
from tqdm import tqdm

from swin_dense.data.formats.coco import PREDICTIONS_MARK
from swin_dense.data.images import ImageError, read_georeferencing
from swin_dense.data.tiff import write_geotiff
from swin_dense.errors import Stopped
from swin_dense.files import OutputFolder, WriteError
from swin_dense.inference.base import BaseModel, Options, Run
from swin_dense.inference.inputs import INPUT_ERRORS
from swin_dense.inference.jobs import (
    FRAMES,
    GEOTIFF,
    IMAGES,
    LABELS,
    OVERLAY,
    RESULTS,
    TABLE,
    VIDEO,
    Job,
    earlier_predictions,
)
from swin_dense.inference.labels import FORMATS, Record, distinct_colours, label_picture
from swin_dense.inference.result import JPEG_QUALITY, Result
from swin_dense.inference.threads import mapped, room_for, thread_count
from swin_dense.inference.video import writing_video
from swin_dense.report.sheet import write_sheet

_LONGEST_JPEG_SIDE = 65500
_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EIO)  # which the next input would meet as well
_COLUMNS = ('uncertainty', 'id', 'file_name', 'frame', 'objects', 'capped', 'overlay', 'labels', 'image')


@dataclass
class Summary:
    records: list[Record] = field(default_factory=list)  # of images.json, in input order
    objects: list[dict[str, Any]] = field(default_factory=list)  # of results.json
    labels: list[Any] = field(default_factory=list)  # what the data set keeps of each record
    failures: dict[Path, str] = field(default_factory=dict)


@dataclass
class _Written:
    """An image or frame whose own files have been written, unless there is an `error`."""

    job: Job
    result: Result
    record: Record
    picture: np.ndarray | None = None  # for the video
    labels: Any = None
    error: Exception | None = None


class Predictor:
    """Writes a model's overlays, label maps and COCO files into `out`, and with `labels` a data set in that format."""

    def __init__(
        self, model: BaseModel, out: Path, jobs: Sequence[Job], options: Options, labels: str | None, overlays: bool
    ) -> None:
        self.model, self.out, self.overlays = model, output_folder(out), overlays
        self.jobs = {job.source: job for job in jobs}
        self.data_set = FORMATS[labels](model, self.out, jobs) if labels else None
        self.prediction = Run(model, options)
        self.palette = distinct_colours(256)
        self.summary = Summary()
        self._stop: BaseException | None = None

    def run(self) -> Summary:
        """Bad inputs are reported and passed over. An interrupted run still records what it finished."""
        self.out.claim(self._outputs(), earlier_predictions)
        ahead = 2 * self.prediction.batch_size
        results = self._results()
        written = mapped(self._write, results, thread_count(ahead), lambda done: room_for(done.result.image, ahead))
        try:
            with closing(results), closing(written):
                for job, group in groupby(written, lambda done: done.job):
                    try:
                        self._collect(job, group)
                    except INPUT_ERRORS as error:
                        self._fail(job.source, error)
        finally:
            if self.summary.records:
                self._write_records()
        if self._stop:
            raise self._stop
        return self.summary

    def _outputs(self) -> Iterator[str]:
        semantic = self.model.task == 'semantic'
        yield from [IMAGES, TABLE] if semantic else [IMAGES, TABLE, RESULTS]
        yield from self.data_set.outputs() if self.data_set else ()
        for job in self.jobs.values():
            if self.overlays:
                yield job.name + (VIDEO if job.is_video else OVERLAY)
            if semantic and job.is_video:
                frames = (self.out.path / (job.name + FRAMES)).glob(f'[0-9]*{LABELS}')
                yield from (f'{job.name}{FRAMES}/{path.name}' for path in frames)
            elif semantic:
                yield from (job.name + LABELS, job.name + GEOTIFF)

    def _results(self) -> Generator[Result, None, None]:
        try:
            for result in self.prediction.stream(list(self.jobs), None, self._fail):
                yield result.above()
        except (Stopped, KeyboardInterrupt) as stop:
            self._stop = stop  # What has been predicted is still written.

    def _fail(self, source: Path, error: Exception) -> None:
        if isinstance(error, WriteError) and getattr(error.__cause__, 'errno', 0) in _DISK_ERRORS:
            raise error
        if source not in self.summary.failures:
            problem = error.problem if isinstance(error, ImageError) else str(error).strip() or 'out of memory.'
            self.summary.failures[source] = problem
            tqdm.write(f'{source}: {problem}', file=sys.stderr)

    def _write(self, result: Result) -> _Written:
        """This runs beside the model, on several threads."""
        assert result.image is not None
        job, (height, width) = self.jobs[result.source], result.image.shape[:2]
        done = _Written(job, result, {'height': height, 'width': width, 'file_name': str(job.source)})
        if job.is_video:
            done.record.update(frame=result.frame, seconds=round(result.seconds or 0, 6))
        done.record['uncertainty'] = round(result.uncertainty, 4)
        try:
            if self.overlays and job.is_video:
                done.record['overlay'], done.picture = job.name + VIDEO, result.draw()
            elif self.overlays:
                done.record['overlay'] = job.name + OVERLAY
                self._write_overlay(result, job.name + OVERLAY)
            if result.label_map is None:
                done.record.update(objects=len(result), capped=result.capped)
            else:
                self._write_label_map(job, result, done.record)
            if self.data_set:
                solid = np.flatnonzero((result.boxes[:, 2:] > result.boxes[:, :2]).all(axis=1))
                done.record['image'], done.labels = self.data_set.add(job, result.take(solid))
        except INPUT_ERRORS as error:
            done.error = error
        return done

    def _write_overlay(self, result: Result, name: str) -> None:
        picture = result.draw()
        if max(picture.shape) > _LONGEST_JPEG_SIDE:
            (small := Image.fromarray(picture)).thumbnail((_LONGEST_JPEG_SIDE, _LONGEST_JPEG_SIDE))
            picture = np.array(small)
        with self.out.write(name) as file:
            file.write(simplejpeg.encode_jpeg(picture, JPEG_QUALITY, colorsubsampling='420', fastdct=True))

    def _write_label_map(self, job: Job, result: Result, record: Record) -> None:
        picture = label_picture(result, self.palette)
        record['labels'] = f'{job.name}{FRAMES}/{result.frame:06d}{LABELS}' if job.is_video else job.name + LABELS
        with self.out.write(record['labels']) as file:
            picture.save(file, 'PNG', compress_level=3)
        if not job.is_video and (place := read_georeferencing(job.source)):
            record['geotiff'] = job.name + GEOTIFF
            with self.out.write(record['geotiff']) as file:
                write_geotiff(file, place.as_stored(np.asarray(picture)), place.tags, self.palette)

    def _collect(self, job: Job, group: Iterable[_Written]) -> None:
        """Record one input's images in their order, and make a video of them if they are frames."""
        with ExitStack() as stack:
            add = None
            try:
                for done in group:
                    if done.error:
                        self._fail(job.source, done.error)
                        continue
                    self._record(done)
                    if done.picture is not None:
                        if add is None:
                            file = stack.enter_context(self.out.write(job.name + VIDEO))
                            add = stack.enter_context(writing_video(file, job.source))
                        add(done.picture, done.record['seconds'])
            except (Stopped, KeyboardInterrupt):
                stack.close()  # The frames so far still make a video.
                raise

    def _record(self, done: _Written) -> None:
        number = len(self.summary.records) + 1
        objects = done.result.to_coco(number, self.model.category_ids)
        self.summary.labels.append(done.labels)
        self.summary.records.append({'id': number, **done.record})
        self.summary.objects += objects

    def _write_records(self) -> None:
        names, files = self.model.class_names, {}
        if self.model.task == 'semantic':
            ids: Sequence[int] = range(len(names))
        else:
            ids = self.model.category_ids or range(1, len(names) + 1)
            files[RESULTS] = json.dumps(self.summary.objects).encode()
        categories = [{'id': number, 'name': name} for number, name in zip(ids, names, strict=True)]
        ranked = sorted(self.summary.records, key=lambda record: -record['uncertainty'])
        content = {'info': {'description': PREDICTIONS_MARK}, 'images': ranked, 'categories': categories}
        files[IMAGES] = json.dumps(content | {'annotations': []}).encode()
        if self.data_set:
            texts = self.data_set.describe(ranked, [self.summary.labels[record['id'] - 1] for record in ranked])
            files |= {name: text.encode() for name, text in zip(self.data_set.listings, texts, strict=True)}
        for name, data in files.items():
            with self.out.write(name) as file:
                file.write(data)
        columns = [name for name in _COLUMNS if any(name in record for record in ranked)]
        write_sheet(self.out.path / TABLE, [{name: record.get(name) for name in columns} for record in ranked])


def output_folder(out: Path) -> OutputFolder:
    return OutputFolder(out, 'give --out another folder')
