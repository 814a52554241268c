"""Reading YOLO folders, of Ultralytics or of Darknet: a description, and a text file of objects for each image."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from swin_dense.data import objects
from swin_dense.data.folder import Folder
from swin_dense.data.formats.class_list import FILE_NAMES
from swin_dense.data.formats.yolo_paths import Paths, label_files
from swin_dense.data.names import SPLIT_WORD, name_of, named_split, parent_of, stem_of
from swin_dense.data.objects import BadObject
from swin_dense.data.polygons import without_inset
from swin_dense.data.spec import DatasetSpec, Instance, Level, Sample, quoted, relative_path
from swin_dense.errors import UserError

MAX_CLASSES = 65535
_ROW = re.compile(rb'(\xef\xbb\xbf)?\s*\d+(\.0*)?([ \t]+[-+.\de]+){4,}\s')
_SAMPLED_FILES = 200


class Columns(NamedTuple):
    """What follows the class in rows of more than five numbers, which no single row can tell."""

    box_first: bool  # then key points, or a confidence and a track id
    one_extra: bool  # a polygon, then a confidence or a track id


def find(folder: Folder) -> list[str]:
    """The description: a data.yaml, Darknet's obj.data, or a mere list of the classes."""
    files = folder.files_ending('.yaml', '.yml')
    for near in ([file for file in files if file.count('/') < 2], files if _has_rows(folder) else []):
        found = [file for file in near if stem_of(file).lower() == 'data']
        if found := found or [file for file in near if _describes(folder.read_bytes(file))]:
            return [file for file in found if '/' not in file] or found
    darknet = [file for file in folder.files_ending('.data') if folder.contains(file, b'classes', b'names', b'=')]
    lists = _class_lists(folder)
    in_labels = any('labels' in file.split('/') for file in folder.files_ending('.txt'))
    if darknet or (lists and (in_labels or _has_rows(folder))):
        return darknet or lists[:1]
    return _has_rows(folder)


def _describes(content: bytes) -> bool:
    keys = set(re.findall(rb'\b(names|nc|train|val)["\']?\s*:', content))
    return b'names' in keys or (b'nc' in keys and len(keys) > 1)


def _class_lists(folder: Folder) -> list[str]:
    files = [file for file in folder.files_ending('classes.txt') if name_of(file).lower() == 'classes.txt']
    return files + folder.files_ending('.names', '_darknet.labels')


def _texts(folder: Folder) -> list[str]:
    """The text files that may hold an image's labels."""
    files = [file for file in folder.files_ending('.txt') if name_of(file).lower() not in FILE_NAMES]
    stems = set(map(stem_of, folder.images)) if files else set()
    return [file for file in files if stem_of(file) in stems or 'labels' in file.split('/')]


def _is_rows(folder: Folder, file: str | Path) -> bool:
    return bool(_ROW.match(folder.read_bytes(file) + b'\n'))


def _has_rows(folder: Folder) -> list[str]:
    return list(islice((file for file in _texts(folder)[:_SAMPLED_FILES] if _is_rows(folder, file)), 1))


def read(folder: Folder, files: list[str]) -> DatasetSpec:
    if len(files) > 1:
        raise UserError(f'{folder.root} has several YOLO descriptions: {quoted(files)}. Keep one data.yaml at the top.')
    file = files[0]
    settings = _read_settings(folder, file)
    names = _read_names(folder, file, settings)
    classes = list(dict.fromkeys(names.values()))
    position = {name: label for label, name in enumerate(classes)}
    labels = {number: position[name] for number, name in names.items()}
    parts = _read_parts(folder, file, settings)
    splits: dict[str, list[Sample]] = {}
    used: set[Path | None] = set()
    spare = {folder.root / text for text in _texts(folder)}
    for split, images in parts.items():
        texts, others = label_files(folder, images)
        if not any(texts):
            texts = _elsewhere(folder, images)
        splits[split] = _read_split(folder, images, texts, labels, 'kpt_shape' in settings)
        used.update(texts)
        spare.update(others)
    for path in sorted(spare.difference(used)) if 'train' in folder.splits else ():
        if _is_rows(folder, path):
            folder.report_unused(relative_path(path, folder.root), 'no image of these splits has its name.')
    ids = {name: number for number, name in reversed(names.items())}
    task = objects.settle_task(folder, splits)
    return DatasetSpec(folder.root, task, classes, splits, [ids[name] for name in classes])


