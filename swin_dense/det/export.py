"""Mask R-CNN, Cascade R-CNN and HTC as graphs from one image to its objects.

The layers are the model's own. Only mmdet's steps between them, which branch on the data, are restated.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from mmcv.ops import RoIAlign
from mmdet import models
from mmdet.models.task_modules import AnchorGenerator, DeltaXYWHBBoxCoder
from mmdet.models.task_modules.coders.delta_xywh_bbox_coder import delta2bbox
from mmengine import ConfigDict
from torch import Tensor, nn
from torch.nn import functional as F

from swin_dense.det.export_check import compare_detections
from swin_dense.inference.export.graph import Graph, Normalise, refuse, require, sharing_copy
from swin_dense.inference.export.operators import RoiAlign, suppress, top
from swin_dense.ops.windows import padded_length

_LOWEST = -1e30


def detector_graph(network: Any) -> Graph:
    """Also changes soft-NMS to plain NMS in `network`, which is the reference for the graph."""
    _check_supported(network)
    test, notes = network.roi_head.test_cfg, []
    if test.nms.get('type') == 'soft_nms':
        test.nms = ConfigDict(type='nms', iou_threshold=test.nms.get('iou_threshold', 0.3))
        notes.append(f'ONNX has no soft-NMS, so the file uses plain NMS at IoU {test.nms.iou_threshold}.')
    masks = network.roi_head.with_mask
    return Graph(
        _Detector(network),
        {name: {0: 'objects'} for name in ['boxes', 'scores', 'labels', *['masks'] * masks]},
        partial(compare_detections, network),
        batched=False,
        extra_inputs={'score_threshold': torch.zeros(1)},
        settings={'score_threshold': test.score_thr, 'mask_threshold': test.mask_thr_binary if masks else None},
        notes=notes,
    )


def _check_supported(network: Any) -> None:
    require(network, models.FasterRCNN, models.MaskRCNN, models.CascadeRCNN, models.HybridTaskCascade)
    rpn, heads = network.rpn_head, network.roi_head
    require(rpn, models.RPNHead)
    require(rpn.prior_generator, AnchorGenerator)
    if heads.with_shared_head:
        refuse('a shared RoI head')
    require(heads, models.StandardRoIHead, models.CascadeRoIHead, models.HybridTaskCascadeRoIHead)
    for module in (rpn, *heads.modules()):
        if hasattr(module, 'bbox_coder'):
            require(module.bbox_coder, DeltaXYWHBBoxCoder)
        if getattr(module, 'custom_cls_channels', False) or (module is rpn and not rpn.use_sigmoid_cls):
            refuse(f'this {type(module.loss_cls).__name__} in its {type(module).__name__}')
        for layer in getattr(module, 'roi_layers', ()):
            require(module, models.SingleRoIExtractor)
            if not (type(layer) is RoIAlign and layer.aligned and layer.pool_mode == 'avg'):
                refuse('RoI pooling other than aligned, averaging RoIAlign')
    for nms, kinds in ((rpn.test_cfg.nms, ['nms']), (heads.test_cfg.nms, ['nms', 'soft_nms'])):
        if nms.get('type', 'nms') not in kinds or nms.get('class_agnostic'):
            refuse(f'the NMS {dict(nms)}')


class _Detector(nn.Module):
    """(1, H, W, 3) bytes and a (1,) threshold to boxes, scores, labels and (N, 28, 28) probabilities of masks."""

    def __init__(self, network: Any) -> None:
        super().__init__()
        self.normalise = Normalise(network.data_preprocessor)
        self.network = sharing_copy(network)
        for parent in list(self.network.roi_head.modules()):
            for name, child in list(parent.named_children()):
                if isinstance(child, models.SingleRoIExtractor):
                    setattr(parent, name, _Extractor(child))

    def forward(self, images: Tensor, score_threshold: Tensor) -> tuple[Tensor, ...]:
        preprocessor, heads = self.network.data_preprocessor, self.network.roi_head
        height, width = images.shape[1:3]
        rows, columns = (padded_length(side, preprocessor.pad_size_divisor) for side in (height, width))
        maps = F.pad(self.normalise(images), (0, columns - width, 0, rows - height), value=preprocessor.pad_value)
        levels = self.network.extract_feat(maps)
        limits = torch.stack([width, height, width, height]).float()  # type: ignore[list-item]
        context = {}
        if getattr(heads, 'with_semantic', False):
            context['semantic_feat'] = heads.semantic_head(levels)[1]
        boxes, scores = self._classify(levels, self._propose(levels, limits), limits, context)

        test = heads.test_cfg
        labels, kept = suppress(boxes, scores, test.max_per_img, test.nms.iou_threshold, score_threshold)
        positions = labels * scores.shape[1] + kept
        best = top(scores.flatten()[positions], test.max_per_img)
        found = boxes.flatten(0, 1)[positions[best]], scores.flatten()[positions[best]], labels[best]
        return (*found, self._masks(levels, found[0], found[2], context)) if heads.with_mask else found

    def _propose(self, levels: Sequence[Tensor], limits: Tensor) -> Tensor:
        rpn = self.network.rpn_head
        test, all_boxes, all_logits = rpn.test_cfg, [], []
        grids = rpn.prior_generator.grid_priors([level.shape[2:] for level in levels], device='cpu')
        for logits, deltas, anchors in zip(*rpn(levels), grids, strict=True):
            # Ranked by logit: the order is the same, and ONNX Runtime's sigmoid is only approximate.
            logits, deltas = logits.permute(0, 2, 3, 1).flatten(), deltas.permute(0, 2, 3, 1).reshape(-1, 4)
            best = top(logits, test.get('nms_pre', -1))
            boxes = _decode(rpn.bbox_coder, anchors[best], deltas[best], limits)[:, 0]
            sides = boxes[:, 2:] - boxes[:, :2]
            logits = logits[best].masked_fill(sides.min(1).values <= test.get('min_bbox_size', -1), _LOWEST)
            floor = torch.tensor([_LOWEST / 2])
            _, kept = suppress(boxes[None], logits[None], test.max_per_img, test.nms.iou_threshold, floor)
            all_boxes.append(boxes[kept])
            all_logits.append(logits[kept])
        return torch.cat(all_boxes)[top(torch.cat(all_logits), test.max_per_img)]

    def _classify(
        self, levels: Sequence[Tensor], proposals: Tensor, limits: Tensor, context: dict[str, Tensor]
    ) -> tuple[Tensor, Tensor]:
        """(classes, R, 4) boxes and their (classes, R) scores."""
        heads, boxes, logits = self.network.roi_head, _with_spare(proposals), []
        cascade = isinstance(heads, models.CascadeRoIHead)
        parts = heads.bbox_roi_extractor, heads.bbox_head
        for extractor, head in zip(*parts, strict=True) if cascade else [parts]:
            rois = _as_rois(boxes)
            features = extractor(levels[: extractor.num_inputs], rois)
            if context and 'bbox' in heads.semantic_fusion:
                semantic = heads.semantic_roi_extractor
                features = features + semantic.pool_to(extractor.size, context['semantic_feat'], rois)
            votes, deltas = head(features)
            choices = _decode(head.bbox_coder, boxes, deltas, limits).expand(-1, head.num_classes, -1)
            boxes = _choose(choices, votes[:, :-1].argmax(1))
            logits.append(votes)
        scores = torch.stack(logits).mean(0).softmax(1)[:, :-1]
        # The spare box stays, below any threshold.
        scores = F.pad(scores[:-1], (0, 0, 0, 1), value=_LOWEST)
        return choices.transpose(0, 1), scores.transpose(0, 1)

    def _masks(self, levels: Sequence[Tensor], boxes: Tensor, labels: Tensor, context: dict[str, Tensor]) -> Tensor:
        heads, rois = self.network.roi_head, _as_rois(_with_spare(boxes))
        if isinstance(heads, models.HybridTaskCascadeRoIHead):
            stages = heads._mask_forward(-1, levels, rois, training=False, **context)['mask_preds']
        elif isinstance(heads, models.CascadeRoIHead):
            stages = [heads._mask_forward(stage, levels, rois)['mask_preds'] for stage in range(heads.num_stages)]
        else:
            stages = [heads._mask_forward(levels, rois)['mask_preds']]
        channels = _with_spare(labels) % stages[0].shape[1]  # A class-agnostic head has one.
        return torch.stack([_choose(logits, channels).sigmoid() for logits in stages]).mean(0)[:-1]


class _Extractor(nn.Module):
    """A `SingleRoIExtractor` that pools from every level, whether or not any box falls to it."""

    def __init__(self, original: Any) -> None:
        super().__init__()
        self.original, self.num_inputs = original, original.num_inputs
        self.size = tuple(original.roi_layers[0].output_size)

    def forward(self, levels: Sequence[Tensor], rois: Tensor) -> Tensor:
        assigned, pooled, order = self.original.map_roi_levels(rois, len(levels)), [], []
        for index, (maps, layer) in enumerate(zip(levels, self.original.roi_layers, strict=False)):
            chosen = (assigned == index).nonzero()[:, 0]
            options = (self.size, layer.spatial_scale, layer.sampling_ratio)
            pooled.append(RoiAlign.apply(maps, rois[:, 1:][chosen], torch.zeros_like(chosen), *options))
            order.append(chosen)
        return torch.cat(pooled)[torch.cat(order).argsort()]

    def pool_to(self, size: tuple[int, ...], maps: Tensor, rois: Tensor) -> Tensor:
        """Bins from one map, averaged down to `size`."""
        merge, rest = zip(*map(divmod, self.size, size), strict=True)
        if any(rest):
            refuse(f'semantic RoIs of {self.size} bins beside box RoIs of {size}')
        return F.avg_pool2d(self([maps], rois), merge)


def _decode(coder: Any, boxes: Tensor, deltas: Tensor, limits: Tensor) -> Tensor:
    """(R, 4) boxes moved by (R, 4K) deltas, as (R, K, 4)."""
    options = {'add_ctr_clamp': coder.add_ctr_clamp, 'ctr_clamp': coder.ctr_clamp}
    moved = delta2bbox(boxes, deltas, coder.means, coder.stds, **options).reshape(boxes.shape[0], -1, 4)
    return torch.minimum(moved.clamp(min=0), limits) if coder.clip_border else moved


def _choose(values: Tensor, choices: Tensor) -> Tensor:
    """`values[i, choices[i]]` for each i."""
    return values.flatten(0, 1)[torch.arange(values.shape[0]) * values.shape[1] + choices]


def _with_spare(rows: Tensor) -> Tensor:
    """One more row, so that no head meets an empty batch: ONNX cannot infer a size of -1 beside a size of 0."""
    return torch.cat([rows, rows.new_zeros(1, *rows.shape[1:])])


def _as_rois(boxes: Tensor) -> Tensor:
    return F.pad(boxes, (1, 0))
