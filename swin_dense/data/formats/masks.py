"""Reading folders of images and masks, the ADE20K layout among them."""

from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from swin_dense.data.folder import Folder
from swin_dense.data.formats.class_list import ClassList, read_class_list
from swin_dense.data.formats.mask_pairs import Pairs, find_masks, pair_masks
from swin_dense.data.formats.mask_scan import Scan, are_blurred, scan_mask, stray_values
from swin_dense.data.formats.mask_values import Evidence, Layout, Names, name_values
from swin_dense.data.label_mapping import COLOUR, LabelMapping, channels, describe
from swin_dense.data.spec import DatasetSpec, Sample, quoted
from swin_dense.errors import UserError

find = find_masks


def read(folder: Folder, masks: list[str]) -> DatasetSpec:
    ade = any(mask.startswith(('annotations/training/', 'annotations/validation/')) for mask in masks)
    return read_pairs(folder, pair_masks(folder, masks), read_class_list(folder), 'ade' if ade else None)


def read_pairs(folder: Folder, pairs: Pairs, listed: ClassList | None, layout: Layout) -> DatasetSpec:
    parts, foreground = folder.choose_splits(pairs), _foreground(folder, listed)
    for mask in (mask for _, mask in pairs.get(None, []) if mask and 'train' in pairs):
        folder.report_unused(mask, 'it is in no split.')
        folder.accounted.add(mask)
    scans: dict[Path, Scan] = {}
    splits = {split: _read_split(folder, pairs[part], scans, foreground) for split, part in parts.items()}
    evidence = list(scans.values())
    stated = {*listed.values, *([0] if layout == 'ade' else [])} if listed and listed.values else set()
    if 'train' not in parts and not (0 in stated and all(scan.pixels.keys() <= stated | {255} for scan in evidence)):
        # Testing must read the values as training did, and the validation masks alone may lack a class.
        training = [folder.root / mask for _, mask in pairs.get('train', pairs.get(None, [])) if mask]
        evidence += filter(None, Folder(folder.root).read_each(partial(scan_mask, foreground=foreground), training))
    blurred = foreground if foreground and are_blurred(evidence, foreground, named=bool(listed)) else None
    if blurred:
        _sharpen(folder, scans, evidence, blurred)
    _refuse_smeared(folder, scans)
    evidence = [scan for scan in evidence if not scan.smeared]
    if not scans or any(scan.smeared for scan in scans.values()):
        return DatasetSpec(folder.root, 'semantic', listed.names if listed else [], {split: [] for split in splits})
    by_colour = _use_palette_colours(listed, evidence)
    for scan in evidence if by_colour else ():
        scan.pixels = _palette_pixels(scan)
    names, strays = _name_values(folder, listed, evidence, layout)
    _report_values(folder, listed, names, strays, scans)
    classes = list(dict.fromkeys(name for name in names.values() if name))
    position = {name: label for label, name in enumerate(classes)}
    labels = {value: position[name] if name else None for value, name in names.items()} | dict.fromkeys(sorted(strays))
    for sample in (sample for samples in splits.values() for sample in samples):
        assert sample.mask_path
        pixels: Counter[int] = Counter()
        for value, count in scans[sample.mask_path].pixels.items():
            if (label := labels.get(value)) is not None:
                pixels[label] += count
        sample.mask_labels = tuple(sorted(pixels))
        sample.mask_pixels = tuple(pixels[label] for label in sample.mask_labels)
    mapping = LabelMapping(labels, len(classes), by_colour, blurred)
    return DatasetSpec(folder.root, 'semantic', classes, splits, label_mapping=mapping)


def _read_split(
    folder: Folder, pairs: list[tuple[str, str | None]], scans: dict[Path, Scan], foreground: int | None
) -> list[Sample]:
    for image, mask in pairs:
        if mask is None:
            folder.report('error', image, 'its mask is missing. Add it, or remove the image.', 'missing masks')
    images = [folder.root / image for image, mask in pairs if mask]
    masks = [folder.root / mask for _, mask in pairs if mask]
    samples: list[Sample] = []
    headers, scanned = (
        folder.inspect_images(images),
        folder.read_each(partial(scan_mask, foreground=foreground), masks),
    )
    for path, mask_path, header, scan in zip(images, masks, headers, scanned, strict=True):
        if scan:
            scans[mask_path] = scan
        if header and scan and folder.check_size(path, header, scan.size, f'its mask {mask_path}'):
            samples.append(Sample(len(samples) + 1, path, *scan.size, mask_path=mask_path, mask_checksum=scan.checksum))
    return samples


