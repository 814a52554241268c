"""Finding the images that a label file names, wherever the export put them, and never another picture instead."""

import os
import re
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path

from swin_dense.data.folder import Folder
from swin_dense.data.images import is_image
from swin_dense.data.names import (
    IMAGE_WORD,
    MASK_WORD,
    SPLIT_WORD,
    UploadName,
    fold,
    is_absolute,
    is_mask_folder,
    name_of,
    named_split,
    parent_of,
    stem_of,
    without_suffix,
)

_GENERAL_WORD = re.compile(r'(?<![a-z])(data|dataset|default|photos?|pictures?|upload|xmls?|jsons?)(?![a-z])')
_COUNTER = re.compile(r'(img|image|frame|dsc|dji)?[\W_]*\d{1,6}')  # a name that every camera and video gives anew
_FEW = 16


@dataclass(slots=True)
class Match:
    """The outcome for one name."""

    name: str
    depth: int  # how many parts at the end of the name the candidates share
    candidates: list[str]  # the best first
    image: str | None = None
    problem: str = 'is missing. Add it, or remove its labels.'


class ImageFinder:
    """Exports keep paths from another machine, so the search goes by the end of a path.

    Among files of one name the winner has the most of the stated path, then the split of the label file, then the
    place nearest to it. A name without an image's suffix fits any.
    """

    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self._owners: dict[str, str] = {}

    def locate(self, file: str, names: Sequence[str]) -> list[Path | None]:
        """The path of each name in `file`. One that is missing or unclear is reported, and None."""
        return [self.claim(file, match) for match in self.match(file, names)]

    def claim(self, file: str, match: Match) -> Path | None:
        """Take the image for the labels in `file`, or report why not."""
        if match.image is None:
            self.folder.report_missing(file, match.name, match.problem)
            return None
        other = self._owners.setdefault(match.image, match.name)
        if other != match.name and not _same_name(other, match.name):
            message = f'both {other} and {match.name} lead to {match.image}. Add the one that is missing.'
            self.folder.report('error', file, message, 'missing images')
            return None
        return self.folder.root / match.image

    def match(self, file: str, names: Sequence[str], stated: bool = True) -> list[Match]:
        """Reports nothing. Without `stated`, the names' folders are those of label files, and need not hold images."""
        names = [name.replace('\\', '/').removeprefix('./') for name in names]
        # val/1.jpg must not stand in for a missing train/1.jpg. But all splits may draw on one folder called train.
        split = named_split(file)
        matches = [self._search(file, name, split) for name in names]
        if split and stated and not any(match.candidates for match in matches):
            matches = [self._search(file, name, None) for name in names]
        groups = defaultdict(list)
        for match in matches:
            _choose(file, match)
            groups[parent_of(match.name)].append(match)
        for place, group in groups.items():
            self._refuse_namesakes(file, place, [match for match in group if match.image], stated)
        for match in matches:
            self._follow_stated_path(file, match)
        return matches

    @cached_property
    def _by_ending(self) -> dict[str, list[str]]:
        index = defaultdict(list)
        for image in self.folder.images:
            parts = fold(without_suffix(image)).split('/')
            for start in range(len(parts)):
                index['/'.join(parts[start:])].append(image)
        return index

    @cached_property
    def _by_upload(self) -> dict[str, list[str]]:
        index = defaultdict(list)
        for image in self.folder.images:
            index[UploadName.of(stem_of(image)).key].append(image)
        return index

    def _search(self, file: str, name: str, split: str | None) -> Match:
        stem = without_suffix(name) if is_image(name) else name
        suffix, allowed = name[len(stem) :].lower(), (None, split, named_split(parent_of(name)))

        def possible(images: list[str]) -> list[str]:
            images = [image for image in _nearest(images, file) if image.lower().endswith(suffix)]
            return [image for image in images if named_split(parent_of(image)) in allowed] if split else images

        parts = fold(stem).split('/')
        for start in range(len(parts)):
            if (images := self._by_ending.get('/'.join(parts[start:]))) and (images := possible(images)):
                return Match(name, len(parts) - start, images)
        upload = UploadName.of(name_of(stem))
        images = possible(self._by_upload.get(upload.key, []))
        return Match(name, 1, [image for image in images if upload.fits(UploadName.of(stem_of(image)))])

    def _refuse_namesakes(self, file: str, place: str, group: list[Match], stated: bool) -> None:
        """The images of one stated folder lie together. An odd one out, or one from a folder like it, is not theirs."""
        won = Counter(parent_of(match.candidates[0]) for match in group)
        lost = Counter(parent_of(image) for match in group for image in match.candidates[1:])
        depths = Counter(match.depth for match in group)
        deepest = max(depths, default=0)
        in_masks = sum(count for home, count in won.items() if is_mask_folder(home))
        last, binding = fold(name_of(place)), stated and not is_absolute(place)
        present = binding and any(os.path.isdir(self.folder.root / top / place) for top in ('', parent_of(file)))
        for match in group:
            home = parent_of(match.candidates[0])
            moved = match.depth == 1 and _is_particular(last) and last not in fold(home).split('/')
            other = fold(name_of(home))
            counter = binding and moved and _COUNTER.fullmatch(stem_of(match.name).lower())
            if (
                won[home] <= lost[home]
                or (match.depth < deepest and depths[deepest] >= len(group) / 2 and (moved or match.depth > 1))
                or (is_mask_folder(home) and in_masks <= len(group) / 2)
                or (moved and (present or re.sub(r'\d+', '0', last) == re.sub(r'\d+', '0', other)))
                or (counter and _is_particular(other))
            ):
                match.image = None
                match.problem = (
                    f'is missing, and {match.candidates[0]} may be another picture. Add it, or state that path.'
                )

    def _follow_stated_path(self, file: str, match: Match) -> None:
        """A path that leads to a file wins, unless the folder has its own copy of that file."""
        if match.image and not match.name.startswith(('/', '../')) and ':' not in match.name:
            return
        for top in (parent_of(file), ''):
            path = os.path.normpath(self.folder.root / top / match.name)
            if os.path.isfile(path):
                copy = match.image and self.folder.root / match.image
                if not (copy and copy.is_file() and copy.stat().st_size == os.path.getsize(path)):
                    match.image = Path(path).as_posix().removeprefix(f'{self.folder.root.as_posix()}/')
                return


