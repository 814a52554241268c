"""Classes that are each other's mirror image, which flipping would teach under the wrong name."""

import re
from collections.abc import Sequence

from mmengine.config import Config

from swin_dense.config.tree import sections
from swin_dense.errors import logger

# What a mirror makes of a part of a class's name.
_MIRRORED = {
    r'(?i)left': 'right',
    r'(?i)(?<![a-z])l(?![a-z])': 'r',
    r'(?i)(?<![a-z])cw(?![a-z])': 'ccw',
    r'(?i)(anti|counter)[ _-]?(?=clockwise)': '',
    r'^b$': 'd',
    r'^p$': 'q',
}


def mirrored_classes(names: Sequence[str]) -> str | None:
    """The first such pair, in words."""
    known = {name.casefold(): name for name in names}
    for name in names:
        for pattern, image in _MIRRORED.items():
            if (other := known.get(re.sub(pattern, image, name).casefold(), name)).casefold() != name.casefold():
                return f'a mirror turns {name!r} into {other!r}'
    return None


def warn_if_mirroring(config: Config, names: Sequence[str]) -> None:
    flips = [step for step in sections(config.train_dataloader) if step.get('type') == 'RandomFlip']
    if any(step.get('prob') and not step.get('swap_seg_labels') for step in flips) and (why := mirrored_classes(names)):
        logger.warning(
            f'This config flips its training images, and {why}, so it will confuse them. Take RandomFlip out of its '
            'pipeline, or leave the config out to have the augmentation chosen from the data.'
        )
