"""Counting a model's parameters and multiply-adds, and the paper's figures to compare them with."""

from typing import Any, NamedTuple

import torch
from mmengine import Config
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from swin_dense.apis.build import build_model


class Complexity(NamedTuple):
    parameters: float  # millions
    multiply_adds: float  # billions: the paper's "FLOPs"


# Tables 2 and 3 of the paper, and the official repositories' tables for the models that it leaves out.
PUBLISHED = {
    'mask_rcnn_swin_t_coco': Complexity(48, 267),
    'mask_rcnn_swin_s_coco': Complexity(69, 359),
    'cascade_r50_coco': Complexity(82, 739),
    'cascade_swin_t_coco': Complexity(86, 745),
    'cascade_swin_s_coco': Complexity(107, 838),
    'cascade_swin_b_coco': Complexity(145, 982),
    'atss_swin_t_coco': Complexity(36, 215),
    'sparse_rcnn_swin_t_coco': Complexity(110, 172),
    'htcpp_swin_b_coco': Complexity(160, 1043),
    'htcpp_swin_l_coco': Complexity(284, 1470),
    'upernet_swin_t_ade20k': Complexity(60, 945),
    'upernet_swin_s_ade20k': Complexity(81, 1038),
    'upernet_swin_b_1k_ade20k': Complexity(121, 1188),
    'upernet_swin_b_ade20k': Complexity(121, 1841),
    'upernet_swin_l_ade20k': Complexity(234, 3230),
}

COCO_SIZE = (800, 1280)


def measure(config: Config, size: tuple[int, int] | None = None) -> Complexity:
    """Count as the paper does: convolutions and matrix products, with every proposal and detection slot filled.

    `size` is the input's height and width. By default it is 800 x 1280 for detectors, and one by four training crops
    for segmenters. No arithmetic is done, and no memory is taken.
    """
    crop = config.model.get('data_preprocessor', {}).get('size')
    size = size or ((crop[0], 4 * crop[0]) if crop else COCO_SIZE)
    with torch.device('meta'):
        model = build_model(Config(config.to_dict() | {'fast': False})).eval()  # The twins save multiplications.
        with torch.no_grad(), FlopCounterMode(display=False) as counter:
            _run_heads(model, model.extract_feat(torch.empty(1, config.model.backbone.get('in_channels', 3), *size)))
    return Complexity(sum(weight.numel() for weight in model.parameters()) / 1e6, counter.get_total_flops() / 2e9)


def _run_heads(model: Any, features: tuple[Tensor, ...]) -> None:
    if not hasattr(model, 'roi_head'):
        (model.decode_head if hasattr(model, 'decode_head') else model.bbox_head)(features)
        return
    rois, settings = model.roi_head, model.test_cfg
    detections = settings.rcnn.max_per_img
    if settings.rpn is None:  # Sparse R-CNN, whose proposals are learned and are the detections
        for head in rois.bbox_head:
            head(_pooled(rois.bbox_roi_extractor, detections), torch.empty(1, detections, head.in_channels))
        return
    model.rpn_head(features)
    for head in _stages(rois.bbox_head):
        head(_pooled(rois.bbox_roi_extractor, settings.rpn.max_per_img))
    for head in _stages(rois.mask_head) if rois.with_mask else []:
        pooled = _pooled(rois.mask_roi_extractor, detections)
        # HTC's later stages also take the stage before's features.
        head(pooled, pooled) if getattr(head, 'with_conv_res', False) else head(pooled)
    if getattr(rois, 'with_semantic', False):
        rois.semantic_head(features)


def _stages(part: Any) -> list[Any]:
    return list(part) if isinstance(part, nn.ModuleList) else [part]


def _pooled(extractors: Any, count: int) -> Tensor:
    extractor = _stages(extractors)[0]
    return torch.empty(count, extractor.out_channels, *extractor.roi_layers[0].output_size)
