"""Reading COCO annotations, in the standard layout or as a labelling tool exports them."""

import math
import re
from collections import Counter, defaultdict
from pathlib import Path

from swin_dense.data import objects
from swin_dense.data.folder import Folder
from swin_dense.data.formats.coco_file import Annotation, CocoFile, Id, Rle, parse, plain_id
from swin_dense.data.locate import ImageFinder
from swin_dense.data.names import name_of, named_split, stem_of
from swin_dense.data.objects import BadObject, Box
from swin_dense.data.spec import DatasetSpec, Instance, Sample, fill_ids, quoted
from swin_dense.errors import UserError

PREDICTIONS_MARK = 'The images that swin_dense predicted'  # in a list that holds no labels
_OTHER_TASKS = ('captions_', 'person_keypoints_', 'stuff_', 'panoptic_', 'image_info_')


def find(folder: Folder) -> list[str]:
    """The COCO files. A damaged file with a likely name counts, so that reading it reports it."""
    files = [file for file in folder.files_ending('.json') if not name_of(file).startswith(_OTHER_TASKS)]
    stems = set(map(stem_of, folder.images)) if files else set()

    def counts(file: str) -> bool:
        if _lists_predictions(folder, file):
            return False
        standard = name_of(file).startswith('instances_') and stem_of(file) not in stems
        if standard or folder.contains(file, b'"images"', b'"file_name"'):
            return True
        likely = stem_of(file) not in stems and re.search(
            'annot|coco|label|result|train|val|test', stem_of(file).lower()
        )
        return bool(likely) and _is_cut(folder.root / file) and not folder.contains(file, b'"original_width"')

    return list(filter(counts, files))


def _lists_predictions(folder: Folder, file: str) -> bool:
    return name_of(file) == 'images.json' and folder.contains(file, PREDICTIONS_MARK.encode())


def _is_cut(path: Path) -> bool:
    try:
        with path.open('rb') as file:
            file.seek(max(0, path.stat().st_size - 256))
            return file.read().rstrip()[-1:] not in (b'}', b']')
    except OSError:
        return True


def read(folder: Folder, files: list[str]) -> DatasetSpec:
    finder = ImageFinder(folder)
    classes: list[str] = []
    ids: dict[str, Id | None] = {}
    text_ids: dict[str, str] = {}
    splits: dict[str, list[Sample]] = {}
    for split, chosen in _choose_files(folder, files).items():
        parts = []
        for file in chosen:
            content = parse(folder, file)
            names = _category_names(folder, file, content)
            classes += _new_classes(folder, file, content, names, classes, after_training=bool(splits))
            position = {name: label for label, name in enumerate(classes)}
            samples = _read_samples(finder, file, content)
            labels = {key: position[name] for key, name in names.items() if name in position}
            _read_objects(folder, file, content, samples, labels)
            parts.append([sample for sample in samples.values() if sample])
            ids = {name: key for key, name in reversed(names.items())}  # the last file is the validation file
            text_ids = {str(item.name).strip(): item.id for item in content.categories if isinstance(item.id, str)}
        splits[split] = _join(folder, split, chosen, parts)
        _attach_stuff_maps(folder, splits[split])
    task = objects.settle_task(folder, splits)
    category_ids = fill_ids([ids.get(name) for name in classes])
    return DatasetSpec(folder.root, task, classes, splits, category_ids, text_ids=text_ids)


def read_image_list(file: str | Path, image_folder: str | Path) -> DatasetSpec:
    """Images without annotations, such as COCO's test-dev, as a 'val' split."""
    file, folder = Path(file).absolute(), Folder(Path(image_folder).absolute())
    content = parse(folder, file)
    ids = {name: key for key, name in _category_names(folder, str(file), content).items()}
    samples = [sample for sample in _read_samples(ImageFinder(folder), str(file), content).values() if sample]
    category_ids, findings = fill_ids(list(ids.values())), folder.findings.as_list()
    return DatasetSpec(folder.root, 'boxes', list(ids), {'val': samples}, category_ids, findings, 'COCO')