def _elsewhere(folder: Folder, images: list[Path]) -> list[Path | None]:
    """Where no label file is in its usual place: the one of the image's name, if nothing else has that name."""
    texts = _texts(folder)
    counts = Counter(map(stem_of, [*folder.images, *texts]))
    single = {stem_of(text): text for text in texts if counts[stem_of(text)] == 2}
    found = []
    for image in images:
        text, split = single.get(image.stem), named_split(parent_of(relative_path(image, folder.root)))
        found.append(folder.root / text if text and split in (None, named_split(parent_of(text)) or split) else None)
    return found


def _read_settings(folder: Folder, file: str) -> dict[str, Any]:
    if file.lower().endswith('.data'):
        lines = (line.partition('=') for line in folder.read_lines(file) if line[0] not in '#;')
        settings = {key.strip(): value.strip() for key, _, value in lines}
        return settings | ({'nc': settings['classes']} if 'classes' in settings else {})
    if file in _class_lists(folder):
        return {'names': _list_lines(folder, file)}
    if file.lower().endswith('.txt'):
        raise UserError(
            f'{folder.root} has YOLO labels such as {file}, but nothing names the classes. '
            'Add a data.yaml with a line such as "names: [cat, dog]".'
        )
    try:
        # This loader builds only text, lists and dicts, so classes called "no" or "010" keep their names.
        settings = yaml.load(folder.read_bytes(file), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise UserError(f'{folder.root / file} is not valid YAML: {error}') from error
    return settings if isinstance(settings, dict) else {}


def _list_lines(folder: Folder, file: str) -> list[str]:
    return folder.read_text(file).strip().splitlines()


def _read_names(folder: Folder, file: str, settings: dict[str, Any]) -> dict[int, str]:
    names, count = settings.get('names'), str(settings.get('nc', '')).removesuffix('.0')
    if not isinstance(names, list | dict):  # the name of a file, or nothing
        wanted = name_of(str(names).replace('\\', '/'))
        lists = [other for other in folder.files if name_of(other) == wanted] or _class_lists(folder)
        names = _list_lines(folder, lists[0]) if lists else None
        if not names and re.fullmatch(r'\d{1,5}', count) and int(count) <= MAX_CLASSES:
            names = [f'class_{number}' for number in range(int(count))]
            folder.report('note', file, 'has no "names", so the classes are called class_0 and so on.')
    if isinstance(names, list):
        names = {str(number): name for number, name in enumerate(names)}
    if not (names and isinstance(names, dict) and all(k.isdecimal() and isinstance(v, str) for k, v in names.items())):
        raise UserError(f'{folder.root / file} does not name the classes. Add a line such as "names: [cat, dog]".')
    if not all(name.strip() for name in names.values()):
        raise UserError(f'{folder.root / file} has a class with an empty name. Give it one.')
    if count not in ('', str(len(names))):
        folder.report('error', file, f'states {count} classes, but there are {len(names)} names. Correct one of them.')
    return dict(sorted((int(number), name.strip()) for number, name in names.items()))


def _read_parts(folder: Folder, file: str, settings: dict[str, Any]) -> dict[str, list[Path]]:
    """The images of each split to read. Where the description names none, they are told by their folders."""
    entries = defaultdict(list)
    for key, value in settings.items():
        listed = isinstance(value, str) and value.endswith('.txt') and key not in ('names', 'download')
        if SPLIT_WORD.fullmatch(key.lower()) or listed or key in (folder.options.train_split, folder.options.val_split):
            for entry in value if isinstance(value, list) else [value]:
                if not isinstance(entry, str):
                    raise UserError(f'{folder.root / file}: "{key}" must be a path, or a list of paths.')
                if entry not in ('', 'null', '~', 'None'):
                    entries[folder.split_of(key)].append(entry.replace('\\', '/'))
    if not entries:
        parts = defaultdict(list)
        for image in sorted(folder.images, key=parent_of):
            parts[folder.split_of(parent_of(image))].append(folder.root / image)
        return {split: parts[part] for split, part in folder.choose_splits(parts).items()}
    paths = Paths(folder, file, settings, list(dict.fromkeys(entry for part in entries.values() for entry in part)))
    # Roboflow and CVAT name splits that they have not exported.
    for part in ('test', 'val'):
        if part in entries and len(entries) > 1 and not any(paths.targets[entry] for entry in entries[part]):
            level: Level = 'warning' if part == 'val' else 'note'
            folder.report(level, file, f'its {part} split, {entries.pop(part)[0]}, is missing.')
    chosen = {split: entries[part] for split, part in folder.choose_splits(entries).items()}
    for entry in (entry for part in chosen.values() for entry in part if not paths.targets[entry]):
        raise UserError(f'{folder.root / file} names {entry}, which is missing. Give the path from that file.')
    return {
        split: list(dict.fromkeys(p for entry in part for p in paths.images(entry))) for split, part in chosen.items()
    }


def _read_split(
    folder: Folder, images: list[Path], texts: list[Path | None], labels: dict[int, int], keypoints: bool
) -> list[Sample]:
    cleaner = objects.ObjectCleaner(folder)
    columns = Columns(True, False) if keypoints else _find_columns(folder, list(filter(None, texts)))
    samples: list[Sample] = []
    for path, file, header in zip(images, texts, folder.inspect_images(images), strict=True):
        if header is None:
            continue
        sample = Sample(len(samples) + 1, path, header.width, header.height)
        samples.append(sample)
        if file is None:
            message = f'has no label file {path.stem}.txt, so it counts as having no objects.'
            folder.report('warning', path, message, 'images without a label file')
            continue
        for number, line in enumerate(folder.read_text(file).splitlines(), 1):
            if words := line.split():
                try:
                    item = _read_row(words, columns, sample, labels)
                except BadObject as error:
                    cleaner.refuse(file, f'line {number}', error)
                    continue
                if item is None:
                    objects.report_not_finite(folder, file, f'line {number}')
                    continue
                if len(words) > 5 and not (keypoints or item.segmentation):
                    message = 'has more numbers after its box, which are not used.'
                    folder.report('note', file, message, 'such lines', f'line {number}')
                cleaner.add(file, f'line {number}', sample, item)
    return samples


def _find_columns(folder: Folder, files: Sequence[Path]) -> Columns:
    sampled = files[:: max(1, len(files) // _SAMPLED_FILES)]
    rows = [row for file in sampled for line in folder.read_lines(file) if len(row := line.split()) > 4]
    lengths, rows = set(map(len, rows)), [row for row in rows if len(row) > 6]
    if set(map(len, rows)) == {7} and all(row[6].isdecimal() for row in rows) and any(int(row[6]) > 1 for row in rows):
        return Columns(True, False)
    if rows and len(lengths) == 1 and len(rows[0]) % 3 == 2:  # x, y and a visibility for each key point
        if all(re.fullmatch(r'[012](\.0*)?', word) for row in rows for word in row[7::3]):
            return Columns(True, False)
        if len(rows[0]) % 2 == 0 and len(rows) > 2 and len(rows[0]) > 8:
            raise UserError(f'{sampled[0].parent} may hold key points or polygons. For key points, state "kpt_shape".')
    return Columns(False, sum(len(row) % 2 == 0 for row in rows) > max(1, len(rows) / 2))


def _read_row(words: list[str], columns: Columns, sample: Sample, labels: dict[int, int]) -> Instance | None:
    """None if a coordinate is not finite."""
    if columns.box_first or len(words) == 6:
        words = words[:5]
    elif columns.one_extra and len(words) % 2 == 0:
        words = words[:-1]
    try:
        number, *values = map(float, words)
    except ValueError:
        raise BadObject(f'is not numbers with spaces between them: {" ".join(words)[:60]!r}') from None
    if len(values) < 4 or len(values) % 2:
        forms = 'a box is "class x y width height", a polygon "class x y x y ..."'
        raise BadObject(f'has {len(words)} numbers, but {forms}')
    if number not in labels:
        raise BadObject(f'has class {words[0]}, but the names are numbered {min(labels)} to {max(labels)}')
    if not math.isfinite(sum(values)):
        return None
    if min(values) < -1 or max(values) > 2:
        raise BadObject("has coordinates far outside 0 to 1. Divide them by the image's width and height")
    pixels = [value * (sample.height if index % 2 else sample.width) for index, value in enumerate(values)]
    if len(pixels) > 4:
        pixels = without_inset(pixels)
        return Instance(labels[int(number)], objects.bounds([pixels]), 0, segmentation=[pixels])
    x, y, across, down = pixels[0], pixels[1], abs(pixels[2]) / 2, abs(pixels[3]) / 2
    return Instance(labels[int(number)], (x - across, y - down, x + across, y + down), 0)
