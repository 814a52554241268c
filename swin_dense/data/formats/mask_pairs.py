"""Telling masks from images, and finding the mask of each image."""

import re
from collections import defaultdict
from functools import lru_cache

from swin_dense.data.folder import Folder
from swin_dense.data.names import IMAGE_WORD, MASK_WORD, SPLIT_WORD, is_mask_folder, name_of, parent_of, stem_of
from swin_dense.errors import UserError

Pairs = dict[str | None, list[tuple[str, str | None]]]  # (image, mask) by split. The mask is None where it is missing.
_MASK_ENDING = re.compile(r'[_.-](mask|label|gt|seg|segmentation|l)$')
_COCO_EXTRAS = ('annotations/panoptic_', 'annotations/stuff_', 'stuffthingmaps/')


def find_masks(folder: Folder) -> list[str]:
    """Images in a mask folder, or named like NAME_mask.png, provided that there are other images too."""
    images = [file for file in folder.images if not file.startswith(_COCO_EXTRAS)]
    masks = [file for file in images if is_mask_folder(parent_of(file)) or stem_of(file).lower().endswith('_mask')]
    return masks if len(masks) < len(images) else []


@lru_cache(maxsize=4096)
def _place(path: str) -> tuple[str, ...]:
    """What images/train/city and masks/train/city have in common."""
    rest = SPLIT_WORD.sub('', IMAGE_WORD.sub('', MASK_WORD.sub('', path.lower())))
    return tuple(re.findall(r'[^\W_]+', rest))


def pair_masks(folder: Folder, masks: list[str], images: list[str] | None = None) -> Pairs:
    """Without `images`, all other pictures are images. Those of a folder without masks and split are left out."""
    found = _candidates(folder, masks, sorted(set(folder.images).difference(masks)) if images is None else images)
    labelled = {parent_of(image) for image, candidates in found.items() if candidates}
    if not labelled:
        raise UserError(f'No image in {folder.root} has the name of a mask such as {masks[0]}. Add or rename images.')
    pairs: Pairs = defaultdict(list)
    owners: dict[str, str] = {}
    for image, candidates in found.items():
        split = folder.split_of(parent_of(image))
        if len(candidates) > 1:
            raise UserError(f'{folder.root / image} has two masks, {candidates[0]} and {candidates[1]}. Keep one.')
        if candidates and owners.setdefault(candidates[0], image) != image:
            message = f'fits both {owners[candidates[0]]} and {image}. Give each image a mask of its own.'
            folder.report('error', candidates[0], message, 'shared masks')
        if parent_of(image) in labelled or split in ('train', 'val'):
            pairs[split].append((image, candidates[0] if candidates else None))
    in_use = {parent_of(mask) for mask in owners}
    for mask in masks:
        if mask not in owners and parent_of(mask) in in_use:
            folder.report_unused(mask, 'no image has its name.')
            folder.accounted.add(mask)
    return pairs


def _candidates(folder: Folder, masks: list[str], images: list[str]) -> dict[str, list[str]]:
    """The masks of an image's name, from the folder that goes with the image's if there is one."""
    exact, shortened = defaultdict(list), defaultdict(list)
    for mask in masks:
        stem = stem_of(mask).lower()
        for place in (_place(parent_of(mask)), None):
            exact[place, stem].append(mask)
            shortened[place, _MASK_ENDING.sub('', stem)].append(mask)
    twinned = {_place(parent_of(mask)) for mask in masks} & {_place(parent_of(image)) for image in images}
    found = {}
    for image in images:
        stem, home = stem_of(image).lower(), parent_of(image)
        splits = (None, folder.split_of(home))
        for place in (_place(home), None):
            named = exact.get((place, stem)) or shortened.get((place, stem))
            named = named or shortened.get((place, name_of(image).lower()), [])
            found[image] = [mask for mask in named if folder.split_of(parent_of(mask)) in splits]
            if place is None:  # masks/cam2/0.png is not the mask of images/cam1/0.jpg
                found[image] = [
                    mask for mask in found[image] if not _apart(_place(home), _place(parent_of(mask)), twinned)
                ]
            if found[image]:
                break
        if len(found[image]) > 1:
            found[image] = [mask for mask in found[image] if stem_of(mask) == stem_of(image)] or found[image]
    return found


def _apart(first: tuple[str, ...], second: tuple[str, ...], twinned: set[tuple[str, ...]]) -> bool:
    """Whether two places that both have a name of their own cannot go together, as one has a twin on the other side."""
    return bool(first and second) and (first in twinned or second in twinned)
