"""Reading Cityscapes as it is downloaded, and CVAT's export in its layout."""

import re
from collections import defaultdict

from swin_dense.data.folder import Folder
from swin_dense.data.formats.class_list import ClassList, read_class_list
from swin_dense.data.formats.instance_maps import read_instances
from swin_dense.data.formats.mask_pairs import Pairs
from swin_dense.data.formats.masks import read_pairs
from swin_dense.data.locate import ImageFinder
from swin_dense.data.names import parent_of
from swin_dense.data.spec import DatasetSpec, Sample
from swin_dense.errors import UserError

# The label ids that the benchmark scores, in the order of their training ids. From 24, they have instances.
CLASSES = {
    7: 'road', 8: 'sidewalk', 11: 'building', 12: 'wall', 13: 'fence', 17: 'pole', 19: 'traffic light',
    20: 'traffic sign', 21: 'vegetation', 22: 'terrain', 23: 'sky', 24: 'person', 25: 'rider', 26: 'car', 27: 'truck',
    28: 'bus', 31: 'train', 32: 'motorcycle', 33: 'bicycle',
}  # fmt: skip
_LAST_ID, _FIRST_THING = 33, 24
_ENDINGS = ('_gtfine_labelids.png', '_gtfine_labeltrainids.png', '_gtcoarse_labelids.png')  # by preference
_MASK = re.compile(r'(?P<stem>.*)(?P<quality>_gt(?:fine|coarse))_label(?P<train>train)?ids\.png', re.IGNORECASE)


def find(folder: Folder) -> list[str]:
    return next(filter(None, map(folder.files_ending, _ENDINGS)), [])


def read(folder: Folder, masks: list[str]) -> DatasetSpec:
    pairs, listed = _pair(folder, masks), read_class_list(folder)
    if listed and (listed.coloured or not listed.values):  # CVAT numbers the lines of its label_colors.txt
        listed = ClassList(listed.file, listed.names, list(range(len(listed.names))))
    if listed and listed.names == list(CLASSES.values()):
        listed = None  # a list of the usual classes does not change their ids
    if folder.options.task not in (None, 'semantic'):
        return _read_objects(folder, pairs, listed)
    if listed is None and 'train' in masks[0].rpartition('_')[2].lower():
        listed = ClassList('', list(CLASSES.values()), list(range(len(CLASSES))))
    elif listed is None:
        unscored = [value for value in range(_LAST_ID + 1) if value not in CLASSES]
        listed = ClassList('', [*CLASSES.values(), *['void'] * len(unscored)], [*CLASSES, *unscored])
    return read_pairs(folder, pairs, listed, None)


def _pair(folder: Folder, masks: list[str]) -> Pairs:
    """gtFine/train/ulm/NAME_gtFine_labelIds.png belongs to leftImg8bit/train/ulm/NAME_leftImg8bit.png."""
    finder, by_place = ImageFinder(folder), defaultdict(list)
    for mask in masks:
        by_place[parent_of(mask)].append(mask)
    wanted = set(folder.choose_splits({folder.split_of(place) for place in by_place}).values())
    pairs: Pairs = {folder.split_of(place): [] for place in by_place}
    for place, group in by_place.items():
        if (part := folder.split_of(place)) in wanted:
            names = [_MASK.sub(r'\g<stem>_leftImg8bit', mask) for mask in group]
            for mask, match in zip(group, finder.match(f'{place}/', names, stated=False), strict=True):
                if finder.claim(mask, match) and match.image:
                    pairs[part].append((match.image, mask))
    return pairs


def _read_objects(folder: Folder, pairs: Pairs, listed: ClassList | None) -> DatasetSpec:
    """An object's value is 1000 times its label id, plus a number. A group that was not told apart has the bare id."""
    things = {value: name for value, name in CLASSES.items() if value >= _FIRST_THING}
    if listed and listed.values:
        things = {value: name for value, name in zip(listed.values, listed.names, strict=True) if value}
    classes = list(dict.fromkeys(things.values()))
    splits: dict[str, list[tuple[Sample, str]]] = {}
    for split, part in folder.choose_splits(pairs).items():
        paths, splits[split] = [folder.root / image for image, _ in pairs[part]], []
        for path, header, (_, mask) in zip(paths, folder.inspect_images(paths), pairs[part], strict=True):
            file = _MASK.sub(r'\g<stem>\g<quality>_instanceIds.png', mask or '')
            if not (folder.root / file).exists():
                raise UserError(f'{folder.root / file} is missing. Without it, use upernet_swin_t_lite or the like.')
            folder.accounted.add(mask or '')
            if header:
                splits[split].append((Sample(len(splits[split]) + 1, path, header.width, header.height), file))

    def classify(value: int, *_: object) -> tuple[int, bool] | None:
        name = things.get(value // 1000 or value)
        return (classes.index(name), value < 1000) if name else None

    return read_instances(folder, classes, splits, lambda _: classify)
