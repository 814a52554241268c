"""Reading COCO annotations, in the standard layout or as a labelling tool exports them."""

import math
import re
from collections import Counter, defaultdict
from pathlib import Path

from swin_dense.data import objects
from swin_dense.data.folder import Folder, name_of, named_split
from swin_dense.data.formats.coco_file import Annotation, CocoFile, Id, Rle, may_be_coco, parse, plain_id
from swin_dense.data.locate import locate_images
from swin_dense.data.objects import BadObject, Box
from swin_dense.data.spec import DatasetSpec, Instance, Sample, fill_ids, quoted
from swin_dense.errors import UserError

_OTHER_TASKS = ('captions_', 'person_keypoints_', 'stuff_', 'panoptic_', 'image_info_')


def find_annotations(folder: Folder) -> list[str]:
    """The COCO files. A damaged file with a likely name counts, so that reading it reports it."""

    def counts(file: str) -> bool:
        likely = bool(re.search('annot|coco|label|result|train|val|test', name_of(file).lower()))
        return name_of(file).startswith('instances_') or may_be_coco(folder.root / file, if_damaged=likely)

    files = [file for file in folder.files if file.lower().endswith('.json')]
    return [file for file in files if not name_of(file).startswith(_OTHER_TASKS) and counts(file)]


def read_coco(folder: Folder, files: list[str]) -> DatasetSpec:
    classes: list[str] = []
    splits = {}
    for split, file in _choose_files(folder, files).items():
        content = parse(folder, file)
        names = _category_names(folder, file, content)
        used = {names.get(plain_id(record.category_id)) for record in content.annotations}
        new = [name for name in dict.fromkeys(names.values()) if name not in classes]
        if classes:
            new = [name for name in new if name in used]
            if new:
                message = f'has objects of {quoted(new)}, but the training classes are {quoted(classes)}.'
                folder.report('error', file, f'{message} Spell the names alike, or list them in both files.')
        classes += new
        position = {name: label for label, name in enumerate(classes)}
        samples = _read_samples(folder, file, content)
        labels = {key: position[name] for key, name in names.items() if name in position}
        _read_objects(folder, file, content, samples, labels)
        splits[split] = [sample for sample in samples.values() if sample]
        _attach_stuff_maps(folder, splits[split])
    ids = {name: key for key, name in reversed(names.items())}  # of the last file, which is the validation file
    task = objects.settle_task(folder, splits)
    return DatasetSpec(folder.root, task, classes, splits, fill_ids([ids.get(name) for name in classes]), layout='COCO')


def read_image_list(file: str | Path, image_folder: str | Path) -> DatasetSpec:
    """Images without annotations, such as COCO's test-dev, as a 'val' split."""
    file, folder = Path(file).absolute(), Folder(Path(image_folder).absolute())
    content = parse(folder, file)
    ids = {name: key for key, name in _category_names(folder, str(file), content).items()}
    samples = [sample for sample in _read_samples(folder, str(file), content).values() if sample]
    category_ids = fill_ids(list(ids.values()))
    return DatasetSpec(folder.root, 'boxes', list(ids), {'val': samples}, category_ids, folder.findings(), 'COCO')


def _choose_files(folder: Folder, files: list[str]) -> dict[str, str]:
    parts = defaultdict(list)
    for file in files:
        parts[folder.split_of(file)].append(file)
    chosen = {}
    for split, part in folder.choose_splits(parts).items():
        candidates = [file for file in parts[part] if name_of(file).startswith('instances_')] or parts[part]
        if len(candidates) > 1:
            raise UserError(
                f'{folder.root} has several annotation files for the {split} split: {quoted(candidates)}. '
                f'Choose one with --{split}-split {candidates[0]}'
            )
        chosen[split] = candidates[0]
    for file in files:
        if file not in chosen.values() and named_split(file) is None and 'train' in chosen:
            folder.report('note', file, 'is not used. --train-split and --val-split choose the files.', 'unused files')
    return chosen


def _category_names(folder: Folder, file: str, content: CocoFile) -> dict[Id | None, str]:
    """Names by id, in order of id. Ids that share a name are one class."""
    used = {plain_id(key) for key in {record.category_id for record in content.annotations}}
    parents = {str(category.supercategory) for category in content.categories}
    names: dict[Id | None, str] = {}
    for category in content.categories:
        key, name = plain_id(category.id), str(category.name).strip()
        if category.supercategory == 'none' and name in parents and key not in used:
            folder.report('note', file, f'{name!r} (id {key}) only groups the other categories, and is left out.')
        elif names.setdefault(key, name) != name:
            folder.report('error', file, f'category id {key} is both {names[key]!r} and {name!r}. Give each its own.')
    return dict(sorted(names.items(), key=lambda pair: pair[0] if isinstance(pair[0], int) else math.inf))


