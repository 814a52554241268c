"""Reading the file that names the classes, and perhaps gives each one's value or colour in the masks."""

import csv
import re
from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from swin_dense.data.folder import Folder
from swin_dense.data.label_mapping import colour_values
from swin_dense.data.names import class_name, name_of
from swin_dense.data.spec import quoted
from swin_dense.errors import UserError

FILE_NAMES = (
    'classes.txt',
    'objectinfo150.txt',
    'class_names.txt',
    'labelmap.txt',
    'label_colors.txt',
    'class_dict.csv',
    'classes.csv',
    '_classes.csv',
)
_GAP = r'[\s,;:]+'
_RGB = rf'(?P<rgb>\d{{1,3}}{_GAP}\d{{1,3}}{_GAP}\d{{1,3}}|#[0-9a-fA-F]{{6}})'
# A form applies when every line has it.
_FORMS = (
    rf'(?P<name>.+?){_GAP}\(?{_RGB}\)?(?:[:,;]*|:[^:]*:[^:]*)',  # CVAT adds a class's parts and actions
    rf'{_RGB}{_GAP}(?P<name>.+)',
    rf'(?P<value>\d{{1,5}}){_GAP}(?P<name>.+)',
    r'(?P<name>.+?)\s*[,;:\t]\s*(?P<value>\d{1,5})',
)
_COLUMNS = {
    **dict.fromkeys(['name', 'class', 'class name', 'class_name', 'class_names', 'label'], 'name'),
    **dict.fromkeys(['value', 'pixel value', 'id', 'index'], 'value'),
    **{title: title[0] for title in ('r', 'g', 'b', 'red', 'green', 'blue')},
}
# Published ADE20K checkpoints use the first synonym of every class but this one.
_ADE20K_NAMES = {'television': 'television receiver'}
_NO_OBJECTS = ('background', 'ignore', 'ignored')


@dataclass
class ClassList:
    file: str
    names: list[str]
    values: list[int] | None = None  # where the file states them
    coloured: bool = False  # they were stated as colours


def read_class_list(folder: Folder, file_names: tuple[str, ...] = FILE_NAMES) -> ClassList | None:
    """The class list nearest to the top of the folder, if there is one."""
    files = [file for file in folder.files if name_of(file).lower() in file_names]
    if not files:
        return None
    file = min(files, key=lambda file: (file.count('/'), file_names.index(name_of(file).lower())))
    lines = [line.strip() for line in folder.read_text(file).splitlines()]
    lines = [line for line in lines if line.strip(',;') and not re.match(r'#(?![0-9a-fA-F]{6}\b)', line)]
    if name_of(file).lower() == 'objectinfo150.txt':
        names = [line.split(None, 4)[-1].split(',')[0].strip() for line in lines[1:]]
        found = ClassList(file, [_ADE20K_NAMES.get(name, name) for name in names], list(range(1, len(names) + 1)))
    elif file.lower().endswith('.csv') and lines and not re.search(r'\d', lines[0]):
        found = _parse_table(folder, file, lines)
    else:
        found = _parse(folder, file, lines)
    if not found.names:
        raise UserError(f'{folder.root / file} is empty. Write one class name on each line.')
    # Several values may share a name, which merges them.
    repeated = [entry for entry, count in Counter(found.values or found.names).items() if count > 1]
    if repeated:
        names = [name for name, key in zip(found.names, found.values or found.names, strict=True) if key in repeated]
        raise UserError(f'{folder.root / file} has lines that cannot be told apart: {quoted(names)}.')
    return found


def stated_order(folder: Folder, used: Collection[str]) -> list[str]:
    """For objects that carry their own names: the classes as a list in the folder orders them, if it has them all."""
    with suppress(UserError):  # such a list may be meant for something else
        listed = read_class_list(folder, (*FILE_NAMES, 'labels.txt', 'predefined_classes.txt'))
        if listed and set(used) <= set(names := list(map(class_name, listed.names))):
            return [name for name in names if name in used or name.strip('_') not in _NO_OBJECTS]
    return []


def _parse(folder: Folder, file: str, lines: list[str]) -> ClassList:
    for form in _FORMS:
        matches = [match for line in lines if (match := re.fullmatch(form, line[:500]))]
        if len(matches) == len(lines):
            names = [match['name'].strip(' "') for match in matches]
            if 'rgb' not in form:
                return ClassList(file, names, [int(match['value']) for match in matches])
            return ClassList(file, names, [_colour(match['rgb']) for match in matches], coloured=True)
        if len(matches) > len(lines) / 2:
            odd = next(line for line in lines if not re.fullmatch(form, line[:500]))
            raise UserError(f'{folder.root / file}: give {odd!r} a value or colour, as the other lines have.')
    return ClassList(file, lines)


def _parse_table(folder: Folder, file: str, lines: list[str]) -> ClassList:
    """A CSV file with a header, whose columns are found by name."""
    try:
        header, *rows = csv.reader(lines, delimiter=max(',;\t', key=lines[0].count), skipinitialspace=True)
        columns = [_COLUMNS.get(title.strip().lower()) for title in header]
        records = [dict(zip(columns, row, strict=False)) for row in rows]
        names = [record['name'].strip() for record in records]
        if 'r' in columns:
            colours = [_colour(' '.join(record[channel].strip() for channel in 'rgb')) for record in records]
            return ClassList(file, names, colours, coloured=True)
        return ClassList(file, names, [int(record['value']) for record in records] if 'value' in columns else None)
    except (KeyError, ValueError, OverflowError, csv.Error) as error:
        message = 'must have the columns name,r,g,b or value,name, filled with a name and whole numbers in every row.'
        raise UserError(f'{folder.root / file} {message}') from error


def _colour(text: str) -> int:
    channels = list(bytes.fromhex(text[1:])) if text[0] == '#' else [int(part) for part in re.split(_GAP, text)]
    return int(colour_values(np.array(channels)))
