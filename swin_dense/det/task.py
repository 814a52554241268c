"""The `Task` of detection and instance segmentation."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from mmdet.datasets import CocoDataset
from mmdet.registry import DATASETS
from mmengine.config import Config
from pycocotools.mask import toBbox
from torch import nn

from swin_dense.config.parts import Section, default_names, drop_teacher, fit_class_weights
from swin_dense.config.tree import sections
from swin_dense.data.spec import DatasetSpec, Kind
from swin_dense.det.families import (
    BRANCHES,
    Trait,
    class_heads,
    detector,
    drop_branch,
    has_branch,
    most_detections,
    traits,
)
from swin_dense.errors import UserError, logger
from swin_dense.inference.result import Result
from swin_dense.rle import encode_crop

_UNUSED_COCO_IDS = (12, 26, 29, 30, 45, 66, 68, 69, 71, 83)


def kind(config: Config) -> Kind:
    return 'instances' if has_branch(config.model, 'mask') or Trait.MASKS in traits(config.model) else 'boxes'


def default_classes(config: Config) -> list[str]:
    counts = [_count(head) for head in class_heads(config.model)]
    return default_names(config, next(filter(None, counts), 1), DATASETS, CocoDataset.METAINFO['classes'])


def default_category_ids(class_names: Sequence[str]) -> list[int] | None:
    is_coco = tuple(name.replace('_', ' ') for name in class_names) == CocoDataset.METAINFO['classes']
    return [number for number in range(1, 91) if number not in _UNUSED_COCO_IDS] if is_coco else None


def fit_classes(config: Config, count: int) -> None:
    model, family = config.model, traits(config.model)
    if Trait.ONE_CLASS in family and count > 1:
        raise UserError(f'{model.type} finds objects of one class only, and the data has {count}. Use another model.')
    for head in class_heads(model):
        fit_class_weights(head, _count(head), count)
        if Trait.STUFF not in family:
            head['num_classes'] = count
        elif _count(head) != count:
            head.update(num_things_classes=count, num_stuff_classes=0)
    if Trait.STUFF in family:
        model.test_cfg['instance_on'] = True
        if not model.panoptic_head.get('num_stuff_classes', 1):
            model.test_cfg['panoptic_on'] = False
    if teacher := model.get('teacher_bbox_head'):
        if model.get('teacher_ckpt') and teacher['num_classes'] != count:
            raise UserError(
                f"This model's teacher knows {teacher['num_classes']} other classes. Train a teacher on this data, "
                'then set model.teacher_ckpt and model.teacher_bbox_head.num_classes.'
            )
        teacher['num_classes'] = count
    _fit_detections(detector(model), config.get('max_detections'), count, family)


def fit_training_data(config: Config, spec: DatasetSpec) -> None:
    model, family, unused = config.model, traits(config.model), []
    if spec.task == 'boxes':
        unused.append('with_mask')
        if Trait.MASKS in family and Trait.LEARNS_FROM_BOXES not in family:
            raise UserError(
                f'This {model.type} learns from masks, and {spec.root} has boxes only. Use a box detector, or a model '
                'such as Mask R-CNN, which can train without its masks.'
            )
        if has_branch(model, 'mask'):
            logger.info('The data has boxes only, so the model trains and is scored without masks.')
            drop_branch(model, 'mask')
    if not all(sample.mask_path for sample in spec.splits['train']):
        unused.append('with_stuff')
        if has_branch(model, 'semantic'):
            logger.info('The data has no stuffthingmaps/, so the model trains without its semantic branch.')
            drop_branch(model, 'semantic')
    for step in sections(config.get('train_dataloader')):
        if step.get('type') == 'LoadObjects':
            step.update({name: False for name in unused if step.get(name, name == 'with_mask')})


def fit_weights(config: Config, weights: Mapping[str, Any]) -> None:
    if Trait.TEACHER in traits(config.model):
        drop_teacher(config.model)
    for branch in BRANCHES:
        if has_branch(config.model, branch) and not any(f'roi_head.{branch}_head.' in key for key in weights):
            logger.info(f'The checkpoint has no {branch} head, so the model runs without one.')
            drop_branch(config.model, branch)


def detection_cap(config: Config) -> int | None:
    last, key = _last_stage(detector(config.model), traits(config.model))
    return max(last.get(key) or 0, 0) or None  # mmdet writes -1 for no cap


def to_result(prediction: Any, class_names: Sequence[str]) -> Result:
    found = prediction.pred_instances
    rles = found.get('masks')
    if rles is not None and not isinstance(rles, list):  # a stock head's bitmaps
        rles = [encode_crop(mask.cpu().numpy(), 0, 0, *mask.shape) for mask in rles]
    boxes, scores = (values.float().cpu().numpy() for values in (found.bboxes, found.scores))
    if rles and not boxes.any():  # SOLO leaves its boxes at zero
        boxes = toBbox(rles).astype(np.float32)
        boxes[:, 2:] += boxes[:, :2]
    labels = found.labels.cpu().numpy().astype(np.int64)
    return Result(class_names=class_names, boxes=boxes, scores=scores, labels=labels, rles=rles)


def export_graph(model: nn.Module) -> Any:
    from swin_dense.det.export import detector_graph  # needs the export extra

    return detector_graph(model)


def _count(head: Section) -> int | None:
    if 'num_things_classes' in head:
        return head['num_things_classes'] + head.get('num_stuff_classes', 53)
    return head.get('num_classes')


def _last_stage(model: Any, family: Trait) -> tuple[Section, str]:
    """The section and the key that cap the detections."""
    test = model.get('test_cfg') or {}
    return test.get('rcnn') or test.get('rpn') or test, 'max_per_image' if Trait.STUFF in family else 'max_per_img'


def _fit_detections(model: Any, cap: int | None, count: int, family: Trait) -> None:
    if cap and not model.get('test_cfg'):
        model.test_cfg = {}
    test, (last, key) = model.get('test_cfg') or {}, _last_stage(model, family)
    if cap:
        last[key] = cap
        # A crowded image needs several candidates for each object to survive the earlier cuts.
        several = 2 if Trait.RANKS_PROPOSALS in family else 5
        for stage in filter(None, [test.get('rpn'), test]):
            for name in ('nms_pre', 'max_per_img', 'topk', 'top_k'):
                if stage.get(name) and (stage is not last or name != key):
                    stage[name] = max(stage[name], cap if name == 'topk' else several * cap)
    fixed = Trait.EVERY_QUERY in family
    if (most := most_detections(model, 1 if fixed else count)) and (fixed or last.get(key, 0) > most):
        if cap and cap != most:
            logger.warning(f"This model's queries give {most} detections in an image, not {cap}.")
        last[key] = most