def _choose_files(folder: Folder, files: list[str]) -> dict[str, list[str]]:
    """Several files make one split if the user's word names them all, or if they are exports laid side by side."""
    parts = defaultdict(list)
    for file in files:
        parts[folder.split_of(file)].append(file)
    chosen = {}
    for split, part in folder.choose_splits(parts).items():
        candidates = [file for file in parts[part] if name_of(file).startswith('instances_')] or parts[part]
        shapes = {(name_of(file), *filter(named_split, file.split('/'))) for file in candidates}
        if len(shapes) > 1 and not getattr(folder.options, f'{split}_split'):
            raise UserError(
                f'{folder.root} has several annotation files for the {split} split: {quoted(candidates)}. '
                f'Choose one with --{split}-split {candidates[0]}, or several with a word that their paths share.'
            )
        chosen[split] = candidates
    for file in sorted(set(files).difference(*chosen.values())):
        folder.report_unused(file, '--train-split and --val-split choose the files.')
    for file in sorted(set(folder.files_ending('.json')).difference(files)):
        if name_of(file).startswith(_OTHER_TASKS):
            if 'train' in folder.splits:
                folder.report('note', file, f'{file} is for another task, and is not used.', 'such files')
        elif folder.contains(file, b'"annotations"', b'"categories"') and not _lists_predictions(folder, file):
            folder.report_unused(file, 'it lists no images.')
    return chosen


def _join(folder: Folder, split: str, files: list[str], parts: list[list[Sample]]) -> list[Sample]:
    if len(parts) == 1:
        return parts[0]
    sources: dict[Path, str] = {}
    for file, part in zip(files, parts, strict=True):
        for sample in part:
            if (other := sources.setdefault(sample.path, file)) != file:
                message = f'and {other} both label {sample.path}. Choose one with --{split}-split {file}'
                folder.report('error', file, message, 'images with two sets of labels')
    samples = [sample for part in parts for sample in part]
    if len({sample.id for sample in samples}) < len(samples):
        for number, sample in enumerate(samples, 1):
            sample.id, sample.text_id = number, None
    folder.report('note', '', f'the {split} split joins {quoted(files)}.')
    return samples


def _new_classes(
    folder: Folder, file: str, content: CocoFile, names: dict[Id | None, str], classes: list[str], after_training: bool
) -> list[str]:
    new = [name for name in dict.fromkeys(names.values()) if name not in classes]
    if new and classes and after_training:
        used = {names.get(plain_id(record.category_id)) for record in content.annotations}
        if new := [name for name in new if name in used]:
            message = f'has objects of {quoted(new)}, but the training classes are {quoted(classes)}.'
            folder.report('error', file, f'{message} Spell the names alike, or list them in both files.')
    return new


def _category_names(folder: Folder, file: str, content: CocoFile) -> dict[Id | None, str]:
    """Names by id, in order of id. Ids that share a name are one class."""
    used = {plain_id(key) for key in {record.category_id for record in content.annotations}}
    if used == {None} and not content.categories:  # makesense.ai writes this when no label was made
        folder.report('warning', file, "has no categories, so all its objects are of one class, 'object'.")
        return {None: 'object'}
    parents = {str(category.supercategory) for category in content.categories}
    names: dict[Id | None, str] = {}
    for category in content.categories:
        key, name = plain_id(category.id), str(category.name).strip()
        if category.supercategory == 'none' and name in parents and key not in used:
            folder.report('note', file, f'{name!r} (id {key}) only groups the other categories, and is left out.')
        elif names.setdefault(key, name) != name:
            folder.report('error', file, f'category id {key} is both {names[key]!r} and {name!r}. Give each its own.')
    return dict(sorted(names.items(), key=lambda pair: pair[0] if isinstance(pair[0], int) else math.inf))


