"""Reading the lists in Pascal VOC's ImageSets, which say what is in each split."""

import re
from collections import defaultdict
from collections.abc import Sequence

from swin_dense.data.folder import Folder
from swin_dense.data.images import is_image
from swin_dense.data.names import SPLIT_WORD, fold, name_of, stem_of, without_suffix

_LIST = re.compile(r'(?P<top>(.*/)?)imagesets/((?P<task>[^/]+)/)?[^/]+\.txt', re.IGNORECASE)
_FLAG = re.compile(r'\s+(-1|0|1)$')  # whether the image shows the class, in lists such as cat_train.txt


class ImageSets:
    """A folder may hold several VOC trees, such as VOC2007 and VOC2012. Each has lists of its own."""

    def __init__(self, folder: Folder, tasks: Sequence[str]) -> None:
        """`tasks` are the folders of ImageSets to look in. The first that has lists is used."""
        self.folder = folder
        found: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
        for file in folder.files_ending('.txt'):
            if match := _LIST.fullmatch(file):
                found[match['top']][(match['task'] or '').lower()].append(file)
        # By tree and folded name: the name as written, and the list that has it for each part.
        self._trees: dict[str, dict[str, tuple[str, dict[str | None, str]]]] = {}
        self.tasks: set[str] = set()  # those whose lists are used
        self._matched: set[tuple[str, str]] = set()
        for top, by_task in sorted(found.items(), reverse=True):  # an inner tree before the one around it
            for task in (*tasks, ''):
                if entries := self._read(by_task[task]):
                    self._trees[top] = entries
                    self.tasks.add(task)
                    break

    def parts_of(self, *files: str) -> list[str | None] | None:
        """The splits that list a label file or its image, or None if the first file's tree has no lists."""
        top = next((top for top in self._trees if files[0].startswith(top)), None)
        if top is None:
            return None
        for file in files:
            parts = fold(without_suffix(file)).split('/')
            for key in ('/'.join(parts[start:]) for start in range(len(parts))):
                if key in self._trees[top]:
                    self._matched.add((top, key))
                    return list(self._trees[top][key][1])
        return []

    def unmatched(self) -> dict[tuple[str, str | None], list[str]]:
        """The names that `parts_of` has not met, by list and split."""
        names = defaultdict(list)
        for top, entries in self._trees.items():
            for key, (name, lists) in entries.items():
                for part, file in lists.items() if (top, key) not in self._matched else ():
                    names[file, part].append(name)
        return names

    def _read(self, files: list[str]) -> dict[str, tuple[str, dict[str | None, str]]]:
        folder, stems = self.folder, set(map(stem_of, files))
        parts = defaultdict(list)
        for file in files:
            lines = folder.read_lines(file)
            per_class = '_' in stem_of(file) and stem_of(file).rpartition('_')[2] in stems
            if lines and not (per_class and all(map(_FLAG.search, lines))):
                parts[self._split_of(file)].append((file, lines))
        if 'train' in parts:
            parts.pop(None, None)  # trainval.txt
        entries: dict[str, tuple[str, dict[str | None, str]]] = {}
        for part in ('val', 'train', None, 'test'):
            lists = parts.get(part, [])
            plain = [pair for pair in lists if SPLIT_WORD.fullmatch(stem_of(pair[0]).lower())]
            for file, lines in plain or lists:  # train.txt before train_aug.txt
                for name in map(_image_name, lines):
                    held = entries.setdefault(fold(name), (name, {}))[1]
                    # trainval.txt trains on what val.txt leaves.
                    if part in ('train', 'val') or not held:
                        held.setdefault('train' if part is None and 'val' in parts else part, file)
        return entries

    def _split_of(self, file: str) -> str | None:
        """The list's name decides before the folders above it, unless the user's choice names one of those."""
        options, whole = self.folder.options, self.folder.split_of(file)
        if options.train_split or options.val_split:
            return whole
        return None if stem_of(file).lower().startswith('trainval') else self.folder.split_of(name_of(file)) or whole


def _image_name(line: str) -> str:
    """A line is a name without a suffix. Some scripts write the image's path, and after it the mask's."""
    line = line.replace('\\', '/').strip('"')
    first = next((word for word in (line.split()[0], line) if is_image(word)), None) if line.strip() else None
    return without_suffix(re.sub(r'(?i)^.*\b(jpegimages|images)/', '', first)) if first else line
