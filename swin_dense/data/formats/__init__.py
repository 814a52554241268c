"""One reader for each format that labelling tools write, and the choice among them."""

from collections.abc import Callable
from typing import NamedTuple

from swin_dense.data.folder import Folder
from swin_dense.data.formats import cityscapes, coco, cvat, label_studio, labelme, masks, voc, voc_masks, yolo
from swin_dense.data.spec import DatasetSpec
from swin_dense.errors import UserError


class Format(NamedTuple):
    name: str
    find: Callable[[Folder], list[str]]  # the label files, told cheaply; none if the folder is not of this format
    read: Callable[[Folder, list[str]], DatasetSpec]
    holds: str  # 'objects' or 'masks'
    converts: bool = False  # it can also give the other of the two, where no format holds that


# Where a folder has several, the first that suits the task is read.
FORMATS = (
    Format('COCO', coco.find, coco.read, 'objects'),
    Format('YOLO', yolo.find, yolo.read, 'objects'),
    Format('Pascal VOC', voc.find, voc.read, 'objects'),
    Format('CVAT', cvat.find, cvat.read, 'objects', converts=True),
    Format('labelme', labelme.find, labelme.read, 'objects', converts=True),
    Format('Label Studio', label_studio.find, label_studio.read, 'objects', converts=True),
    Format('Label Studio brushes', label_studio.find_brushes, label_studio.read_brushes, 'objects', converts=True),
    Format('Cityscapes', cityscapes.find, cityscapes.read, 'masks', converts=True),
    Format('Pascal VOC masks', voc_masks.find, voc_masks.read, 'masks', converts=True),
    Format('masks', masks.find, masks.read, 'masks'),
)


def read_labels(folder: Folder) -> DatasetSpec:
    """Read the format that suits the task, and name the label files that this passes over."""
    found = {form: files for form in FORMATS if (files := form.find(folder))}
    chosen = _choose(folder, found)
    spec = chosen.read(folder, found[chosen])
    spec.layout = chosen.name
    for form, files in found.items():
        if form.holds == 'objects' == chosen.holds and form != chosen:
            for file in files:
                folder.report_unused(file, f'it is {form.name}, and the {chosen.name} labels are read.')
    if spec.task != 'semantic' and chosen.holds == 'objects' and (folder.options.mask_zero or folder.options.mask_255):
        folder.report('warning', '', '--mask-zero and --mask-255 apply to label maps, and these labels are objects.')
    return spec


def _choose(folder: Folder, found: dict[Format, list[str]]) -> Format:
    task = folder.options.task
    first = {form.holds: form for form in reversed(found)}
    if task is None and len(first) > 1:
        raise UserError(
            f'{folder.root} has both objects ({found[first["objects"]][0]}) and masks ({found[first["masks"]][0]}). '
            'Choose with --task boxes, --task instances or --task semantic.'
        )
    wanted = 'masks' if task == 'semantic' else 'objects' if task else next(iter(first), 'objects')
    candidates = [form for form in found if form.holds == wanted] + [form for form in found if form.converts]
    if task == 'instances' and voc_masks.has_objects(folder):  # VOC's XML has only their boxes
        candidates.sort(key=lambda form: form.read is voc.read)
    if candidates:
        return candidates[0]
    if found:
        form = next(iter(found))
        other = 'objects, use cascade' if form.holds == 'objects' else 'label maps, use upernet'
        raise UserError(
            f'Found no labels for the task {task} in {folder.root}, only {form.holds} such as {found[form][0]}. '
            f'If it is labelled with {other}_swin_t_lite or a config like it.'
        )
    archives = ''.join(f' Unpack {file} first.' for file in folder.files_ending('.zip', '.tar', '.tar.gz')[:1])
    raise UserError(
        f'Found no labels in {folder.root}. Expected COCO JSON, YOLO labels with a data.yaml, Pascal VOC, an export of '
        f'CVAT, labelme or Label Studio, Cityscapes, or masks (images/NAME.jpg and masks/NAME.png).{archives}'
    )
