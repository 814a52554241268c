"""What a model is given, from files and videos to bytes and tensors, as a stream of decoded images."""

import os
import sys
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import cv2
import numpy as np
from PIL import Image

from swin_dense.data.bands import Reader
from swin_dense.data.images import ImageError
from swin_dense.errors import UserError, logger
from swin_dense.inference.jobs import expand
from swin_dense.inference.threads import mapped, prefetched, room_for, thread_count
from swin_dense.inference.video import VideoReader, is_video, stated_frames

# What one input can cause and the next need not. PyTorch lacks memory with a RuntimeError.
INPUT_ERRORS = (ValueError, RuntimeError, MemoryError, cv2.error)
_BYTES = bytes | bytearray | memoryview
_PATH = str | os.PathLike


@dataclass
class Input:
    """An image or a frame. It has either `values`, as the reader gives them, or the `error` that reading ended in."""

    source: Any
    values: np.ndarray | None = None
    error: Exception | None = None
    frame: int | None = None
    seconds: float | None = None

    def image(self) -> np.ndarray:
        if self.values is None:
            assert self.error
            raise self.error
        return self.values

    @property
    def size(self) -> int:
        return 0 if self.values is None else self.values.nbytes


def is_one_image(source: Any) -> bool:
    """As opposed to several: a list or other iterable, or an array with a batch axis."""
    if isinstance(source, np.ndarray) or _is_tensor(source):
        return source.ndim != 4
    return isinstance(source, _PATH | _BYTES) or hasattr(source, 'read') or not isinstance(source, Iterable)


def list_sources(sources: Any) -> Iterable[Any]:
    """Put each folder's files in its place. The result is a list, unless `sources` may only be walked once."""
    sources = [sources] if is_one_image(sources) else sources
    flat = (item for source in sources for item in _unfold(source))
    return list(flat) if isinstance(sources, list | tuple) else flat


def count_images(sources: Iterable[Any]) -> int | None:
    """How many images and frames `list_sources` leads to, if that can be told."""
    if not isinstance(sources, list):
        return None
    counts = [stated_frames(Path(source)) if _kind(source) == 'video' else 1 for source in sources]
    return sum(counts) if all(counts) else None


def read_inputs(sources: Iterable[Any], reader: Reader, ahead: int) -> Generator[Input, None, None]:
    """Decode the files of a list and the frames of videos on other threads, up to `ahead` images in advance.

    An iterator's item is read before the next is asked for, since a camera or a loop may reuse its array or file.
    """

    def room(item: Input) -> int:
        return room_for(item.values, ahead)

    for kind, group in groupby(sources, _kind):
        if kind == 'video':
            for path in group:
                yield from prefetched(_frames(path, reader), room)
        elif kind == 'file' and isinstance(sources, list):
            yield from mapped(partial(read_input, reader=reader), group, thread_count(ahead), room)
        else:
            yield from (read_input(source, reader, copy=not isinstance(sources, list)) for source in group)


def read_input(source: Any, reader: Reader, copy: bool = False) -> Input:
    name = source if isinstance(source, _PATH) else getattr(source, 'filename', None) or None
    try:
        values = _read(source, reader)
        return Input(name, values.copy() if copy and name is None else values)
    except INPUT_ERRORS as error:
        return Input(name, error=error)


def _kind(source: Any) -> str:
    return 'object' if not isinstance(source, _PATH) else 'video' if is_video(source) else 'file'


def _read(source: Any, reader: Reader) -> np.ndarray:
    if isinstance(source, _PATH) and (is_video(source) or os.path.isdir(source)):
        raise UserError(f'{source} is not one image. For a folder or a video, loop over model.stream(...).')
    if isinstance(source, _PATH | np.ndarray | Image.Image):
        return reader.read(source)  # type: ignore[arg-type]
    if _is_tensor(source):
        return reader.read(_as_array(source, reader))
    if isinstance(content := source.read() if hasattr(source, 'read') else source, _BYTES):
        return _read_bytes(content, reader)
    kinds = 'a path, the bytes of a file, a binary file, a PIL image, an array or a tensor'
    raise UserError(f'An image is {kinds}, not {type(source).__name__}.')


def _read_bytes(content: bytes | bytearray | memoryview, reader: Reader) -> np.ndarray:
    """By way of a file, so that every format is decoded and checked as it is on the disk."""
    with TemporaryDirectory() as folder:
        (path := Path(folder, 'image')).write_bytes(content)
        try:
            return reader.read(path)
        except ImageError as error:
            raise ImageError('the bytes given', error.problem) from error


def _is_tensor(source: Any) -> bool:
    torch = sys.modules.get('torch')  # An exported file runs without it.
    return torch is not None and isinstance(source, torch.Tensor)


def _as_array(tensor: Any, reader: Reader) -> np.ndarray:
    """Channels come first, as in torchvision, unless only the last axis can hold them."""
    tensor = tensor.detach().cpu()
    values = (tensor.float() if tensor.is_floating_point() and tensor.element_size() < 4 else tensor).numpy()
    if not reader.scaling and values.min(initial=0) <= -0.5:
        raise UserError('The tensor has negative values. The model normalises by itself: give it 0 to 1, or 0 to 255.')
    bands = (len(reader.scaling.low),) if reader.scaling else (1, 3, 4)
    if values.ndim == 3 and (values.shape[0] in bands or values.shape[2] not in bands):
        return np.ascontiguousarray(values.transpose(1, 2, 0))
    return values


def _unfold(source: Any) -> Iterator[Any]:
    if isinstance(source, _PATH) and os.path.isdir(source):
        yield from (path for path, _ in expand(Path(source), logger.warning))
    elif getattr(source, 'ndim', 0) == 4:  # such as a data loader's batch
        yield from source
    else:
        yield source


def _frames(path: Any, reader: Reader) -> Generator[Input, None, None]:
    video = VideoReader(Path(path))
    try:
        with closing(iter(video)) as frames:
            for frame in frames:
                yield Input(path, reader.read(frame.pixels), frame=frame.number, seconds=frame.seconds)
    except INPUT_ERRORS as error:
        yield Input(path, error=error)
    else:
        if video.problem:
            yield Input(path, error=ImageError(path, video.problem))
