"""What every reader works with: the folder's files, the user's options and the findings so far."""

import mmap
import re
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from xml.etree import ElementTree

from swin_dense.data.bands import odd_images
from swin_dense.data.findings import Findings
from swin_dense.data.images import Header, ImageError, inspect_image, is_image, list_files
from swin_dense.data.names import has_word, named_split
from swin_dense.errors import UserError

MAX_ANNOTATION_BYTES = 4 * 2**30
# Pictures that labelling tools and `predict` write beside their labels, which are neither photographs nor class masks.
BY_PRODUCT = re.compile(
    r'(^|/)(segmentationobject[a-z]*/|(segmentationclass|annotations)visuali[sz]ation/|task-\d+-annotation-\d+-by-)'
    r'|_json/(img|label|label_viz)\.png$|_gt(fine|coarse)_(color|instance(train)?ids)\.png$'
    r'|\.overlay\.jpg$|\.labels\.(png|tif)$'
)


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


class Folder:
    """Files are named by their paths from the root, with forward slashes."""

    def __init__(self, root: Path, options: Options | None = None, splits: Sequence[str] = ('train', 'val')) -> None:
        self.root, self.options = root, options or Options()
        self.splits = splits  # those asked for
        self.findings = Findings(root)
        self.report = self.findings.report
        self.accounted: set[str] = set()  # images that are in no sample, for a reason that has been given
        self.with_empty_objects: set[Path] = set()  # images whose labels had an object without extent
        self.test_set_aside = False
        self.skip_missing = False

    @cached_property
    def files(self) -> list[str]:
        return list_files(self.root)

    @cached_property
    def images(self) -> list[str]:
        return [file for file in self.files if is_image(file) and not BY_PRODUCT.search(file.lower())]

    def files_ending(self, *suffixes: str) -> list[str]:
        return [file for file in self.files if file.lower().endswith(suffixes)]

    def split_of(self, path: str) -> str | None:
        """'train', 'val', 'test', or None where the relative path does not say. The user's choices come first."""
        train, val, named = self.options.train_split, self.options.val_split, named_split(path)
        if val and (val == 'all' or has_word(path, val)):
            return 'val'
        # --train-split v2 does not ask to train on v2/val.
        if train and has_word(path, train) and named in (None, 'train', named_split(train)):
            return 'train'
        return 'test' if (named == 'train' and train) or (named == 'val' and val) else named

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
        self.test_set_aside = 'test' in present and 'test' not in parts.values()
        if self.test_set_aside and 'train' in self.splits and not (self.options.train_split or self.options.val_split):
            self.report('note', '', 'the test split is not used. To score on it, pass --val-split test.')
        if 'val' in parts and 'train' not in self.splits:
            parts.pop('train', None)
        return parts

    def report_unused(self, file: str, reason: str) -> None:
        """Name a label file that is not read. The test split has a note of its own."""
        if 'train' in self.splits and not (self.test_set_aside and self.split_of(file) == 'test'):
            self.report('warning', file, f'{file} is not used: {reason}', f'unused label files ({reason[:-1]})')

    def report_missing(self, file: str, name: str, problem: str) -> None:
        """`file` lists an image that cannot be found."""
        if self.skip_missing:
            self.report('warning', file, 'is missing, and is left out.', 'missing images', name)
        else:
            self.report('error', file, f'the image {name} {problem}', 'missing images')

    def contains(self, file: str, *marks: bytes) -> bool:
        """Tell one tool's file from another's without parsing it."""
        try:
            with open(self.root / file, 'rb') as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as data:
                return all(data.find(mark) >= 0 for mark in marks)
        except (OSError, ValueError):
            return False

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

    def read_lines(self, file: str | Path) -> list[str]:
        """The lines that are not blank, without the space around them."""
        return list(filter(None, map(str.strip, self.read_text(file).splitlines())))

    def read_xml(self, file: str) -> ElementTree.Element:
        content = self.read_bytes(file)
        # Entities can name other files, or expand without bound. Dropping the zeros shows them in UTF-16 too.
        if b'<!ENTITY' in content.replace(b'\0', b''):
            raise UserError(f'{self.root / file} declares XML entities, which no label file needs. Remove them.')
        try:
            return ElementTree.fromstring(content.lstrip())
        except (ElementTree.ParseError, ValueError, LookupError) as error:
            raise UserError(f'{self.root / file} is cut short or is not UTF-8 XML ({error}). Save it again.') from error

    def read_each[Result](self, read: Callable[[Path], Result], paths: Sequence[Path]) -> list[Result | None]:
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
        for path, header in zip(paths, headers, strict=True):
            if header and header.orientation != 1:
                message = 'is turned upright by its EXIF tag. Labels must fit the upright image.'
                self.report('note', path, message, 'turned images')
        return headers

    def check_size(self, path: Path, header: Header, size: tuple[int, int], source: str) -> bool:
        """Compare an image with the (width, height) that `source`, its annotation file or mask, has for it."""
        if size == (header.width, header.height):
            return True
        remedy = 'Export images and labels again, at one size.'
        if header.orientation >= 5 and size == (header.height, header.width):
            remedy = 'It was labelled without its EXIF rotation: remove that tag (exiftool -Orientation= FILE).'
        message = f'the image is {header.width}x{header.height}, but {source} has {size[0]}x{size[1]}. {remedy}'
        self.report('error', path, message, 'images of another size than their labels')
        return False
