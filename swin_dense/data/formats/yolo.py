"""Reading YOLO folders: a data.yaml, and a text file of boxes or polygons for each image."""

import os
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import yaml

from swin_dense.data import objects
from swin_dense.data.class_list import FILE_NAMES
from swin_dense.data.folder import Folder, name_of, parent_of
from swin_dense.data.images import is_image, list_images
from swin_dense.data.objects import BadObject
from swin_dense.data.spec import DatasetSpec, Instance, Level, Sample, quoted
from swin_dense.errors import UserError


def find_descriptions(folder: Folder) -> list[str]:
    """The data.yaml; failing that, a class list beside a labels folder, as Label Studio exports it."""
    files = [file for file in folder.files if file.lower().endswith(('.yaml', '.yml')) and file.count('/') < 2]
    found = [file for file in files if name_of(file).lower() in ('data.yaml', 'data.yml')]
    found = found or [file for file in files if re.search(rb'\bnames\s*:', folder.read_bytes(file))]
    if not found and any(file.endswith('.txt') and 'labels' in file.split('/') for file in folder.files):
        return [file for file in folder.files if name_of(file) == 'classes.txt'][:1]
    return found


def read_yolo(folder: Folder, files: list[str]) -> DatasetSpec:
    if len(files) > 1:
        raise UserError(f'{folder.root} has several YOLO descriptions: {quoted(files)}. Call one of them data.yaml.')
    file = files[0]
    settings = _read_settings(folder, file)
    names = _read_names(folder, file, settings)
    classes = list(dict.fromkeys(names.values()))
    labels = {number: classes.index(name) for number, name in names.items()}
    entries = defaultdict(list)
    for key in ('train', 'val', 'valid', 'validation', 'test'):
        value = settings.get(key)
        for entry in value if isinstance(value, list) else [value]:
            if entry and entry not in ('null', '~', 'None'):
                entries[folder.split_of(key)].append(str(entry))
    if not entries:
        for place in sorted({parent_of(image) for image in folder.files if is_image(image)}):
            entries[folder.split_of(place)].append(place)
    # Roboflow names splits in data.yaml that it has not exported.
    for part in {'val', 'test'} & entries.keys():
        if len(entries) > 1 and not any(_resolve(folder, file, settings, entry) for entry in entries[part]):
            level: Level = 'warning' if part == 'val' else 'note'
            folder.report(level, file, f'its {part} split, {entries.pop(part)[0]}, is missing.')
    splits = {}
    for split, chosen in folder.choose_splits(entries).items():
        images = [path for entry in entries[chosen] for path in _list_entry(folder, file, settings, entry)]
        splits[split] = _read_split(folder, list(dict.fromkeys(images)), labels, 'kpt_shape' in settings)
    ids = {name: number for number, name in reversed(names.items())}
    task = objects.settle_task(folder, splits)
    return DatasetSpec(folder.root, task, classes, splits, [ids[name] for name in classes], layout='YOLO')