def _read_samples(folder: Folder, file: str, content: CocoFile) -> dict[Id | None, Sample | None]:
    """Samples by the file's image id; None for an image that has been reported as unusable."""
    keys = [plain_id(entry.id) for entry in content.images]
    paths = locate_images(folder, file, [entry.file_name for entry in content.images])
    headers = iter(folder.inspect_images([path for path in paths if path]))
    samples: dict[Id | None, Sample | None] = {}
    names: dict[str, str] = {}
    for key, number, entry, path in zip(keys, fill_ids(keys), content.images, paths, strict=True):
        header = next(headers) if path else None
        if key in samples:
            earlier = samples[key]
            if earlier and earlier.path != path:
                message = f'image id {key} is both {earlier.path.name} and {entry.file_name}. Give each its own.'
                folder.report('error', file, message, 'repeated image ids')
            continue
        samples[key] = None
        if not (path and header):
            continue
        if (other := names.get(str(path))) == entry.file_name:
            folder.report('warning', file, f'{other} is listed under several ids.', 'repeated images')
        elif other:
            message = f'both {other} and {entry.file_name} lead to {path}. Add the one that is missing.'
            folder.report('error', file, message, 'missing images')
        names[str(path)] = entry.file_name
        size = (entry.width or header.width, entry.height or header.height)
        if folder.check_size(path, header, size, file):
            samples[key] = Sample(number, path, *size)
    return samples


def _read_objects(
    folder: Folder, file: str, content: CocoFile, samples: dict[Id | None, Sample | None], labels: dict[Id | None, int]
) -> None:
    unlabelled: Counter[Id | None] = Counter()
    wrong_areas = 0
    for record in content.annotations:
        category, image = plain_id(record.category_id), plain_id(record.image_id)
        if category not in labels:
            unlabelled[category] += 1
        elif image not in samples:
            message = f'annotation {record.id} is left out: its image_id {image!r} is not among the images.'
            folder.report('warning', file, message, 'objects without an image')
        elif sample := samples[image]:
            try:
                item = _read_object(record, sample, labels[category])
            except BadObject as error:
                folder.report('error', file, f'annotation {record.id} of {sample.path.name} {error}.', 'bad objects')
                continue
            wrong_areas += item.area != (record.area or 0)
            objects.add_object(folder, file, sample, item)
    for category, count in unlabelled.items():
        problem = 'no category' if category is None else f'category_id {category!r}, which is not in "categories"'
        message = f'{count} objects have {problem}, so their class is unknown. Label them and export again.'
        folder.report('error', file, message, 'unknown categories')
    if wrong_areas:
        folder.report('note', file, f'{wrong_areas} areas are larger than their boxes, and are worked out anew.')
    _check_box_form(folder, file, content, samples)


def _read_object(record: Annotation, sample: Sample, label: int) -> Instance:
    box = _read_box(record) if record.bbox else None
    mask: objects.Mask | None = None
    if isinstance(record.segmentation, Rle):
        mask = objects.clean_rle(record.segmentation.size, record.segmentation.counts, sample)
    elif record.segmentation:
        mask = objects.clean_polygons(record.segmentation, box)
    if box is None:
        if not mask:
            raise BadObject('has neither a bbox nor a segmentation')
        box = objects.bounds(mask)
    area = record.area or 0
    if area > 1.5 * (box[2] - box[0] + 1) * (box[3] - box[1] + 1):  # some converters write the image's area
        area = 0
    return Instance(label, box, area, bool(record.iscrowd), mask or None)


def _read_box(record: Annotation) -> Box:
    if record.bbox is None or len(record.bbox) != 4:
        raise BadObject(f'has the bbox {record.bbox}, which is not [x, y, width, height]')
    x, y, width, height = record.bbox
    turn = record.attributes.get('rotation') if isinstance(record.attributes, dict) else None
    if turn and isinstance(turn, int | float) and not record.segmentation:
        # CVAT stores the box before it was turned about its centre.
        cos, sin = abs(math.cos(math.radians(turn))), abs(math.sin(math.radians(turn)))
        across, down = width * cos + height * sin, width * sin + height * cos
        x, y, width, height = x + (width - across) / 2, y + (height - down) / 2, across, down
    if width < 0 or height < 0:  # drawn from the opposite corner
        x, y, width, height = min(x, x + width), min(y, y + height), abs(width), abs(height)
    return x, y, x + width, y + height


def _check_box_form(folder: Folder, file: str, content: CocoFile, samples: dict[Id | None, Sample | None]) -> None:
    """Catch a file whose boxes all follow another convention. On a sound file this stops within a few boxes."""
    fractions, corners, total, outside = True, True, 0, 0
    for record in content.annotations:
        sample = samples.get(plain_id(record.image_id))
        if sample and record.bbox and len(record.bbox) == 4:
            x, y, third, fourth = record.bbox
            fractions &= max(record.bbox) <= 1
            corners &= x < third <= sample.width + 1 and y < fourth <= sample.height + 1
            if not (fractions or corners):
                return
            total += 1
            outside += x + third > sample.width + 2 or y + fourth > sample.height + 2
    if total and (fractions or outside >= max(3, total / 5)):
        form = 'fractions of the image' if fractions else '[x1, y1, x2, y2]'
        folder.report('error', file, f'the boxes look like {form}. Convert them to [x, y, width, height] in pixels.')


def _attach_stuff_maps(folder: Folder, samples: list[Sample]) -> None:
    """Give a split its COCO-Stuff maps if it has them all."""
    present = {file for file in folder.files if file.startswith('stuffthingmaps/')}
    if not present:
        return
    maps = [f'stuffthingmaps/{sample.path.parent.name}/{sample.path.stem}.png' for sample in samples]
    missing = [file for file in maps if file not in present]
    if missing:
        message = f'is missing ({len(missing)} of {len(maps)} are), so this split is read without stuff maps.'
        folder.report('warning', missing[0], message)
        return
    for sample, file in zip(samples, maps, strict=True):
        sample.mask_path = folder.root / file
