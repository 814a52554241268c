"""Reading folders of images and masks, the ADE20K layout among them."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

import numpy as np

from swin_dense.data.class_list import ClassList, read_class_list
from swin_dense.data.coding import COLOUR, MaskCoding, describe, palette_values, read_values
from swin_dense.data.folder import SPLIT_WORD, Folder, name_of, parent_of, stem_of
from swin_dense.data.images import JPEG_FORMATS, ImageError, is_image, open_image
from swin_dense.data.meaning import Evidence, Meaning, find_meaning
from swin_dense.data.spec import DatasetSpec, Sample, quoted
from swin_dense.errors import UserError

_MASK_WORD = re.compile(
    r'(?<![a-z])(masks?|labels?|ann|(train|val|test)?annot|annotations?|gt|ground_?truth|segs?|segmentations?'
    r'|segmentationclass)(?![a-z])'
)
_IMAGE_WORD = re.compile(r'(?<![a-z])(images?|imgs?|jpegimages|dir)(?![a-z])')
_MASK_ENDING = re.compile(r'[_.-](mask|label|gt|seg|segmentation|l)$')
MAX_VALUES = 10_000  # in one mask


@dataclass
class Scan:
    """What one mask holds."""

    size: tuple[int, int]
    pixels: dict[int, int]  # by value
    palette: dict[int, int]  # the colour of each index in use; empty unless it is a palette image


@lru_cache(maxsize=4096)
def is_mask_folder(path: str) -> bool:
    """The last part that tells decides, as in segmentation/images."""
    for part in reversed(path.lower().split('/')):
        if _MASK_WORD.search(part) or _IMAGE_WORD.search(part):
            return bool(_MASK_WORD.search(part))
    return False


def find_masks(folder: Folder) -> list[str]:
    """Images in a mask folder, or named like NAME_mask.png."""
    files = filter(is_image, folder.files)
    return [file for file in files if is_mask_folder(parent_of(file)) or stem_of(file).lower().endswith('_mask')]


def read_masks(folder: Folder, masks: list[str]) -> DatasetSpec:
    pairs = _pair(folder, masks)
    parts = folder.choose_splits(pairs)
    listed = read_class_list(folder)
    splits: dict[str, list[Sample]] = {}
    scans: dict[Path, Scan] = {}
    for split, part in parts.items():
        splits[split] = _read_split(folder, pairs[part], scans)
    if not scans:
        return DatasetSpec(folder.root, 'semantic', listed.names if listed else [], splits, layout='masks')
    evidence = list(scans.values())
    if 'train' not in parts and not (listed and listed.values and (0 in listed.values or _is_ade(masks))):
        # Testing must read the values as training did, and the validation masks alone may lack a class.
        training = [folder.root / mask for _, mask in pairs.get('train', pairs.get(None, [])) if mask]
        evidence += filter(None, Folder(folder.root).read_each(_scan, training))
    by_colour = _use_palette_colours(listed, evidence)
    if by_colour:
        for scan in evidence:
            scan.pixels = _palette_pixels(scan)
    pixels: Counter[int] = Counter()
    for scan in evidence:
        pixels.update(scan.pixels)
    if listed and listed.coloured and max(pixels) < COLOUR and not set(pixels) <= {0, 255, *(listed.values or [])}:
        listed = replace(listed, values=None)  # the colours are for display, and the masks hold indices
    both = any(1 in scan.pixels and 255 in scan.pixels for scan in evidence)
    meaning = find_meaning(folder, listed, Evidence(pixels, _is_ade(masks), both))
    classes = list(dict.fromkeys(name for name in meaning.values() if name))
    _report_values(folder, listed, meaning, scans)
    position = {name: label for label, name in enumerate(classes)}
    labels = {value: position[name] if name else None for value, name in meaning.items()}
    coding = MaskCoding(labels, len(classes), by_colour)
    return DatasetSpec(folder.root, 'semantic', classes, splits, layout='masks', coding=coding)


def _is_ade(masks: list[str]) -> bool:
    return any(mask.startswith(('annotations/training/', 'annotations/validation/')) for mask in masks)


@lru_cache(maxsize=4096)
def _place(path: str) -> tuple[str, ...]:
    """What images/train/city and masks/train/city have in common."""
    rest = SPLIT_WORD.sub('', _IMAGE_WORD.sub('', _MASK_WORD.sub('', path.lower())))
    return tuple(re.findall(r'[^\W_]+', rest))


def _pair(folder: Folder, masks: list[str]) -> dict[str | None, list[tuple[str, str | None]]]:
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


def _read_split(folder: Folder, pairs: list[tuple[str, str | None]], scans: dict[Path, Scan]) -> list[Sample]:
    for image, mask in pairs:
        if mask is None:
            folder.report('error', image, 'its mask is missing. Add it, or remove the image.', 'missing masks')
    images = [folder.root / image for image, mask in pairs if mask]
    masks = [folder.root / mask for _, mask in pairs if mask]
    samples: list[Sample] = []
    rows = zip(images, masks, folder.inspect_images(images), folder.read_each(_scan, masks), strict=True)
    for path, mask_path, header, scan in rows:
        if scan:
            scans[mask_path] = scan
        if header and scan and folder.check_size(path, header, scan.size, f'its mask {mask_path}'):
            samples.append(Sample(len(samples) + 1, path, *scan.size, mask_path=mask_path))
    return samples


def _scan(path: Path) -> Scan:
    with open_image(path) as image:
        values = read_values(image, path)
        if image.mode in ('L', 'P'):
            pixels = {value: count for value, count in enumerate(image.histogram()) if count}
        else:
            distinct, counts = np.unique(values, return_counts=True)
            if len(distinct) > MAX_VALUES and image.format not in JPEG_FORMATS:
                raise ImageError(path, f'has {len(distinct)} different values: it is a picture, not a mask.')
            pixels = dict(zip(distinct.tolist(), counts.tolist(), strict=True))
        if image.format in JPEG_FORMATS and len(pixels) > 1 and set(pixels) != {0, 255}:
            problem = f'JPEG compression has smeared this mask into {len(pixels)} values. Export the masks as PNG.'
            raise ImageError(path, problem)
        colours = palette_values(image).tolist() if image.mode == 'P' else None
    return Scan(values.shape[::-1], pixels, {index: colours[index] for index in pixels} if colours else {})


def _use_palette_colours(listed: ClassList | None, scans: Sequence[Scan]) -> bool:
    """Indices are the labels, unless the class list names the colours or the files disagree on their indices."""
    entries = {entry for scan in scans for entry in scan.palette.items()}
    colours = {colour for _, colour in entries}
    if listed and listed.coloured and colours <= {0, 255, *(listed.values or [])}:
        return True
    if any(max(scan.pixels) >= COLOUR for scan in scans):
        return True
    return len({index for index, _ in entries}) < len(entries)


def _palette_pixels(scan: Scan) -> dict[int, int]:
    pixels: Counter[int] = Counter()
    for value, count in scan.pixels.items():
        pixels[scan.palette.get(value, value)] += count
    return pixels


def _report_values(folder: Folder, listed: ClassList | None, meaning: Meaning, scans: dict[Path, Scan]) -> None:
    source = listed.file if listed else ''
    seen: set[int] = set()
    for path, scan in scans.items():
        seen.update(scan.pixels)
        if unknown := [value for value in scan.pixels if value not in meaning]:
            remedy = f'Name it in {source or "classes.txt"}, whose lines may be "VALUE name" or "name R G B".'
            if len(unknown) > 5:
                remedy = f'Nor do {len(unknown) - 1} more. If it was once a JPEG or resized smoothly, export it again.'
            folder.report('error', path, f'{describe(unknown[0])} belongs to no class. {remedy}', 'masks of this kind')
    shown = sorted(seen & {0, 1, 255} & meaning.keys())
    reading = [f'{value} is {repr(meaning[value]) if meaning[value] else "ignored"}' for value in shown]
    reading += [f'{describe(value)} is ignored' for value in sorted(seen - {0, 1, 255}) if not meaning.get(value, True)]
    if reading:
        folder.report('note', source, f'in the masks, {", ".join(reading)}.')
    if len({meaning.get(value, '') for value in seen} - {None}) < 2:
        folder.report(
            'warning', '', 'the masks hold fewer than two classes, so any prediction of one scores perfectly.'
        )
    absent = {name for name in meaning.values() if name} - {meaning.get(value) for value in seen}
    if absent:
        from_list = [name for name in dict.fromkeys(meaning.values()) if name in absent]
        folder.report('warning', source, f'no mask has pixels of {quoted(from_list)}.')
