"""Following the paths of a YOLO description to its images, and from each image to its label file."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from swin_dense.data.folder import Folder
from swin_dense.data.images import is_image, list_images
from swin_dense.data.locate import ImageFinder
from swin_dense.data.names import UploadName, is_absolute, name_of, parent_of, without_suffix
from swin_dense.data.spec import relative_path

_IMAGE_FOLDER = re.compile(r'(.*)/(?:images|jpegimages)(/.*)?', re.IGNORECASE)


class Paths:
    """The entries of one description."""

    def __init__(self, folder: Folder, file: str, settings: dict[str, Any], entries: Sequence[str]) -> None:
        self.folder, self.finder = folder, ImageFinder(folder)
        self.home = (folder.root / file).parent
        # Ultralytics takes a relative `path` from the working directory, or from its folder of data sets.
        top = settings['path'].replace('\\', '/') if isinstance(settings.get('path'), str) else ''
        bases = [_join(start, top) for start in (self.home, folder.root, folder.root.parent)]
        fitting = (base for base in bases if any(os.path.exists(_join(base, entry)) for entry in entries))
        self.base = next(fitting, self.home)
        # Roboflow writes ../train/images for a folder beside the description, whatever lies above it.
        self.outward = 'roboflow' not in settings
        stated = {entry: self._stated(entry) for entry in entries}
        self.targets = {entry: path or self._moved(entry) for entry, path in stated.items()}
        for entry in reversed([entry for entry, path in stated.items() if path is None]):
            # What is left of a missing folder's path must not lead to the images of another entry.
            path = self.targets[entry]
            if path and any(other and other.is_relative_to(path) for e, other in self.targets.items() if e != entry):
                self.targets[entry] = None
        for entry, path in self.targets.items():
            if path and not path.resolve().is_relative_to(folder.root) and not path.is_relative_to(folder.root):
                folder.report('note', file, f'leads to {path}, outside this folder.', 'such paths', entry)

    def images(self, entry: str) -> list[Path]:
        """The images of a folder, or of a text file that lists them."""
        path = self.targets[entry]
        assert path
        if path.is_dir():
            return list_images(path)
        if is_image(path.name):
            return [path]
        file = relative_path(path, self.folder.root)
        lines = [line.replace('\\', '/') for line in self.folder.read_lines(path)]
        groups = defaultdict(list)
        for line in lines:
            groups[parent_of(line)].append(line)
        found: dict[str, Path | None] = {}
        for place, group in groups.items():
            starts = (path.parent, self.base) if place.startswith('.') else (self.base, path.parent)
            places = [
                *(_join(start, place) for start in starts),
                *self._endings(place, (path.parent, self.folder.root)),
            ]
            home = next((top for top in places if any(os.path.exists(top / name_of(line)) for line in group)), None)
            found |= {line: home / name_of(line) for line in group if home and os.path.exists(home / name_of(line))}
            rest = [line for line in group if line not in found]
            for line, match in zip(rest, self.finder.match(file, rest), strict=True):
                if home and match.image and (self.folder.root / match.image).parent != home:
                    match.image = None  # its neighbours in the list are here, so a namesake elsewhere is not it
                found[line] = self.finder.claim(file, match)
        return [image for line in lines if (image := found[line])]

    def _stated(self, entry: str) -> Path | None:
        inward = [entry[3:]] if entry.startswith('../') else []
        paths = (_join(self.base, form) for form in ([entry, *inward] if self.outward else [*inward, entry]))
        return next(filter(os.path.exists, paths), None)

    def _moved(self, entry: str) -> Path | None:
        """Where a path from another machine ends inside the folder."""
        if self.base not in (self.home, self.folder.root):
            return None  # `path` is right, so this entry is missing
        paths = self._endings(entry, (self.home, self.folder.root))
        if '/' in entry.strip('./') and not (is_absolute(entry) or entry.lower().endswith('.txt')):
            paths = paths[:-2]  # the last part alone may be the folder of every split, as in valid/images
        return next(filter(os.path.exists, paths), None)

    def _endings(self, entry: str, tops: Sequence[Path]) -> list[Path]:
        parts = [part for part in entry.split('/') if part not in ('', '.', '..')]
        return [top.joinpath(*parts[start:]) for start in range(len(parts)) for top in tops]


def _join(start: Path, entry: str) -> Path:
    return Path(os.path.normpath(start / os.path.expanduser(entry)))


def label_files(folder: Folder, images: Sequence[Path]) -> tuple[list[Path | None], list[Path]]:
    """Each image's label file if it has one, and the files in the same folders that no image has."""
    groups = defaultdict(list)
    for image in images:
        groups[image.parent].append(image)
    found: dict[Path, Path] = {}
    spare: list[Path] = []
    for place, group in groups.items():
        for home in _label_folders(place):
            texts = [name for name in os.listdir(home) if name.lower().endswith('.txt') and name[0] != '.']
            pairs = _pair([image for image in group if image not in found], texts)
            found |= {image: home / name for image, name in pairs.items()}
            spare += [home / name for name in sorted(set(texts).difference(pairs.values()))]
    owners: dict[Path, Path] = {}
    for image, file in found.items():
        if (other := owners.setdefault(file, image)) != image:
            message = f'fits both {other.name} and {image.name}. Remove or rename one of them.'
            folder.report('error', file, message, 'shared label files')
    return [found.get(image) for image in images], spare


def _label_folders(place: Path) -> list[Path]:
    """The last 'images' of the path becomes 'labels'. Otherwise the labels lie beside the image."""
    match = _IMAGE_FOLDER.fullmatch(place.as_posix())
    apart = [Path(f'{match[1]}/{name}{match[2] or ""}') for name in ('labels', 'Labels')] if match else []
    return [*list(filter(os.path.isdir, apart))[:1], place]


def _pair(images: list[Path], texts: list[str]) -> dict[Path, str]:
    """By name. What is left is paired where one image and one file differ only in case or by Label Studio's changes."""
    by_stem = {without_suffix(name): name for name in texts}
    pairs = {image: by_stem[image.stem] for image in images if image.stem in by_stem}
    left: dict[str, tuple[list[Path], list[str]]] = defaultdict(lambda: ([], []))
    for name in set(texts).difference(pairs.values()):
        left[UploadName.of(without_suffix(name)).key][1].append(name)
    for image in images if left else ():
        if image not in pairs:
            left[UploadName.of(image.stem).key][0].append(image)
    for unpaired, names in left.values():
        for image in unpaired if len(unpaired) == len(names) == 1 else ():
            if UploadName.of(image.stem).fits(UploadName.of(without_suffix(names[0]))):
                pairs[image] = names[0]
    return pairs
