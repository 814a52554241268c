"""The `Task` of detection and instance segmentation."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from mmdet.datasets import CocoDataset
from mmengine.config import Config
from torch import nn

from swin_dense.config.tree import sections
from swin_dense.data.spec import DatasetSpec, Kind
from swin_dense.det.export import detector_graph
from swin_dense.det.metric import COCO_MAX_DETECTIONS, DetectionMetric
from swin_dense.det.tta import DetectionTTA
from swin_dense.engine.log import logger
from swin_dense.inference.export.graph import Graph
from swin_dense.inference.result import Result
from swin_dense.rle import encode_crop


def kind(config: Config) -> Kind:
    return 'instances' if _has(config, 'mask_head') else 'boxes'


def default_classes(config: Config) -> list[str]:
    count, names = _class_heads(config)[0]['num_classes'], CocoDataset.METAINFO['classes']
    return list(names) if count == len(names) else [str(label) for label in range(count)]


def fit_classes(config: Config, count: int) -> None:
    for head in _class_heads(config):
        head['num_classes'] = count
    if cap := config.get('max_detections'):
        test = config.model.test_cfg
        test.get('rcnn', test)['max_per_img'] = cap
        # A crowded image needs several candidates for each object to survive the earlier cuts.
        for stage in filter(None, [test.get('rpn'), test]):
            for key in {'nms_pre'} | ({'max_per_img'} if stage is not test else set()):
                if stage.get(key):
                    stage[key] = max(stage[key], 5 * cap)


def fit_training_data(config: Config, spec: DatasetSpec) -> None:
    if spec.task == 'boxes' and _has(config, 'mask_head'):
        logger.info('The data has boxes only, so the model trains and is scored without masks.')
        _drop(config, 'mask', 'with_mask')
    if _has(config, 'semantic_head') and not all(sample.mask_path for sample in spec.splits['train']):
        logger.info('The data has no stuffthingmaps/, so the model trains without its semantic branch.')
        _drop(config, 'semantic', 'with_stuff')


def fit_weights(config: Config, weights: Mapping[str, Any]) -> None:
    for part, loading in (('mask', 'with_mask'), ('semantic', 'with_stuff')):
        if _has(config, f'{part}_head') and not any(f'roi_head.{part}_head.' in key for key in weights):
            logger.info(f'The checkpoint has no {part} head, so the model runs without one.')
            _drop(config, part, loading)


def check_batch(config: Config, batch_size: int, synchronised: bool) -> None:
    """Any batch will do: the batch norms see hundreds of RoIs."""


def metric(config: Config, spec: DatasetSpec) -> DetectionMetric:
    cap = config.get('max_detections') or COCO_MAX_DETECTIONS
    counts = [sum(not item.crowd for item in sample.instances) for sample in spec.splits['val']]
    if crowded := sum(count > cap for count in counts):
        logger.warning(
            f'{crowded} validation images hold more than {cap} objects (up to {max(counts)}), but only {cap} '
            f'detections are kept and scored. Raise that with --max-detections {2 * max(counts)}.'
        )
    return DetectionMetric(spec, kind(config) == spec.task == 'instances', cap)


def with_tta(model: nn.Module) -> nn.Module:
    return DetectionTTA(model)


def to_result(prediction: Any, class_names: Sequence[str]) -> Result:
    found = prediction.pred_instances
    rles = found.get('masks')
    if rles is not None and not isinstance(rles, list):  # a stock head's bitmaps
        rles = [encode_crop(mask.cpu().numpy(), 0, 0, *mask.shape) for mask in rles]
    boxes, scores = (values.float().cpu().numpy() for values in (found.bboxes, found.scores))
    labels = found.labels.cpu().numpy().astype(np.int64)
    return Result(class_names=class_names, boxes=boxes, scores=scores, labels=labels, rles=rles)


def export_graph(model: nn.Module) -> Graph:
    return detector_graph(model)


def _has(config: Config, head: str) -> bool:
    return bool(config.model.get('roi_head', {}).get(head))


def _class_heads(config: Config) -> list[dict[str, Any]]:
    """The heads that predict the data's classes. The RPN and HTC's semantic branch have their own."""
    owner = config.model.get('roi_head', config.model)
    return [head for head in sections([owner.get('bbox_head'), owner.get('mask_head')]) if 'num_classes' in head]


def _drop(config: Config, part: str, loading: str) -> None:
    for name in (f'{part}_head', f'{part}_roi_extractor'):
        config.model.roi_head.pop(name, None)
    for step in sections(config.get('train_dataloader')):
        if step.get('type') == 'LoadObjects':
            step[loading] = False
