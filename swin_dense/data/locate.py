"""Finding the images that an annotation file names, wherever the export put them."""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from swin_dense.data.folder import Folder, name_of, named_split, parent_of
from swin_dense.data.pairs import is_mask_folder


def locate_images(folder: Folder, file: str, names: Sequence[str]) -> list[Path | None]:
    """The path of each name in the annotation file `file`. One that is missing or unclear is reported, and None.

    Exports keep paths from another machine, so the search goes by file name. Among files of one name the winner has
    the most of the given path, then the split of the annotation file, then the place nearest to it.
    """
    by_name = defaultdict(list)
    for candidate in folder.files:
        by_name[_fold(name_of(candidate))].append(candidate)
    names = [name.replace('\\', '/') for name in names]
    found = [by_name.get(_fold(name_of(name)), []) for name in names]
    split = named_split(file)

    def belongs(candidate: str, name: str) -> bool:
        return named_split(parent_of(candidate)) in (None, split, named_split(parent_of(name)))

    # val/1.jpg must not stand in for a missing train/1.jpg. But all splits may draw on one folder called train.
    own = [[path for path in paths if belongs(path, name)] for name, paths in zip(names, found, strict=True)]
    if split and any(own):
        found = own

    def rank(candidate: str, name: str) -> tuple[int, ...]:
        parts, place = candidate.split('/'), parent_of(candidate)
        return (
            _shared(parts[::-1], name.split('/')[::-1]),
            not is_mask_folder(place),
            named_split(place) == split,
            _shared(parts, file.split('/')),
            sum(part in file for part in parts[:-1]),  # images/default for instances_default.json
            -len(parts),
        )

    def choose(name: str, candidates: list[str]) -> Path | None:
        if len(candidates) > 1:
            candidates = sorted(candidates, key=lambda candidate: rank(candidate, name), reverse=True)
            if rank(candidates[0], name) == rank(candidates[1], name):
                message = f'{name} could be {candidates[0]} or {candidates[1]}. Put the folder into its file_name.'
                folder.report('error', file, message, 'unclear image names')
                return None
        if candidates:
            return folder.root / candidates[0]
        for base in (folder.root / parent_of(file), folder.root):
            if os.path.isfile(base / name):
                return base / name
        folder.report('error', file, f'the image {name} is missing. Add it, or remove its entry.', 'missing images')
        return None

    return [choose(name, candidates) for name, candidates in zip(names, found, strict=True)]


def _fold(name: str) -> str:
    """Windows and macOS ignore letter case, and macOS stores accents apart from their letters."""
    return unicodedata.normalize('NFC', name).lower()


def _shared(first: list[str], second: list[str]) -> int:
    """The length of the common start."""
    pairs = list(zip(first, second, strict=False))
    return next((index for index, (a, b) in enumerate(pairs) if a != b), len(pairs))
