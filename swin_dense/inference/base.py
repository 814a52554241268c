"""What every loaded model does around its network: reading, batches, tiles, thresholds and streams."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import numpy as np
from tqdm import tqdm

from swin_dense.apis.tiling import check_tiling, join_tiles
from swin_dense.data.bands import Reader
from swin_dense.data.spec import Kind
from swin_dense.errors import UserError, check_counts, check_detection_cap, logger
from swin_dense.inference.inputs import (
    INPUT_ERRORS,
    Input,
    count_images,
    is_one_image,
    list_sources,
    read_input,
    read_inputs,
)
from swin_dense.inference.result import SCORE_THRESHOLD, Result
from swin_dense.inference.threads import HELD_BYTES
from swin_dense.inference.uncertainty import of_scores
from swin_dense.wording import naming_arguments

OnError = Callable[[Any, Exception], object]
_ARGUMENTS = ('score_threshold', 'tile', 'tile_overlap', 'max_detections', 'batch_size', 'device', 'cfg_options')


@dataclass(frozen=True)
class Options:
    """None leaves the choice to the model."""

    score_threshold: float | None = None
    tile: int | None = None  # 0 is for whole images
    tile_overlap: float = 0.25
    max_detections: int | None = None
    batch_size: int | None = None

    def __post_init__(self) -> None:
        check_counts(max_detections=self.max_detections, batch_size=self.batch_size, tile=self.tile or None)
        check_tiling(self.tile or None, self.tile_overlap)
        threshold = self.score_threshold
        if threshold is not None and not (isinstance(threshold, Real) and 0 <= threshold <= 1):
            raise UserError(f'--score-threshold must be from 0 to 1, not {threshold!r}.')


class BaseModel(ABC):
    """Call it with an image for a `Result`, or with several for a list. `stream` takes folders and videos too.

    A subclass sets these attributes and supplies `infer`.
    """

    task: Kind
    class_names: Sequence[str]
    category_ids: list[int] | None = None
    reader: Reader = Reader()
    tile: int | None = None  # that of a model which was trained on crops of large images
    score_threshold: float = SCORE_THRESHOLD  # the one that scored best in validation
    detection_cap: int | None = None  # the most objects that `infer` gives for an image, where that is known
    batch_size: int = 1

    @abstractmethod
    def infer(self, images: Sequence[np.ndarray]) -> list[Result]:
        """Predict images of one size, as `reader.read` gives them, each in one piece. `Result.image` is set later."""

    def with_cap(self, cap: int) -> 'BaseModel':
        """The same model with a higher `detection_cap`."""
        raise UserError(
            f'--max-detections is {cap}, but this file gives at most {self.detection_cap} objects. '
            f'Export it again with --cfg-options max_detections={cap}'
        )

    def __call__(
        self,
        source: Any,
        *,
        score_threshold: float | None = None,
        tile: int | None = None,
        tile_overlap: float = 0.25,
        max_detections: int | None = None,
        batch_size: int | None = None,
    ) -> Any:
        """Predict a path, a file's bytes, a PIL image, an (H, W, C) array or a (C, H, W) tensor, or a list of them.

        score_threshold: drop the objects below it. Without it all are kept, and the model's own threshold is drawn.
        tile, tile_overlap: predict in squares of this side that share this much of it. 0 is for whole images.
        max_detections: the most objects in an image.
        batch_size: the most images or tiles of one size that run at once.
        """
        with naming_arguments(_ARGUMENTS):
            run = Run(self, Options(score_threshold, tile, tile_overlap, max_detections, batch_size))
            alone, fleeting = is_one_image(source), isinstance(source, Iterator)
            inputs = (read_input(item, self.reader, fleeting) for item in ([source] if alone else source))
            results = list(run.results(inputs))
        return results[0] if alone else results

    def stream(
        self,
        sources: Any,
        *,
        score_threshold: float | None = None,
        tile: int | None = None,
        tile_overlap: float = 0.25,
        max_detections: int | None = None,
        batch_size: int | None = None,
        progress: bool | None = None,
        on_error: OnError | None = None,
    ) -> Generator[Result, None, None]:
        """Yield a `Result` for each image of a folder, a video or any iterable, in order and in bounded memory.

        progress: whether to show a bar; by default in a terminal or a notebook.
        on_error: called with the source and the error of a bad input, which is then passed over instead of raised.
        The other arguments are those of a call.
        """
        with naming_arguments(_ARGUMENTS):
            run = Run(self, Options(score_threshold, tile, tile_overlap, max_detections, batch_size))
            listed = list_sources(sources)

        def results() -> Generator[Result, None, None]:
            with naming_arguments(_ARGUMENTS):
                yield from run.stream(listed, progress, on_error)

        return results()


class Run:
    """A model with the options of one call."""

    def __init__(self, model: BaseModel, options: Options) -> None:
        self.model, self.options, cap = model, options, options.max_detections
        check_detection_cap(cap, model.task != 'semantic')
        if model.task == 'semantic' and options.score_threshold:
            logger.warning('--score-threshold drops nothing here, since this model labels every pixel.')
        self.network = model.with_cap(cap) if cap and cap > (model.detection_cap or cap) else model
        self.tile = model.tile if options.tile is None else options.tile
        if not self.tile and options.tile_overlap != Options.tile_overlap:
            logger.warning('--tile-overlap changes nothing here, since images are predicted whole. Add --tile SIZE.')
        self.batch_size = options.batch_size or model.batch_size
        self.threshold = model.score_threshold if options.score_threshold is None else options.score_threshold

    def stream(
        self, sources: Iterable[Any], progress: bool | None, on_error: OnError | None
    ) -> Generator[Result, None, None]:
        """`sources` is what `list_sources` gives."""
        if progress is None:
            progress = 'ipykernel' in sys.modules or bool(sys.stderr and sys.stderr.isatty())
        bar = _Bar(total=count_images(sources) if progress else None, unit='image', disable=not progress, leave=False)
        with bar, closing(read_inputs(sources, self.model.reader, 2 * self.batch_size)) as inputs:
            for result in self.results(inputs, on_error):
                bar.update()
                yield result

    def results(self, inputs: Iterable[Input], on_error: OnError | None = None) -> Iterator[Result]:
        for chunk in _chunks(inputs, self.batch_size, lambda item: item.size):
            try:
                results = self._predict(chunk)
            except INPUT_ERRORS as error:
                if len(chunk) > 1:  # One at a time, the fault falls on its own input.
                    yield from (result for item in chunk for result in self.results([item], on_error))
                elif on_error:
                    on_error(chunk[0].source, error)
                else:
                    raise
            else:
                yield from results

    def _predict(self, chunk: list[Input]) -> list[Result]:
        images = [item.image() for item in chunk]
        whole = self._in_batches(image for image in images if not self._is_tiled(image))
        found = [self._in_tiles(image) if self._is_tiled(image) else next(whole) for image in images]
        return list(map(self._finish, found, chunk))

    def _is_tiled(self, image: np.ndarray) -> bool:
        return bool(self.tile and max(image.shape[:2]) > self.tile)

    def _in_tiles(self, image: np.ndarray) -> Result:
        return join_tiles(self._in_batches, image, self.tile or 0, self.options.tile_overlap)

    def _in_batches(self, images: Iterable[np.ndarray]) -> Iterator[Result]:
        """Only images of one size share a batch, since padding would make each result depend on the others."""
        for chunk in _chunks(images, self.batch_size, lambda image: image.nbytes):
            shapes = {image.shape for image in chunk}
            found = {shape: iter(self._infer([image for image in chunk if image.shape == shape])) for shape in shapes}
            yield from (self._capped(next(found[image.shape]), self.network.detection_cap) for image in chunk)

    def _infer(self, images: list[np.ndarray]) -> list[Result]:
        with suppress(*INPUT_ERRORS if len(images) > 1 else ()):  # Memory may suffice for one image, and not for all.
            return self.network.infer(images)
        return [result for image in images for result in self.network.infer([image])]

    def _capped(self, result: Result, cap: int | None) -> Result:
        if not cap or len(result) < cap:
            return result
        kept = result.take(np.sort(np.argsort(-result.scores, kind='stable')[:cap]))
        return replace(kept, capped=result.capped or bool(kept.scores.min() >= self.threshold))

    def _finish(self, result: Result, item: Input) -> Result:
        if result.label_map is None:
            result.uncertainty = of_scores(result.scores, self.model.score_threshold)
        result = replace(
            self._capped(result, self.options.max_detections),
            image=self.model.reader.show(item.image()),
            source=item.source,
            frame=item.frame,
            seconds=item.seconds,
            score_threshold=self.threshold,
        )
        return result if self.options.score_threshold is None else result.above()


class _Bar(tqdm):
    monitor_interval = 0  # or else tqdm starts a thread that never ends


def _chunks[Item](items: Iterable[Item], count: int, size: Callable[[Item], int]) -> Iterator[list[Item]]:
    """Lists of `count` items, or fewer where they are large."""
    chunk: list[Item] = []
    for item in items:
        chunk.append(item)
        if len(chunk) == count or sum(map(size, chunk)) >= HELD_BYTES:
            yield chunk
            chunk = []
    if chunk:
        yield chunk