def _choose(file: str, match: Match) -> None:
    def rank(image: str) -> tuple[int, ...]:
        parts, place = image.split('/'), parent_of(image)
        return (
            _shared(parts[::-1], match.name.split('/')[::-1]),
            not is_mask_folder(place),
            named_split(place) == named_split(file),
            _shared(parts, file.split('/')),
            sum(part in file for part in parts[:-1]),  # images/default for instances_default.json
            -len(parts),
        )

    if len(match.candidates) > 1:
        first, second, *_ = match.candidates = sorted(match.candidates, key=rank, reverse=True)
        if rank(first) == rank(second):
            match.problem = f'could be {first} or {second}. State its folder, or remove one.'
            return
    match.image = match.candidates[0] if match.candidates else None


def _nearest(images: list[str], file: str) -> list[str]:
    """Of many namesakes, as when each video has a folder, those under the closest folder above `file` that has any."""
    place = file
    while len(images) > _FEW and (place := parent_of(place)):
        if below := images[bisect_left(images, f'{place}/') : bisect_left(images, f'{place}0')]:  # '0' follows '/'
            return below
    return images


@lru_cache(maxsize=4096)
def _is_particular(name: str) -> bool:
    """Whether a folder's name tells its pictures from others, as cam1 does and images or train2017 does not."""
    return bool(name.strip('.')) and not any(
        word.search(name) for word in (IMAGE_WORD, MASK_WORD, SPLIT_WORD, _GENERAL_WORD)
    )


def _same_name(first: str, second: str) -> bool:
    """Whether one is the other with more of its path."""
    return f'/{first}'.endswith(f'/{second}') or f'/{second}'.endswith(f'/{first}')


def _shared(first: list[str], second: list[str]) -> int:
    """The length of the common start."""
    pairs = list(zip(first, second, strict=False))
    return next((index for index, (a, b) in enumerate(pairs) if a != b), len(pairs))
