"""Repairs to mmdet 3.3."""

from typing import Any

import numpy as np
from mmdet.evaluation import CocoMetric
from mmdet.models import DDQDETR, SSDHead
from mmdet.models.roi_heads.mask_heads import fcn_mask_head
from torch import Tensor

_stock_paste, _stock_scoring = fcn_mask_head._do_paste_mask, CocoMetric.compute_metrics
_stock_ssd_layers, _stock_ddq_layers = SSDHead._init_layers, DDQDETR._init_layers


def _paste(masks: Tensor, boxes: Tensor, height: int, width: int, skip_empty: bool = True) -> Any:
    """mmdet pastes only round the box on a CPU, and fails if that lies outside the image, as QueryInst's may."""
    inside = (boxes[:, 2:] >= 0).all() and (boxes[:, :2] <= boxes.new_tensor([width, height])).all()
    return _stock_paste(masks, boxes, height, width, skip_empty and bool(inside))


def _ssd_layers(head: Any) -> None:
    """Prediction looks at the head's `loss_cls`, which SSD never sets."""
    _stock_ssd_layers(head)
    head.loss_cls = None


def _scoring(metric: Any, results: list) -> Any:
    """With NumPy 2, pycocotools fails on the list that a config gives as `iou_thrs`."""
    metric.iou_thrs = np.atleast_1d(metric.iou_thrs)
    return _stock_scoring(metric, results)


def _ddq_layers(model: Any) -> None:
    """Training gives these layers a second name, so checkpoints hold keys that a new model would lack."""
    _stock_ddq_layers(model)
    model.decoder.aux_reg_branches = model.bbox_head.aux_reg_branches


fcn_mask_head._do_paste_mask, CocoMetric.compute_metrics = _paste, _scoring
SSDHead._init_layers, DDQDETR._init_layers = _ssd_layers, _ddq_layers
