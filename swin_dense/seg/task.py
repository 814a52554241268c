"""The `Task` of semantic segmentation."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from mmengine.config import Config
from mmseg.datasets import ADE20KDataset
from torch import nn

from swin_dense.config.tree import sections
from swin_dense.data.spec import DatasetSpec, Kind, ignore_index
from swin_dense.errors import UserError
from swin_dense.inference.export.graph import Graph
from swin_dense.inference.result import Result
from swin_dense.seg.export import segmenter_graph
from swin_dense.seg.metric import SemanticMetric
from swin_dense.seg.segmentor import SemanticTTA


def kind(config: Config) -> Kind:
    return 'semantic'


def default_classes(config: Config) -> list[str]:
    count, names = _heads(config)[0]['num_classes'], ADE20KDataset.METAINFO['classes']
    return [name.strip() for name in names] if count == len(names) else [str(label) for label in range(count)]


def fit_classes(config: Config, count: int) -> None:
    if count < 2:
        raise UserError('Segmentation needs at least two classes. Name the background as a class too.')
    ignored = ignore_index(count)
    for head in _heads(config):
        head.update(num_classes=count, ignore_index=ignored)
    config.model.data_preprocessor.seg_pad_val = ignored
    for step in sections(config.get('train_dataloader')):
        if step.get('type') == 'RandomCrop':
            step['ignore_index'] = ignored


def fit_training_data(config: Config, spec: DatasetSpec) -> None:
    """Label maps train every part."""


def fit_weights(config: Config, weights: Mapping[str, Any]) -> None:
    if not any('auxiliary_head.' in key for key in weights):
        config.model.pop('auxiliary_head', None)  # It only helps training, so files are often published without it.


def check_batch(config: Config, batch_size: int, synchronised: bool) -> None:
    head = _heads(config)[0]
    norm = (head.get('norm_cfg') or {}).get('type')
    if batch_size == 1 and 1 in head.get('pool_scales', ()) and norm in ('BN', *['SyncBN'] * (not synchronised)):
        raise UserError(
            'UperNet cannot train on one image at a time: it batch-normalises a map that is pooled to 1x1. Use a '
            'batch of 2, saving memory with --cfg-options model.backbone.with_cp=True, or change to GroupNorm with '
            '--cfg-options model.decode_head.norm_cfg.type=GN model.decode_head.norm_cfg.num_groups=32'
        )


def metric(config: Config, spec: DatasetSpec) -> SemanticMetric:
    return SemanticMetric(spec)


def with_tta(model: nn.Module) -> nn.Module:
    return SemanticTTA(model)


def to_result(prediction: Any, class_names: Sequence[str]) -> Result:
    labels = prediction.pred_sem_seg.data[0].cpu().numpy()
    return Result(class_names=class_names, label_map=labels.astype(np.uint8 if len(class_names) <= 255 else np.uint16))


def export_graph(model: nn.Module) -> Graph:
    return segmenter_graph(model)


def _heads(config: Config) -> list[dict[str, Any]]:
    heads = sections([config.model.decode_head, config.model.get('auxiliary_head')])
    return [head for head in heads if 'num_classes' in head]
