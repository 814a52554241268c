"""Reading folders of images and masks, the ADE20K layout among them."""

import zlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from swin_dense.data.class_list import ClassList, read_class_list
from swin_dense.data.folder import Folder
from swin_dense.data.images import JPEG_FORMATS, ImageError, open_image
from swin_dense.data.label_mapping import COLOUR, LabelMapping, describe, palette_values, read_values
from swin_dense.data.meaning import Evidence, Meaning, find_meaning
from swin_dense.data.pairs import pair_masks
from swin_dense.data.spec import DatasetSpec, Sample, quoted

MAX_VALUES = 10_000  # in one mask


@dataclass
class Scan:
    """What one mask holds."""

    size: tuple[int, int]
    pixels: dict[int, int]  # by value
    palette: dict[int, int]  # the colour of each index in use; empty unless it is a palette image
    checksum: int


def read_masks(folder: Folder, masks: list[str]) -> DatasetSpec:
    pairs = pair_masks(folder, masks)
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
    meaning, by_colour = _interpret(folder, listed, evidence, _is_ade(masks))
    _report_values(folder, listed, meaning, scans)
    classes = list(dict.fromkeys(name for name in meaning.values() if name))
    position = {name: label for label, name in enumerate(classes)}
    labels = {value: position[name] if name else None for value, name in meaning.items()}
    for sample in (sample for samples in splits.values() for sample in samples):
        assert sample.mask_path
        present = {labels.get(value) for value in scans[sample.mask_path].pixels}
        sample.mask_labels = tuple(sorted(label for label in present if label is not None))
    label_mapping = LabelMapping(labels, len(classes), by_colour)
    return DatasetSpec(folder.root, 'semantic', classes, splits, layout='masks', label_mapping=label_mapping)


def _interpret(folder: Folder, listed: ClassList | None, scans: list[Scan], ade_layout: bool) -> tuple[Meaning, bool]:
    """What the values mean, and whether palette images go by colour. If they do, their scans are restated so."""
    by_colour = _use_palette_colours(listed, scans)
    pixels: Counter[int] = Counter()
    for scan in scans:
        if by_colour:
            scan.pixels = _palette_pixels(scan)
        pixels.update(scan.pixels)
    if listed and listed.coloured and max(pixels) < COLOUR and not set(pixels) <= {0, 255, *(listed.values or [])}:
        listed = replace(listed, values=None)  # the colours are for display, and the masks hold indices
    both = any(1 in scan.pixels and 255 in scan.pixels for scan in scans)
    return find_meaning(folder, listed, Evidence(pixels, ade_layout, both)), by_colour


def _is_ade(masks: list[str]) -> bool:
    return any(mask.startswith(('annotations/training/', 'annotations/validation/')) for mask in masks)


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
            samples.append(Sample(len(samples) + 1, path, *scan.size, mask_path=mask_path, mask_checksum=scan.checksum))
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
    palette = {index: colours[index] for index in pixels} if colours else {}
    return Scan(values.shape[::-1], pixels, palette, zlib.crc32(np.ascontiguousarray(values).data))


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
    present = {meaning.get(value, '') for value in seen} - {None}
    if not present:
        folder.report('error', '', 'every pixel of the masks is ignored. Check --mask-zero and --mask-255.')
    elif len(present) == 1:
        folder.report('warning', '', 'the masks hold one class only, so predicting it everywhere scores perfectly.')
    if absent := [name for name in dict.fromkeys(meaning.values()) if name and name not in present]:
        folder.report('warning', source, f'no mask has pixels of {quoted(absent)}.')
