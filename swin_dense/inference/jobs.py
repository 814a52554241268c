"""Which files `predict` reads, and what its outputs are called."""

import json
import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from swin_dense.data.images import IMAGE_SUFFIXES, list_files
from swin_dense.errors import UserError
from swin_dense.inference.video import VIDEO_SUFFIXES, is_video

# Endings of their own keep outputs from meeting a photograph or a label map that already lies in the output folder.
OVERLAY, VIDEO, LABELS, GEOTIFF = _ENDINGS = ('.overlay.jpg', '.overlay.mp4', '.labels.png', '.labels.tif')
FRAMES, IMAGES, TABLE, RESULTS = '.frames', 'images.json', 'images.csv', 'results.json'
_NAMED = 3  # skipped files of one suffix


@dataclass(frozen=True)
class Job:
    source: Path
    name: str  # what its outputs are called in the output folder, less their endings

    @property
    def is_video(self) -> bool:
        return is_video(self.source)


def plan_jobs(inputs: Sequence[Path], out: Path, say: Callable[[str], object] = print) -> list[Job]:
    """List each input file once, with an output name that is neither another's nor that of any input."""
    found: dict[str, tuple[Path, str]] = {}
    for given in inputs:
        for source, name in expand(given, say):
            found.setdefault(os.path.realpath(source), (source, name))
    for record in (out / RESULTS, out / IMAGES):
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
            targets = {os.path.realpath(out / f'{name}{ending}').casefold() for ending in (*_ENDINGS, FRAMES)}
            if taken.isdisjoint(targets):
                break
        taken |= targets
        jobs.append(Job(source, name))
    return jobs


def expand(given: Path, say: Callable[[str], object]) -> list[tuple[Path, str]]:
    """A file, or the images and videos in a folder, each with its name from there on, less the suffix."""
    if not given.exists():
        raise UserError(f'There is no file or folder {given}. Check the path.')
    if not given.is_dir():
        return [(given, given.stem)]
    sources, suffixes = [], IMAGE_SUFFIXES | VIDEO_SUFFIXES
    skipped: dict[str, list[str]] = {}
    for file in map(Path, list_files(given)):
        if file.name.endswith(_ENDINGS):
            skipped.setdefault("named like predict's outputs", []).append(str(given / file))
        elif file.suffix.lower() not in suffixes:
            skipped.setdefault(f'not an image or video type ({file.suffix or "no suffix"})', []).append(
                str(given / file)
            )
        else:
            sources.append((given / file, file.with_suffix('').as_posix()))
    for reason, names in skipped.items():
        more = f' and {len(names) - _NAMED} more' if len(names) > _NAMED else ''
        say(f'Skipped, {reason}: {", ".join(names[:_NAMED])}{more}')
    if not sources:
        raise UserError(f'{given} holds no images or videos, such as .jpg, .png, .tif or .mp4 files.')
    return sources


def earlier_predictions(out: Path) -> Iterator[str]:
    """The files of earlier runs, where an images.json of ours shows that there were any."""
    content = json.loads((out / IMAGES).read_bytes())
    listed = [image[key] for image in content['images'] for key in ('labels', 'geotiff') if key in image]
    if (
        content['annotations']
        or not content['images']
        or not all(image.keys() & {'overlay', 'uncertainty'} for image in content['images'])
    ):
        return
    yield from (IMAGES, *listed) if listed else (IMAGES, RESULTS)
    if content['info']:  # Release 0.1 wrote neither that nor a table.
        yield TABLE
    for name in list_files(out):
        if name.endswith((OVERLAY, VIDEO)):
            yield name
            if listed:
                yield name.removesuffix(OVERLAY) + LABELS
