"""What the words in a relative path say: its split, whether it holds masks, and the name it was uploaded under."""

import re
import unicodedata
from functools import lru_cache
from typing import NamedTuple
from urllib.parse import unquote

SPLIT_WORD = re.compile(
    r'(?<![a-z])(?:(?P<train>train(?:ing)?)|(?P<val>val(?:id|idation)?)|(?P<test>test(?:ing)?))(?:annot|set)?(?![a-z])'
)
MASK_WORD = re.compile(
    r'(?<![a-z])(masks?|labels?|ann|(train|val|test)?annot|annotations?|gt|ground_?truth|segs?|segmentations?'
    r'|segmentationclass(png|aug|raw)?)(?![a-z])'
)
IMAGE_WORD = re.compile(r'(?<![a-z])(images?|imgs?|jpegimages|dir)(?![a-z])')
# Label Studio puts a hash before a file that it fetches, and a random id before an upload. A date is neither.
_FETCHED = re.compile(r'^[0-9a-f]{8}__')
_UPLOADED = re.compile(r'(?!(19|20)\d\d[01]\d[0-3]\d)[0-9a-f]{8}(?:(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})?-')


def parent_of(file: str) -> str:
    return file.rpartition('/')[0]


def name_of(file: str) -> str:
    return file.rpartition('/')[2]


def stem_of(file: str) -> str:
    return name_of(file).rsplit('.', 1)[0]


def without_suffix(file: str) -> str:
    return file.rpartition('.')[0]


def fold(name: str) -> str:
    """Windows and macOS ignore letter case, and macOS stores accents apart from their letters."""
    return unicodedata.normalize('NFC', name).lower()


def class_name(text: str) -> str:
    """Names that look the same are the same, whatever spaces and accents a keyboard gave."""
    return ' '.join(unicodedata.normalize('NFC', text).split())


def is_absolute(path: str) -> bool:
    """On any system, given forward slashes."""
    return path.startswith('/') or ':' in path


@lru_cache(maxsize=4096)
def named_split(path: str) -> str | None:
    """The split that a path names. The last mention counts, as in train_data/val."""
    matches = list(SPLIT_WORD.finditer(path.lower()))
    return matches[-1].lastgroup if matches else None


@lru_cache(maxsize=4096)
def has_word(path: str, word: str) -> bool:
    """Whether a path holds the word whole: 'test' is in myTest and test2017 but not latest, 'fold1' not in fold10."""
    word = word.replace('\\', '/').lower().removeprefix('./')
    spellings = (path.lower(), re.sub('(?<=[a-z])(?=[A-Z])', ' ', path).lower())
    if split := SPLIT_WORD.fullmatch(word):
        return any(named_split(spelling) == split.lastgroup for spelling in spellings)
    before, after = (
        r'\d' if end.isdigit() else r'[^\W\d_]' if end.isalpha() else '\0' for end in (word[:1], word[-1:])
    )
    return any(re.search(f'(?<!{before}){re.escape(word)}(?!{after})', spelling) for spelling in spellings)


@lru_cache(maxsize=4096)
def is_mask_folder(path: str) -> bool:
    """The last part that tells decides, as in segmentation/images."""
    for part in reversed(path.lower().split('/')):
        if MASK_WORD.search(part) or IMAGE_WORD.search(part):
            return bool(MASK_WORD.search(part))
    return False


class UploadName(NamedTuple):
    """A file's stem without what Label Studio does to it: a prefix, URL encoding, and dropping odd characters."""

    key: str  # alike for all stems that may come from one file
    upload: str  # the random id, if there is one
    plain: str

    @classmethod
    def of(cls, stem: str) -> 'UploadName':
        plain = name_of(fold(unquote(_FETCHED.sub('', stem))).replace('\\', '/').rpartition('?d=')[2])
        upload = match[0] if (match := _UPLOADED.match(plain)) else ''
        plain = plain.removeprefix(upload)
        return cls(re.sub(r'[^-\w.]', '', plain.replace(' ', '_')), upload, plain)

    def fits(self, other: 'UploadName') -> bool:
        """Two uploads of one name are two pictures, and only an upload loses characters."""
        return self.key == other.key if bool(self.upload) != bool(other.upload) else self == other
