"""Finding validation images that are copies of training images, which make scores too high."""

import hashlib
import os
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from swin_dense.data.folder import Folder
from swin_dense.data.images import JPEG_FORMATS, open_image, orientation, read_image, upright
from swin_dense.data.names import UploadName
from swin_dense.data.spec import DatasetSpec, Sample, relative_path

# Comparing pixels takes decoding every image, so by default only this much is compared.
MAX_DECODED_IMAGES, MAX_DECODED_BYTES = 3000, 2**29
_REMEDY = 'so scores will be too high. Remove it from one split.'


def same_bytes(train: list[Path], val: list[Path]) -> list[tuple[list[Path], list[Path]]]:
    """The groups of equal files that span both lists. Few are read whole: a size or a sample tells most apart."""
    groups = [(train, val)]
    for key in (os.path.getsize, _once_per_file(_middle), _once_per_file(_digest)):
        groups = [smaller for group in groups for smaller in _divide(*group, key)]
    return groups


def report_copies(folder: Folder, spec: DatasetSpec) -> None:
    try:
        groups = same_bytes(*([sample.path for sample in spec.splits[split]] for split in ('train', 'val')))
    except OSError as error:
        return folder.report('error', error.filename, f'cannot be opened: {error.strerror}.')
    for originals, copies in groups:
        same = set(originals)
        for path in copies:
            what = 'in both splits' if path in same else f'a copy of {relative_path(originals[0], spec.root)}'
            spec.copies.add(path)
            folder.report(
                'warning', path, f'{path.name} is {what}, {_REMEDY}', 'validation images that are also trained on'
            )


def _divide(train: list[Path], val: list[Path], key: Callable[[Path], Hashable]) -> list[tuple[list[Path], list[Path]]]:
    groups: dict[Hashable, tuple[list[Path], list[Path]]] = defaultdict(lambda: ([], []))
    for path in val:
        groups[key(path)][1].append(path)
    for path in train:
        if group := groups.get(key(path)):
            group[0].append(path)
    return [group for group in groups.values() if group[0]]


def _once_per_file(read: Callable[[Path], bytes]) -> Callable[[Path], bytes]:
    """Links to one file are read once."""
    known: dict[Hashable, bytes] = {}

    def cached(path: Path) -> bytes:
        status = path.stat()
        identity = (status.st_dev, status.st_ino) if status.st_ino else path
        return known.get(identity) or known.setdefault(identity, read(path))

    return cached


def _middle(path: Path) -> bytes:
    with path.open('rb', buffering=0) as file:
        file.seek(path.stat().st_size // 2)
        return hashlib.sha256(file.read(4096)).digest()


def _digest(path: Path) -> bytes:
    with path.open('rb') as file:
        return hashlib.file_digest(file, 'sha256').digest()


def report_look_alikes(folder: Folder, spec: DatasetSpec, every_image: bool = False) -> None:
    """Report pictures that were saved again or resized. Thumbnails propose a pair, and a closer look decides."""
    train, val = spec.splits['train'], [sample for sample in spec.splits['val'] if sample.path not in spec.copies]
    if val and not (every_image or _affordable(train + val)):
        names = [UploadName.of(sample.path.stem.partition('.rf.')[0]).key for sample in train + val]
        shared = set(sorted(set(names[: len(train)]) & set(names[len(train) :]))[: MAX_DECODED_IMAGES // 4])
        chosen = {id(sample) for sample, name in zip(train + val, names, strict=True) if name in shared}
        train, val = ([sample for sample in samples if id(sample) in chosen] for samples in (train, val))
        message = 'the set is large, so resized or re-encoded copies are looked for only among images of one name.'
        folder.report('note', '', f'{message} --compare-all decodes and compares every image.')
        if not _affordable(train + val):
            return
    for copy, original in _proposals(folder, train, val) if train and val else ():
        if copy.path not in spec.copies and _are_alike(copy, original):
            spec.copies.add(copy.path)
            message = f'{copy.path.name} looks the same as {relative_path(original.path, spec.root)}, {_REMEDY}'
            folder.report('warning', copy.path, message, 'validation images that look like training images')


def _affordable(samples: list[Sample]) -> bool:
    return len(samples) <= MAX_DECODED_IMAGES and sum(s.path.stat().st_size for s in samples) <= MAX_DECODED_BYTES


def _proposals(folder: Folder, train: list[Sample], val: list[Sample]) -> Iterator[tuple[Sample, Sample]]:
    """Each validation image with its nearest training images, if they are near."""

    def thumbnails(samples: list[Sample]) -> tuple[list[Sample], np.ndarray]:
        found = folder.read_each(thumbnail, [sample.path for sample in samples])
        rows = np.array([small.ravel() - 128 for small in found if small is not None], np.float32)
        return [sample for sample, small in zip(samples, found, strict=True) if small is not None], rows

    (train, known), (val, asked) = thumbnails(train), thumbnails(val)
    norms = (known**2).sum(-1)
    for start in range(0, len(val) if train else 0, 64):
        rows = asked[start : start + 64]
        errors = (norms - 2 * rows @ known.T + (rows**2).sum(1, keepdims=True)) / known.shape[1]
        for sample, row in zip(val[start : start + 64], errors, strict=True):
            near = np.flatnonzero(row <= 8**2)
            yield from ((sample, train[index]) for index in near[np.argsort(row[near])[:2]])


def _are_alike(first: Sample, second: Sample) -> bool:
    """Compression leaves faint noise everywhere. Another frame of a still scene differs clearly in some place."""
    width, height = min(first.width, second.width), min(first.height, second.height)
    size = (max(1, min(width // 2, 128)), max(1, min(height // 2, 128)))
    a, b = (thumbnail(sample.path, size) for sample in (first, second))
    difference = a - b - (a - b).mean()
    noise = np.sqrt((difference**2).mean())
    return bool(noise <= min(4, 0.25 * a.std()) and np.abs(cv2.blur(difference, (3, 3))).max() <= 10)


def thumbnail(source: Path | Image.Image, size: tuple[int, int] = (16, 16)) -> np.ndarray:
    """The upright picture in grey levels from 0 to 255, squeezed to (width, height)."""
    grey = None
    if isinstance(source, Path) and source.suffix.lower() in ('.jpg', '.jpeg'):
        with open_image(source) as image:
            if image.format in JPEG_FORMATS:
                image.draft('L', (4 * max(size), 4 * max(size)))  # JPEG decodes faster at a fraction of its size
                grey = upright(np.asarray(image.convert('L')), orientation(image))
    if grey is None:
        grey = cv2.cvtColor(read_image(source), cv2.COLOR_RGB2GRAY)
    return np.asarray(Image.fromarray(grey).resize(size, Image.Resampling.BICUBIC), np.float32)
