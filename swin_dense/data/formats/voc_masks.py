"""Reading Pascal VOC's segmentation folders, which labelme2voc and CVAT's "Segmentation mask" also write."""

import re
from collections import defaultdict

import numpy as np

from swin_dense.data.folder import Folder
from swin_dense.data.formats.class_list import ClassList, read_class_list
from swin_dense.data.formats.image_sets import ImageSets
from swin_dense.data.formats.instance_maps import Classifier, Window, read_instances
from swin_dense.data.formats.mask_pairs import Pairs, pair_masks
from swin_dense.data.formats.mask_scan import scan_mask
from swin_dense.data.formats.mask_values import is_background
from swin_dense.data.formats.masks import read_pairs
from swin_dense.data.names import without_suffix
from swin_dense.data.spec import DatasetSpec, Sample, relative_path
from swin_dense.errors import UserError

CLASSES = """
    background aeroplane bicycle bird boat bottle bus car cat chair cow diningtable dog horse motorbike person
    pottedplant sheep sofa train tvmonitor
""".split()  # noqa: SIM905
# Old versions of labelme2voc keep arrays in SegmentationClass, and pictures in SegmentationClassPNG.
_CLASS_MASK = re.compile(r'(.*/)?segmentationclass(?:png|aug|raw)?/(.+)', re.IGNORECASE)
_OBJECT_MASK = re.compile(r'(.*/)?segmentationobject(?:png)?/(.+)\.png', re.IGNORECASE)


def find(folder: Folder) -> list[str]:
    return [image for image in folder.images if _CLASS_MASK.fullmatch(image)]


def has_objects(folder: Folder) -> bool:
    return any(map(_OBJECT_MASK.fullmatch, folder.files))


def read(folder: Folder, files: list[str]) -> DatasetSpec:
    semantic = folder.options.task in (None, 'semantic')
    if not (semantic or has_objects(folder)):
        raise UserError(f'{folder.root} has label maps but no SegmentationObject. Use upernet_swin_t_lite or the like.')
    # Sorted, SegmentationClass comes before its variants, which only fill its gaps.
    masks = sorted({_key(_CLASS_MASK, without_suffix(file)): file for file in reversed(files)}.values())
    images = sorted(set(folder.images).difference(files))
    pairs = _apply_lists(folder, pair_masks(folder, masks, images))
    spec = read_pairs(folder, pairs, read_class_list(folder) or _standard_classes(folder, masks), 'voc')
    return spec if semantic or folder.findings.has_errors() else _read_objects(folder, spec)


def _key(form: re.Pattern[str], file: str) -> tuple[str, ...]:
    """What an image's class mask and object mask have in common."""
    match = form.fullmatch(file)
    return match.groups('') if match else ()


def _apply_lists(folder: Folder, by_folder: Pairs) -> Pairs:
    """VOC has masks for only some of its images, so one is missing only where a list asks for it."""
    lists = ImageSets(folder, ('segmentation', 'main'))
    pairs: Pairs = defaultdict(list)
    for part, group in by_folder.items():
        for image, mask in group:
            parts = lists.parts_of(mask or image, image)
            for listed in [part] if parts is None else parts:
                if mask or (parts and lists.tasks == {'segmentation'}):
                    pairs[listed].append((image, mask))
    for (file, part), names in lists.unmatched().items():
        for name in names if part != 'test' and lists.tasks == {'segmentation'} else ():
            folder.report_missing(file, name, 'is missing. Add it, or remove its line.')
    return pairs


def _standard_classes(folder: Folder, masks: list[str]) -> ClassList | None:
    """VOC itself has no class list. Other data sets copy its layout, so the XML files must bear its names out."""
    agreeing = 0
    for mask in masks[:50]:
        top, name = _key(_CLASS_MASK, without_suffix(mask))
        if (folder.root / (file := f'{top}Annotations/{name}.xml')).exists():
            names = {item.text for item in folder.read_xml(file).findall('object/name')}
            (scan,) = Folder(folder.root).read_each(scan_mask, [folder.root / mask])
            values = scan.pixels.keys() - {0, 255} if scan else set()
            if not values <= {value for value, name in enumerate(CLASSES) if name in names}:
                return None
            agreeing += bool(values)
    listed = folder.files_ending('main/tvmonitor_train.txt', 'main/tvmonitor_trainval.txt')
    return ClassList('', CLASSES, list(range(len(CLASSES)))) if agreeing or listed else None


def _read_objects(folder: Folder, spec: DatasetSpec) -> DatasetSpec:
    """Each object of SegmentationObject has the class that most of its pixels have in SegmentationClass."""
    files = {key: file for file in folder.files if (key := _key(_OBJECT_MASK, file))}
    classes = [name for name in spec.classes if not is_background(name)]
    labels = {old: classes.index(name) for old, name in enumerate(spec.classes) if name in classes}
    splits: dict[str, list[tuple[Sample, str]]] = {split: [] for split in spec.splits}
    for split, samples in spec.splits.items():
        for sample in samples:
            assert sample.mask_path
            folder.accounted.add(mask := relative_path(sample.mask_path, folder.root))
            if file := files.get(_key(_CLASS_MASK, without_suffix(mask))):
                splits[split].append((sample, file))
            else:
                folder.report('error', mask, 'has no mask of its name in SegmentationObject. Add it.', 'missing masks')

    def classifier(sample: Sample) -> Classifier:
        assert spec.label_mapping and sample.mask_path
        label_map = spec.label_mapping.read(sample.mask_path)

        def classify(value: int, window: Window, pixels: np.ndarray) -> tuple[int, bool] | None:
            label = labels.get(int(np.bincount(label_map[window][pixels]).argmax()))
            return None if label is None else (label, False)

        return classify

    return read_instances(folder, classes, splits, classifier)
