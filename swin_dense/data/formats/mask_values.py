"""Working out which class each mask value stands for. What the class list and the values leave open is asked."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from swin_dense.data.folder import Folder
from swin_dense.data.formats.class_list import ClassList
from swin_dense.data.label_mapping import COLOUR, describe
from swin_dense.errors import UserError

Names = dict[int, str | None]  # class name by value, in label order; None is ignored
Layout = Literal['ade', 'voc'] | None  # in ADE20K's, 0 is unlabelled; in VOC's, 0 is the background and 255 unlabelled
VOID_NAMES = {'void', 'ignore', 'ignored', 'unlabeled', 'unlabelled'}
BACKGROUND_NAMES = {'background', 'bg', *VOID_NAMES}
# An unnamed 0 that covers more of the pixels than this may be a background. In ADE20K and CamVid it is far below.
BACKGROUND_SHARE = 0.25
MAX_UNNAMED = 64


@dataclass
class Evidence:
    pixels: Counter[int]  # by value, over all masks
    layout: Layout
    one_with_255: bool  # some mask holds both 1 and 255

    @property
    def zero_share(self) -> float:
        return self.pixels[0] / self.pixels.total()


def name_values(folder: Folder, listed: ClassList | None, seen: Evidence) -> Names:
    """Values missing from the result belong to no class; the caller reports the files that hold them."""
    if listed and listed.values:
        by_value: Names = dict(zip(listed.values, listed.names, strict=True))
    elif binary := _binary(folder, listed.names if listed else [], seen):
        by_value = binary
    elif listed:
        by_value = _by_position(folder, listed, seen)
    else:
        by_value = _unnamed(folder, seen)
    if 0 not in by_value:
        # Stray values are errors whatever 0 means, and are the better thing to tell the user first.
        strays = set(seen.pixels) - {0, 255, 65535, -1, *by_value}
        background = 0 in seen.pixels and not strays and _unlisted_zero_is_class(folder, seen)
        by_value = {0: 'background', **by_value} if background else {**by_value, 0: None}
    if 255 not in by_value and 255 in seen.pixels and folder.options.mask_255 == 'class':
        raise UserError(f'{folder.root}: say which class 255 is, by writing the lines of classes.txt as "VALUE name".')
    for value in (255, 65535, -1):
        by_value.setdefault(value, None)
    voids = [value for value, name in by_value.items() if name and is_void(name)]
    if len({name for name in by_value.values() if name and not is_void(name)}) >= 2:
        by_value.update(dict.fromkeys(value for value in voids if value or folder.options.mask_zero != 'class'))
    for value, choice in ((0, folder.options.mask_zero), (255, folder.options.mask_255)):
        if choice == 'ignore':
            by_value[value] = None
    return by_value


def _binary(folder: Folder, names: list[str], seen: Evidence) -> Names | None:
    """0 and one other value. Both must be classes, since a single class leaves nothing to learn."""
    marks = set(seen.pixels) - {0}
    if len(names) > 2 or folder.options.mask_zero == 'ignore':
        return None
    if marks == {1, 255}:
        choice = folder.options.mask_255
        if choice is None and not ((seen.one_with_255 and names) or seen.layout == 'voc'):
            raise _ask_255(folder, seen)
        marks = marks if choice == 'class' else {1}
    elif len(marks) != 1 or (len(names) == 2 and marks == {2}):
        return None
    if len(names) == 2 and is_background(names[1]):
        names = names[::-1]
    back, front = ['background', 'foreground'] if not names else ['background', *names][-2:]
    return {0: back, **dict.fromkeys(sorted(marks), front)}


def _by_position(folder: Folder, listed: ClassList, seen: Evidence) -> Names:
    """Decide whether the lines of the class list count from 0 or from 1."""
    names, choice = listed.names, folder.options.mask_zero
    count = len(names)
    if any(value >= COLOUR for value in seen.pixels):
        raise UserError(
            f'{folder.root / listed.file} gives no colours, but the masks have {_listing(sorted(seen.pixels))}. '
            'Write each line as "name R G B".'
        )
    voids = {65535, -1} if count > 255 else {255, 65535, -1}
    top = max(set(seen.pixels) - voids, default=0)
    # Where nothing else marks unlabelled pixels, the ADE20K layout suggests that 0 does.
    like_ade = seen.layout == 'ade' and not voids & set(seen.pixels) and not is_void(names[-1])
    # A background is value 0, unless the values say otherwise: 0 is absent, or is a few pixels beside values 1 to N.
    shifted = count in seen.pixels and (choice == 'ignore' or (like_ade and seen.zero_share <= BACKGROUND_SHARE))
    if is_background(names[0]) and 0 in seen.pixels and not shifted:
        first = 0
    elif choice:
        first = int(choice == 'ignore' or count in seen.pixels)
    elif top == count and 0 in seen.pixels and not like_ade:
        raise UserError(
            f'{folder.root}: the masks run from 0 to {top}, but {listed.file} has only {count} names. Pass --mask-zero '
            'ignore if 0 is unlabelled, or --mask-zero class if it is a background to be learnt. '
            f'If 0 is {names[0]!r} and {top} is unlabelled, add a last line "void" to {listed.file} instead.'
        )
    elif top >= count:  # values past the end of the list are reported with their files
        first = int(count in seen.pixels)
    elif top == count - 1 and 0 in seen.pixels and not like_ade:
        first = 0
    elif like_ade and (top < count - 1 or 0 not in seen.pixels):
        first = 1
    else:
        raise UserError(
            f'{folder.root}: the masks go up to {top} and {listed.file} has {count} names, so {names[0]!r} could be '
            f'value 0 or value 1. Pass --mask-zero class if it is 0, or --mask-zero ignore if 0 is unlabelled.'
        )
    return dict(enumerate(names, first))


def _unnamed(folder: Folder, seen: Evidence) -> Names:
    values = sorted(set(seen.pixels) - {65535, -1})
    if len(values) > MAX_UNNAMED:
        raise UserError(
            f'{folder.root}: the masks hold {len(values)} different values. If these are classes, name them in '
            'classes.txt. If the masks were once JPEG or were resized smoothly, export them again as PNG.'
        )
    for value, choice, ask in ((0, folder.options.mask_zero, _ask_zero), (255, folder.options.mask_255, _ask_255)):
        if value in values and choice is None:
            if seen.layout != 'voc':
                raise ask(folder, seen)
            values.remove(value)
    return {value: f'class_{value}' if value < COLOUR else f'class_{value - COLOUR:06x}' for value in values}


def _unlisted_zero_is_class(folder: Folder, seen: Evidence) -> bool:
    if folder.options.mask_zero:
        return folder.options.mask_zero == 'class'
    if seen.layout == 'voc':
        return True
    if seen.zero_share > BACKGROUND_SHARE:
        if seen.layout != 'ade':
            raise _ask_zero(folder, seen)
        message = f'value 0 covers {seen.zero_share:.0%} of the pixels, and the ADE20K layout ignores it.'
        folder.report('warning', '', f'{message} If it is a background to be learnt, pass --mask-zero class.')
    return False


def _ask_zero(folder: Folder, seen: Evidence) -> UserError:
    return UserError(
        f'{folder.root}: no class is named for mask value 0 (black), which covers {seen.zero_share:.0%} of the pixels. '
        'Pass --mask-zero class if it is a background to be learnt, or --mask-zero ignore if it is unlabelled.'
    )


def _ask_255(folder: Folder, seen: Evidence) -> UserError:
    return UserError(
        f'{folder.root}: the masks have {_listing(sorted(seen.pixels))}. '
        'Pass --mask-255 class if 255 is foreground, or --mask-255 ignore if it is unlabelled.'
    )


def _listing(values: Sequence[int]) -> str:
    return ', '.join(map(describe, values[:20])) + (', ...' if len(values) > 20 else '')


def is_void(name: str) -> bool:
    return name.strip('_').lower() in VOID_NAMES


def is_background(name: str) -> bool:
    return name.strip('_').lower() in BACKGROUND_NAMES
