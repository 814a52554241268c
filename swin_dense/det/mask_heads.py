"""Mask heads that predict a list of COCO run-length masks, where mmdet's predict a full-size bitmap for each object."""

from typing import Any

from mmdet import models
from mmdet.registry import MODELS
from mmengine import ConfigDict
from torch import Tensor

from swin_dense.fast_layers import FastLayers
from swin_dense.ops.paste import paste
from swin_dense.rle import encode_crop


class _CompactMasks(FastLayers):
    class_agnostic: bool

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
        if not rescale or rcnn_test_cfg.mask_thr_binary < 0:
            arguments = (mask_preds, bboxes, labels, img_meta, rcnn_test_cfg, rescale, activate_map)
            return super()._predict_by_feat_single(*arguments)  # type: ignore[misc]
        bboxes /= bboxes.new_tensor(img_meta['scale_factor']).repeat(2)  # in place: mmdet's RoI heads rely on that
        own = mask_preds.detach()[range(len(labels)), 0 if self.class_agnostic else labels].float()
        masks, size = (own if activate_map else own.sigmoid()).cpu().numpy(), img_meta['ori_shape'][:2]
        crops = (paste(mask, box, *size) for mask, box in zip(masks, bboxes.tolist(), strict=True))
        return [encode_crop(crop >= rcnn_test_cfg.mask_thr_binary, left, top, *size) for crop, left, top in crops]


@MODELS.register_module()
class FastFCNMaskHead(_CompactMasks, models.FCNMaskHead):
    pass


@MODELS.register_module()
class FastHTCMaskHead(_CompactMasks, models.HTCMaskHead):
    pass
