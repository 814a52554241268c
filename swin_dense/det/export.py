"""A detector's inference function as a graph from one image to its objects."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from mmdet import models
from mmengine import ConfigDict
from torch import Tensor, nn
from torch.nn import functional as F

from swin_dense.det.export_check import compare_detections, every_object
from swin_dense.fast.det.detectors import TwoStages
from swin_dense.fast.det.inference import Detections, detect
from swin_dense.fast.det.roi_extractor import FastSingleRoIExtractor
from swin_dense.fast.det.single_stage import dense_obstacle, detect_densely
from swin_dense.inference.export.graph import Graph, Normalise, refuse, stock_class
from swin_dense.inference.export.layers import recordable
from swin_dense.ops.windows import padded_length


def detector_graph(network: Any) -> Graph:
    """Also changes soft-NMS to plain NMS in `network`, which is the reference for the graph."""
    function, head = _inference_function(network)
    test, notes, masks = head.test_cfg, [], getattr(head, 'with_mask', False)
    if test.nms.get('type') == 'soft_nms':
        test.nms = ConfigDict(type='nms', iou_threshold=test.nms.iou_threshold)
        notes.append(f'ONNX has no soft-NMS, so the file uses plain NMS at IoU {test.nms.iou_threshold}.')
    return Graph(
        _Detector(recordable(network), function),
        {name: {0: 'objects'} for name in ['boxes', 'scores', 'labels', *['masks'] * masks]},
        partial(every_object, network, head),
        compare_detections,
        batched=False,
        extra_inputs={'score_threshold': torch.zeros(1)},
        settings={
            'score_threshold': test.get('score_thr', 0),
            'mask_threshold': test.mask_thr_binary if masks else None,
            'max_detections': test.max_per_img,
        },
        notes=notes,
    )


def _inference_function(network: Any) -> tuple[Callable[..., Detections], Any]:
    """The function that predicts as the network does, and the head whose `test_cfg` governs its last step."""
    kind = stock_class(network)
    if getattr(kind, 'predict', None) is models.SingleStageDetector.predict:
        if obstacle := dense_obstacle(network.bbox_head):
            refuse(obstacle)
        return detect_densely, network.bbox_head
    if not issubclass(type(network), TwoStages):
        refuse(kind.__name__)
    if not network.fits_inference_function():
        heads = ' and '.join(stock_class(head).__name__ for head in (network.rpn_head, network.roi_head))
        refuse(f'this {heads}, whose parts or test_cfg are not the usual ones')
    for part in network.roi_head.modules():
        if hasattr(part, 'roi_layers') and not (type(part) is FastSingleRoIExtractor and part.is_plain_roi_align()):
            refuse('RoI pooling other than aligned, averaging RoIAlign')
    return detect, network.roi_head


class _Detector(nn.Module):
    """(1, H, W, C) levels and a (1,) threshold to boxes, scores, labels and (N, 28, 28) probabilities of masks."""

    def __init__(self, network: Any, function: Callable[..., Detections]) -> None:
        super().__init__()
        self.normalise, self.network, self.function = Normalise(network.data_preprocessor), network, function

    def forward(self, images: Tensor, score_threshold: Tensor) -> tuple[Tensor, ...]:
        preprocessor, (height, width) = self.network.data_preprocessor, images.shape[1:3]
        rows, columns = (padded_length(side, preprocessor.pad_size_divisor) for side in (height, width))
        maps = F.pad(self.normalise(images), (0, columns - width, 0, rows - height), value=preprocessor.pad_value)
        limits = torch.cat([torch.full((1, 1), side, dtype=torch.float32) for side in (width, height)] * 2, 1)
        found = self.function(self.network, maps, limits, floor=score_threshold)
        real = (found.scores[0] >= 0).nonzero()[:, 0]
        parts = found.boxes, found.scores, found.labels, found.masks
        return tuple(part[0].index_select(0, real) for part in parts if part is not None)
