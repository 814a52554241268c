"""What every reader works with: the folder's files, the user's options, split names and the findings so far."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from pathlib import Path
from typing import TypeVar

from swin_dense.data.bands import odd_images
from swin_dense.data.images import Header, ImageError, inspect_image, list_files
from swin_dense.data.spec import Finding, Level
from swin_dense.errors import UserError

MAX_ANNOTATION_BYTES = 4 * 2**30
LISTED = 10  # findings of one kind that are given one by one
SPLIT_WORD = re.compile(
    r'(?<![a-z])(?:(?P<train>train(?:ing)?)|(?P<val>val(?:id|idation)?)|(?P<test>test(?:ing)?))(?:annot|set)?(?![a-z])'
)
Result = TypeVar('Result')


@dataclass(frozen=True)
class Options:
    """What a folder cannot say for itself. The command line has a flag for each."""

    task: str | None = None  # 'detection' is boxes or instances, whichever the objects allow
    train_split: str | None = None
    val_split: str | None = None
    mask_zero: str | None = None
    mask_255: str | None = None

    def __post_init__(self) -> None:
        choices = {
            'task': ('boxes', 'instances', 'semantic', 'detection'),
            'mask_zero': ('class', 'ignore'),
            'mask_255': ('class', 'ignore'),
        }
        for name, allowed in choices.items():
            if getattr(self, name) not in (None, *allowed):
                raise UserError(f'The data option {name} is {getattr(self, name)!r}; use {" or ".join(allowed)}.')


@dataclass
class Folder:
    root: Path
    options: Options = Options()
    splits: tuple[str, ...] = ('train', 'val')  # those asked for
    _findings: list[Finding] = field(default_factory=list)
    _counts: Counter[tuple[Level, str]] = field(default_factory=Counter)

    @cached_property
    def files(self) -> list[str]:
        return list_files(self.root)

    def report(self, level: Level, file: str | Path, message: str, kind: str | None = None) -> None:
        """Record a finding. Those that share a `kind`, a plural such as 'missing images', are counted after a few."""
        if kind:
            self._counts[level, kind] += 1
        if not kind or self._counts[level, kind] <= LISTED:
            self._findings.append(Finding(level, str(self.root / file), message))

    def findings(self) -> list[Finding]:
        """Everything reported, errors first."""
        rest = [
            Finding(level, str(self.root), f'{count - LISTED} more {kind} are not listed.')
            for (level, kind), count in self._counts.items()
            if count > LISTED
        ]
        return sorted(self._findings + rest, key=lambda finding: ('error', 'warning', 'note').index(finding.level))

    def split_of(self, path: str) -> str | None:
        """'train', 'val', 'test', or None where the relative path does not say. The user's choices come first."""
        options = self.options
        if options.val_split == 'all':
            return 'val'
        for split, chosen in (('val', options.val_split), ('train', options.train_split)):
            if chosen and chosen.lower() in path.lower():
                return split
        named = named_split(path)
        passed_over = (named == 'train' and options.train_split) or (named == 'val' and options.val_split)
        return 'test' if passed_over else named

    def choose_splits(self, present: Collection[str | None]) -> dict[str, str | None]:
        """Which of the folder's parts, as `split_of` names them, to read as 'train' and as 'val'."""
        for split, chosen in (('train', self.options.train_split), ('val', self.options.val_split)):
            if chosen and split not in present:
                raise UserError(f'No labels in {self.root} have {chosen!r} in their path. Check --{split}-split.')
        parts: dict[str, str | None] = {}
        if 'train' in present or None in present:
            parts['train'] = 'train' if 'train' in present else None
        if 'val' in present or not parts:
            parts['val'] = 'val' if 'val' in present else 'test'
        if 'test' in present and 'val' not in parts:
            self.report('note', '', 'the test split is not used. To score on it, pass --val-split test.')
        if 'val' in parts and 'train' not in self.splits:
            parts.pop('train', None)
        return parts

    def read_bytes(self, file: str | Path) -> bytes:
        path = self.root / file
        try:
            if path.stat().st_size > MAX_ANNOTATION_BYTES:
                raise UserError(f'{path} is over {MAX_ANNOTATION_BYTES >> 30} GiB, the limit for an annotation file.')
            return path.read_bytes()
        except OSError as error:
            raise UserError(f'Cannot read {path}: {error.strerror}.') from error

    def read_text(self, file: str | Path) -> str:
        try:
            return self.read_bytes(file).decode('utf-8-sig')
        except UnicodeDecodeError as error:
            raise UserError(f'{self.root / file} is not UTF-8 text. Save it as UTF-8.') from error

    def read_each(self, read: Callable[[Path], Result], paths: Sequence[Path]) -> list[Result | None]:
        """Apply `read` to image files, on threads. A file that cannot be read is reported and gives None."""

        def attempt(path: Path) -> Result | ImageError:
            try:
                return read(path)
            except ImageError as error:
                return ImageError(path, error.problem)  # without the traceback, which holds the pixels

        with ThreadPoolExecutor(4) as pool:
            batches = pool.map(lambda at: [attempt(path) for path in paths[at : at + 64]], range(0, len(paths), 64))
            results = [result for batch in batches for result in batch]
        for path, result in zip(paths, results, strict=True):
            if isinstance(result, ImageError):
                self.report('error', path, result.problem, 'unreadable files')
        return [None if isinstance(result, ImageError) else result for result in results]

    def inspect_images(self, paths: Sequence[Path]) -> list[Header | None]:
        headers = self.read_each(inspect_image, paths)
        for path, problem in odd_images(paths, headers):
            self.report('error', path, problem, 'images with other bands')
        turned = [path for path, header in zip(paths, headers, strict=True) if header and header.orientation != 1]
        if turned:
            message = f'turned upright by its EXIF tag ({len(turned)} such images). Labels must fit the upright image.'
            self.report('note', turned[0], message)
        return headers

    def check_size(self, path: Path, header: Header, size: tuple[int, int], source: str) -> bool:
        """Compare an image with the (width, height) that `source`, its annotation file or mask, has for it."""
        if size == header[:2]:
            return True
        remedy = 'Export images and labels again, at one size.'
        if header.orientation >= 5 and size == (header.height, header.width):
            remedy = 'It was labelled without its EXIF rotation: remove that tag (exiftool -Orientation= FILE).'
        message = f'the image is {header.width}x{header.height}, but {source} has {size[0]}x{size[1]}. {remedy}'
        self.report('error', path, message, 'images of another size than their labels')
        return False


@lru_cache(maxsize=4096)
def named_split(path: str) -> str | None:
    """The split that a relative path names. The last mention counts, as in train_data/val."""
    matches = list(SPLIT_WORD.finditer(path.lower()))
    return matches[-1].lastgroup if matches else None


def parent_of(file: str) -> str:
    return file.rpartition('/')[0]


def name_of(file: str) -> str:
    return file.rpartition('/')[2]


def stem_of(file: str) -> str:
    return name_of(file).rsplit('.', 1)[0]