def _foreground(folder: Folder, listed: ClassList | None) -> int | None:
    """The value beside 0, if the masks may have just those two classes and it is bright enough to survive a blur."""
    values = set(listed.values or ()) - {0} if listed else set()
    if 'ignore' in (folder.options.mask_zero, folder.options.mask_255) or len(values) > 1:
        return None
    value = values.pop() if values else 255
    return value if 100 <= channels(value).max() <= 255 and (not listed or len(listed.names) <= 2) else None


def _sharpen(folder: Folder, scans: dict[Path, Scan], evidence: Sequence[Scan], foreground: int) -> None:
    """Restate the scans as they are when each pixel goes to the nearer of 0 and the foreground."""
    for path, scan in scans.items():
        if scan.pixels.keys() - {0, foreground}:
            message = f'is blurred by JPEG or by resizing. Each pixel takes the nearer of 0 and {describe(foreground)}.'
            folder.report('warning', path, message, 'blurred masks')
    for scan in evidence:
        counts = {0: scan.size[0] * scan.size[1] - (scan.covered or 0), foreground: scan.covered}
        scan.pixels, scan.palette, scan.smeared = {value: n for value, n in counts.items() if n}, {}, False


def _refuse_smeared(folder: Folder, scans: dict[Path, Scan]) -> None:
    for path, scan in scans.items():
        if scan.smeared:
            message = f'JPEG compression has smeared this mask into {len(scan.pixels)} values. Export the masks as PNG.'
            folder.report('error', path, message, 'smeared masks')


def _name_values(folder: Folder, listed: ClassList | None, scans: list[Scan], layout: Layout) -> tuple[Names, set[int]]:
    """The class of each value, and the stray values. A rare value is a stray only if no reading can name it."""
    pixels: Counter[int] = Counter()
    for scan in scans:
        pixels.update(scan.pixels)
    both = any(1 in scan.pixels and 255 in scan.pixels for scan in scans)

    def attempt(left_out: Collection[int]) -> Names:
        kept, stated = Counter({value: count for value, count in pixels.items() if value not in left_out}), listed
        if listed and listed.coloured and max(kept) < COLOUR and not set(kept) <= {0, 255, *(listed.values or [])}:
            stated = replace(listed, values=None)  # the colours are for display, and the masks hold indices
        return name_values(folder, stated, Evidence(kept, layout, both))

    rare = stray_values(scans) - {0}
    if not rare or rare == pixels.keys():
        return attempt(()), set()
    with suppress(UserError):
        if pixels.keys() <= (names := attempt(())).keys():
            return names, set()
    names = attempt(rare)
    return names, rare - names.keys()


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


def _report_values(
    folder: Folder, listed: ClassList | None, names: Names, strays: set[int], scans: dict[Path, Scan]
) -> None:
    source = listed.file if listed else ''
    seen: set[int] = set()
    for path, scan in scans.items():
        seen.update(scan.pixels)
        if specks := [value for value in scan.pixels if value in strays]:
            count = sum(scan.pixels[value] for value in specks)
            message = f'has {count} stray pixels of no class, such as {describe(specks[0])}, which are ignored.'
            folder.report('warning', path, message, 'masks with stray pixels')
        if unknown := [value for value in scan.pixels if value not in names and value not in strays]:
            remedy = f'Name it in {source or "classes.txt"}, whose lines may be "VALUE name" or "name R G B".'
            if len(unknown) > 5:
                remedy = f'Nor do {len(unknown) - 1} more. If it was once a JPEG or resized smoothly, export it again.'
            folder.report('error', path, f'{describe(unknown[0])} belongs to no class. {remedy}', 'masks of this kind')
    shown = sorted(seen & {0, 1, 255} & names.keys())
    reading = [f'{value} is {repr(names[value]) if names[value] else "ignored"}' for value in shown]
    reading += [f'{describe(value)} is ignored' for value in sorted(seen - {0, 1, 255}) if not names.get(value, True)]
    if reading:
        folder.report('note', source, f'in the masks, {", ".join(reading)}.')
    present = {names.get(value, '') for value in seen - strays} - {None}
    if not present:
        folder.report('error', '', 'every pixel of the masks is ignored. Check --mask-zero and --mask-255.')
    elif len(present) == 1:
        folder.report('warning', '', 'the masks hold one class only, so predicting it everywhere scores perfectly.')
    if absent := [name for name in dict.fromkeys(names.values()) if name and name not in present]:
        folder.report('warning', source, f'no mask has pixels of {quoted(absent)}.')