def _read_settings(folder: Folder, file: str) -> dict[str, Any]:
    if file.endswith('.txt'):
        return {'names': folder.read_text(file).strip().splitlines()}
    try:
        # This loader builds only text, lists and dicts, so classes called "no" or "010" keep their names.
        settings = yaml.load(folder.read_bytes(file), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise UserError(f'{folder.root / file} is not valid YAML: {error}') from error
    return settings if isinstance(settings, dict) else {}


def _read_names(folder: Folder, file: str, settings: dict[str, Any]) -> dict[int, str]:
    names = settings.get('names')
    if isinstance(names, list):
        names = {str(number): name for number, name in enumerate(names)}
    if not (names and isinstance(names, dict) and all(k.isdecimal() and isinstance(v, str) for k, v in names.items())):
        raise UserError(f'{folder.root / file} does not name the classes. Add a line such as "names: [cat, dog]".')
    if not all(name.strip() for name in names.values()):
        raise UserError(f'{folder.root / file} has a class with an empty name. Give it one.')
    if settings.get('nc', str(len(names))) != str(len(names)):
        folder.report('error', file, f'"nc" does not match the {len(names)} entries of "names". Correct one of them.')
    return dict(sorted((int(number), name.strip()) for number, name in names.items()))


def _resolve(folder: Folder, file: str | Path, settings: dict[str, Any], entry: str) -> Path | None:
    """Paths often date from another machine, or start with a stray '../'. A match inside the folder comes first."""
    home = (folder.root / file).parent
    entry = entry.replace('\\', '/')
    parts = [part for part in entry.split('/') if part not in ('', '.', '..')]
    base = settings.get('path')
    inside = [top.joinpath(*parts[at:]) for at in range(len(parts) or 1) for top in (home, folder.root)]
    stated = [home / entry, *([home / base / entry] if isinstance(base, str) else [])]
    # The last part alone comes last: it may be the folder of every split, as in valid/images.
    shortest = 2 if len(parts) > 1 else 0
    last = inside[len(inside) - shortest :] if os.path.isabs(entry) or ':' in entry or is_image(entry) else []
    found = next((path for path in inside[: len(inside) - shortest] + stated + last if os.path.exists(path)), None)
    return found and Path(os.path.normpath(found))


def _list_entry(folder: Folder, file: str, settings: dict[str, Any], entry: str) -> list[Path]:
    """The images of a folder, or of a text file that lists them."""
    path = _resolve(folder, file, settings, entry)
    if path is None:
        raise UserError(f'{folder.root / file} names {entry}, which is missing. Give the path from that file.')
    if path.is_dir():
        images = list_images(path)
        _report_orphans(folder, images)
        return images
    images = []
    for line in filter(None, map(str.strip, folder.read_text(path).splitlines())):
        if image := _resolve(folder, path, settings, line):
            images.append(image)
        else:
            folder.report('error', path, f'the image {line} is missing. Add it, or remove its line.', 'missing images')
    return images


def _label_path(image: Path) -> Path:
    """The last 'images' of the path becomes 'labels'. Otherwise the labels lie beside the image."""
    beside = image.with_suffix('.txt')
    head, found, tail = beside.as_posix().rpartition('/images/')
    apart = Path(f'{head}/labels/{tail}') if found else beside
    return beside if beside.exists() and not apart.exists() else apart


def _report_orphans(folder: Folder, images: list[Path]) -> None:
    expected = {_label_path(image) for image in images}
    for place in sorted({path.parent for path in expected}):
        for path in sorted(set(place.glob('[!.]*.txt')) - expected):
            if path.name not in FILE_NAMES:
                folder.report('warning', path, 'is left out: its image is missing.', 'label files without an image')


def _read_split(folder: Folder, images: list[Path], labels: dict[int, int], keypoints: bool) -> list[Sample]:
    samples: list[Sample] = []
    unlabelled = []
    for path, header in zip(images, folder.inspect_images(images), strict=True):
        if header is None:
            continue
        sample = Sample(len(samples) + 1, path, header.width, header.height)
        samples.append(sample)
        file = _label_path(path)
        if not file.exists():
            unlabelled.append(file)
            continue
        for number, line in enumerate(folder.read_text(file).splitlines(), 1):
            if words := line.split():
                try:
                    objects.add_object(
                        folder, file, sample, _read_line(words[:5] if keypoints else words, sample, labels)
                    )
                except BadObject as error:
                    folder.report('error', file, f'line {number} {error}.', 'bad lines')
    if unlabelled:
        message = f'is missing, so its image counts as having no objects ({len(unlabelled)} such images).'
        folder.report('warning', unlabelled[0], message)
    return samples


def _read_line(words: list[str], sample: Sample, labels: dict[int, int]) -> Instance:
    try:
        number, *values = map(float, words)
    except ValueError:
        raise BadObject(f'is not numbers with spaces between them: {" ".join(words)[:60]!r}') from None
    if len(values) != 4 and (len(values) < 6 or len(values) % 2):
        raise BadObject(
            f'has {len(words)} numbers, but a box is "class x y width height", a polygon "class x y x y ..."'
        )
    if number not in labels:
        raise BadObject(f'has class {words[0]}, but the names are numbered {min(labels)} to {max(labels)}')
    if not all(-1 <= value <= 2 for value in values):
        raise BadObject("has coordinates far outside 0 to 1. Divide them by the image's width and height")
    pixels = [value * (sample.height if index % 2 else sample.width) for index, value in enumerate(values)]
    if len(pixels) > 4:
        return Instance(labels[int(number)], objects.bounds([pixels]), 0, segmentation=[pixels])
    x, y, across, down = pixels[0], pixels[1], abs(pixels[2]) / 2, abs(pixels[3]) / 2
    return Instance(labels[int(number)], (x - across, y - down, x + across, y + down), 0)
