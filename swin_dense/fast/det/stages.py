"""One way to call the RoI heads of Mask R-CNN, Cascade R-CNN and HTC, whose methods take different arguments.

`context` holds the arguments that pass on the features of HTC's semantic branch.
"""

from collections.abc import Sequence
from typing import Any

import torch
from mmdet.models import CascadeRoIHead, HybridTaskCascadeRoIHead
from torch import Tensor

from swin_dense.fast.det.cpu_heads import MaskLayers


def is_cascade(heads: Any) -> bool:
    return isinstance(heads, CascadeRoIHead)


def per_stage(heads: Any, name: str) -> Sequence[Any]:
    return getattr(heads, name) if is_cascade(heads) else [getattr(heads, name)]


def context_of(heads: Any, levels: Sequence[Tensor]) -> dict[str, Tensor]:
    return {'semantic_feat': heads.semantic_head(levels)[1]} if getattr(heads, 'with_semantic', False) else {}


def box_outputs(heads: Any, stage: int, levels: Sequence[Tensor], rois: Tensor, context: dict) -> tuple[Tensor, Tensor]:
    """A stage's logits and deltas, in float32."""
    outputs = heads._bbox_forward(*[stage] * is_cascade(heads), levels, rois, **context)
    return outputs['cls_score'].float(), outputs['bbox_pred'].float()


def mask_probabilities(heads: Any, levels: Sequence[Tensor], rois: Tensor, labels: Tensor, context: dict) -> Tensor:
    """(R, h, w): each RoI's mask for its label, averaged over the stages."""
    if isinstance(heads, HybridTaskCascadeRoIHead):
        stages = heads._mask_forward(-1, levels, rois, training=False, **context)['mask_preds']
    elif not heads.share_roi_extractor and all(
        isinstance(head, MaskLayers) and head.has_prediction_layers(rois) for head in per_stage(heads, 'mask_head')
    ):
        pairs = zip(per_stage(heads, 'mask_head'), per_stage(heads, 'mask_roi_extractor'), strict=False)
        stages = [head(extractor(levels[: extractor.num_inputs], rois), labels) for head, extractor in pairs]
    elif is_cascade(heads):
        stages = [heads._mask_forward(stage, levels, rois)['mask_preds'] for stage in range(len(heads.mask_head))]
    else:
        stages = [heads._mask_forward(levels, rois)['mask_preds']]
    channels = (labels % stages[0].shape[1]).view(-1, 1, 1, 1).expand(-1, 1, *stages[0].shape[2:])  # There may be one.
    return torch.cat([logits.gather(1, channels) for logits in stages], 1).float().sigmoid().mean(1)


def with_masks(heads: Any, found: list, masks: Sequence[Tensor], metas: list[dict], rescale: bool = True) -> list:
    """Each image's instances with their (N, h, w) probabilities pasted, in the form that the mask head gives."""
    head = per_stage(heads, 'mask_head')[-1]
    masks = [part[:, None].expand(-1, head.num_classes, -1, -1) for part in masks]
    return head.predict_by_feat(masks, found, metas, heads.test_cfg, rescale=rescale, activate_map=True)