def _read_samples(finder: ImageFinder, file: str, content: CocoFile) -> dict[Id | None, Sample | None]:
    """Samples by the file's image id; None for an image that has been reported as unusable."""
    folder, keys = finder.folder, [plain_id(entry.id) for entry in content.images]
    paths = finder.locate(file, [entry.file_name for entry in content.images])
    headers = iter(folder.inspect_images([path for path in paths if path]))
    samples: dict[Id | None, Sample | None] = {}
    seen: set[str] = set()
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
        if str(path) in seen:
            folder.report('warning', file, 'is listed under several ids.', 'repeated images', entry.file_name)
        seen.add(str(path))
        size = (entry.width or header.width, entry.height or header.height)
        if folder.check_size(path, header, size, file):
            samples[key] = Sample(number, path, *size, text_id=entry.id if isinstance(entry.id, str) else None)
    return samples


def _read_objects(
    folder: Folder, file: str, content: CocoFile, samples: dict[Id | None, Sample | None], labels: dict[Id | None, int]
) -> None:
    cleaner = objects.ObjectCleaner(folder)
    unlabelled: Counter[Id | None] = Counter()
    for record in content.annotations:
        category, image, at = plain_id(record.category_id), plain_id(record.image_id), f'annotation {record.id}'
        if category not in labels and (record.segmentation or any(record.bbox or ())):
            unlabelled[category] += 1
        elif image not in samples:
            message = f'is left out: its image_id {image!r} is not among the images.'
            folder.report('warning', file, message, 'objects without an image', at)
        elif sample := samples[image]:
            try:
                item = _read_object(record, sample, labels.get(category, -1))
            except BadObject as error:
                cleaner.refuse(file, f'{at} of {sample.path.name}', error)
                continue
            if record.area and not item.area and not objects.is_empty(item.box):
                folder.report('note', file, 'has an area larger than its box, which is worked out anew.', 'areas', at)
            if record.iscrowd and not item.crowd:
                message = "is one of CVAT's brush masks, and counts as an object in spite of its iscrowd."
                folder.report('note', file, message, 'brush masks', at)
            cleaner.add(file, at, sample, item)
    for category, count in unlabelled.items():
        problem = 'no category' if category is None else f'category_id {category!r}, which is not in "categories"'
        message = f'{count} objects have {problem}, so their class is unknown. Label them and export again.'
        folder.report('error', file, message, 'unknown categories')
    _check_box_form(folder, file, content, samples)


def _read_object(record: Annotation, sample: Sample, label: int) -> Instance:
    box = _read_box(record) if record.bbox else None
    mask: objects.Mask | None = None
    if isinstance(record.segmentation, Rle):
        mask = objects.clean_rle(record.segmentation.size, record.segmentation.counts, sample)
    elif record.segmentation:
        mask = objects.clean_polygons(record.segmentation, box)
    brush = _is_brush_mask(record)
    if box is None or brush:
        box = objects.bounds(mask) if mask else objects.NOWHERE
    area = record.area or 0
    if area > 1.5 * (box[2] - box[0] + 1) * (box[3] - box[1] + 1):  # some converters write the image's area
        area = 0
    return Instance(label, box, area, bool(record.iscrowd) and not brush, mask or None)


def _is_brush_mask(record: Annotation) -> bool:
    """CVAT sets iscrowd on whatever it stores as RLE. Its mark is the attribute "occluded", which COCO lacks."""
    attributes = record.attributes
    if not (record.iscrowd and isinstance(record.segmentation, Rle) and isinstance(attributes, dict)):
        return False
    return 'occluded' in attributes and not any(
        attributes.get(key) in (True, 'true') for key in ('is_crowd', 'iscrowd')
    )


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
        if sample and record.bbox and len(record.bbox) == 4 and any(record.bbox):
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
