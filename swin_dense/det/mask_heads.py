"""Mask heads that predict a list of COCO run-length masks, where mmdet's predict a full-size bitmap for each object."""

from typing import Any

import torch
from mmdet import models
from mmdet.registry import MODELS
from mmengine import ConfigDict
from torch import Tensor

from swin_dense.det.masks import LazyMasks
from swin_dense.fast_layers import FastLayers
from swin_dense.gpu.launch import runs_kernels, upload
from swin_dense.gpu.masks import paste_and_encode
from swin_dense.ops.paste import paste
from swin_dense.rle import encode_crop


class _CompactMasks(FastLayers):
    class_agnostic: bool

    def get_targets(self, sampling_results: list, batch_gt_instances: list, rcnn_train_cfg: ConfigDict) -> Tensor:
        images = list(zip(sampling_results, batch_gt_instances, strict=True))
        drawable = all(isinstance(labelled.masks, LazyMasks) and labelled.masks.is_small() for _, labelled in images)
        if not (drawable and runs_kernels(sampling_results[0].pos_priors)) or rcnn_train_cfg.get('soft_mask_target'):
            return super().get_targets(sampling_results, batch_gt_instances, rcnn_train_cfg)  # type: ignore[misc]
        size = rcnn_train_cfg.mask_size
        return torch.cat([labelled.masks.targets(x.pos_priors, x.pos_assigned_gt_inds, size) for x, labelled in images])

    def _predict_by_feat_single(
        self,
        mask_preds: Tensor,
        bboxes: Tensor,
        labels: Tensor,
        img_meta: dict,
        rcnn_test_cfg: ConfigDict,
        rescale: bool = False,
        activate_map: bool = False,
    ) -> Any:
        if self.full_outputs or not rescale or rcnn_test_cfg.mask_thr_binary < 0:
            arguments = (mask_preds, bboxes, labels, img_meta, rcnn_test_cfg, rescale, activate_map)
            return super()._predict_by_feat_single(*arguments)  # type: ignore[misc]
        # In place: mmdet's RoI heads rely on that.
        bboxes /= upload([*img_meta['scale_factor']] * 2, bboxes.device, bboxes.dtype)
        objects, size = torch.arange(len(labels), device=labels.device), img_meta['ori_shape'][:2]
        own = mask_preds.detach()[objects, 0 if self.class_agnostic else labels].float()
        own = own if activate_map else own.sigmoid()
        if runs_kernels(own):
            return paste_and_encode(own, bboxes.detach().float(), rcnn_test_cfg.mask_thr_binary, *size)
        masks = own.cpu().numpy()
        crops = (paste(mask, box, *size) for mask, box in zip(masks, bboxes.tolist(), strict=True))
        return [encode_crop(crop >= rcnn_test_cfg.mask_thr_binary, left, top, *size) for crop, left, top in crops]


@MODELS.register_module()
class FastFCNMaskHead(_CompactMasks, models.FCNMaskHead):
    pass


@MODELS.register_module()
class FastHTCMaskHead(_CompactMasks, models.HTCMaskHead):
    pass
