"""Mask heads that predict a list of COCO run-length masks, where mmdet's predict a full-size bitmap for each object."""

from types import SimpleNamespace
from typing import Any

import torch
from mmdet import models
from mmdet.registry import MODELS
from mmengine import ConfigDict
from torch import Tensor

from swin_dense.fast.accelerator.masks import paste_and_encode
from swin_dense.fast.accelerator.transfer import upload
from swin_dense.fast.choose import Choice, choose
from swin_dense.fast.det.cpu_heads import MaskLayers
from swin_dense.fast.det.masks import LazyMasks
from swin_dense.fast.layers import FastLayers
from swin_dense.ops.paste import paste
from swin_dense.rle import encode_crops


class CompactMasks(FastLayers):
    class_agnostic: bool

    def choices(self, x: Tensor) -> list[Choice]:
        return [choose('mask targets', x), self.choose_pasting(x, 0.5)]

    def choose_pasting(self, x: Tensor, threshold: float, rescale: bool = True) -> Choice:
        return choose('mask pasting', x, rescale and threshold >= 0 and not self.full_outputs)

    def get_targets(self, sampling_results: list, batch_gt_instances: list, rcnn_train_cfg: ConfigDict) -> Tensor:
        choice = choose('mask targets', sampling_results[0].pos_priors, not rcnn_train_cfg.get('soft_mask_target'))
        if choice.fast:
            batch_gt_instances = [SimpleNamespace(masks=LazyMasks.of(image.masks)) for image in batch_gt_instances]
        masks = [image.masks for image in batch_gt_instances]
        if choice.path == 'accelerator' and all(isinstance(part, LazyMasks) and part.is_small() for part in masks):
            size, images = rcnn_train_cfg.mask_size, zip(sampling_results, masks, strict=True)
            return torch.cat([part.targets(x.pos_priors, x.pos_assigned_gt_inds, size) for x, part in images])
        return super().get_targets(sampling_results, batch_gt_instances, rcnn_train_cfg)  # type: ignore[misc]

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
        choice = self.choose_pasting(bboxes, rcnn_test_cfg.mask_thr_binary, rescale)
        if not choice.fast:
            arguments = (mask_preds, bboxes, labels, img_meta, rcnn_test_cfg, rescale, activate_map)
            return super()._predict_by_feat_single(*arguments)  # type: ignore[misc]
        # In place: mmdet's RoI heads rely on that.
        bboxes /= upload([*img_meta['scale_factor']] * 2, bboxes.device, bboxes.dtype)
        objects, size = torch.arange(len(labels), device=labels.device), img_meta['ori_shape'][:2]
        own = mask_preds.detach()[objects, 0 if self.class_agnostic else labels].float()
        own = own if activate_map else own.sigmoid()
        if choice.path == 'accelerator' and rcnn_test_cfg.mask_thr_binary > 0:
            return paste_and_encode(own, bboxes.detach().float(), rcnn_test_cfg.mask_thr_binary, [size] * len(own))
        masks = own.cpu().numpy()
        crops = (paste(mask, box, *size) for mask, box in zip(masks, bboxes.tolist(), strict=True))
        return encode_crops(((crop >= rcnn_test_cfg.mask_thr_binary, left, top) for crop, left, top in crops), *size)


@MODELS.register_module()
class FastFCNMaskHead(MaskLayers, CompactMasks, models.FCNMaskHead):
    pass


@MODELS.register_module()
class FastHTCMaskHead(CompactMasks, models.HTCMaskHead):
    pass
