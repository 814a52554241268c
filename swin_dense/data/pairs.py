"""Telling masks from images, and finding the mask of each image."""

import re
from collections import defaultdict
from functools import lru_cache

from swin_dense.data.folder import SPLIT_WORD, Folder, name_of, parent_of, stem_of
from swin_dense.data.images import is_image
from swin_dense.errors import UserError

_MASK_WORD = re.compile(
    r'(?<![a-z])(masks?|labels?|ann|(train|val|test)?annot|annotations?|gt|ground_?truth|segs?|segmentations?'
    r'|segmentationclass)(?![a-z])'
)
_IMAGE_WORD = re.compile(r'(?<![a-z])(images?|imgs?|jpegimages|dir)(?![a-z])')
_MASK_ENDING = re.compile(r'[_.-](mask|label|gt|seg|segmentation|l)$')
_COCO_EXTRAS = ('annotations/panoptic_', 'annotations/stuff_', 'stuffthingmaps/')


@lru_cache(maxsize=4096)
def is_mask_folder(path: str) -> bool:
    """The last part that tells decides, as in segmentation/images."""
    for part in reversed(path.lower().split('/')):
        if _MASK_WORD.search(part) or _IMAGE_WORD.search(part):
            return bool(_MASK_WORD.search(part))
    return False


def find_masks(folder: Folder) -> list[str]:
    """Images in a mask folder, or named like NAME_mask.png, provided that there are other images too."""
    images = [file for file in folder.files if is_image(file) and not file.startswith(_COCO_EXTRAS)]
    masks = [file for file in images if is_mask_folder(parent_of(file)) or stem_of(file).lower().endswith('_mask')]
    return masks if len(masks) < len(images) else []


@lru_cache(maxsize=4096)
def _place(path: str) -> tuple[str, ...]:
    """What images/train/city and masks/train/city have in common."""
    rest = SPLIT_WORD.sub('', _IMAGE_WORD.sub('', _MASK_WORD.sub('', path.lower())))
    return tuple(re.findall(r'[^\W_]+', rest))


def pair_masks(folder: Folder, masks: list[str]) -> dict[str | None, list[tuple[str, str | None]]]:
    """(image, mask) by split. The mask is None where it is missing."""
    exact, shortened = defaultdict(list), defaultdict(list)
    for mask in masks:
        exact[stem_of(mask).lower()].append(mask)
        shortened[_MASK_ENDING.sub('', stem_of(mask).lower())].append(mask)
    unused = set(masks)
    found: dict[str, list[str]] = {}
    for image in [file for file in folder.files if is_image(file) and file not in unused]:
        stem, place = stem_of(image).lower(), parent_of(image)
        candidates = exact.get(stem) or shortened.get(stem) or shortened.get(name_of(image).lower(), [])
        candidates = [mask for mask in candidates if folder.split_of(parent_of(mask)) in (None, folder.split_of(place))]
        found[image] = [mask for mask in candidates if _place(parent_of(mask)) == _place(place)] or candidates
        if len(found[image]) > 1:
            found[image] = [mask for mask in found[image] if stem_of(mask) == stem_of(image)] or found[image]
    labelled = {parent_of(image) for image, candidates in found.items() if candidates}
    if not labelled:
        raise UserError(f'No image in {folder.root} has the name of a mask such as {masks[0]}. Name each pair alike.')
    pairs = defaultdict(list)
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
        elif split is None:
            folder.report('note', image, 'is left out: nothing in its folder has a mask.', 'images without masks')
    in_use = {parent_of(mask) for mask in owners}
    for mask in masks:
        if mask not in owners and parent_of(mask) in in_use:
            folder.report('warning', mask, 'is left out: its image is missing.', 'masks without an image')
    return pairs
