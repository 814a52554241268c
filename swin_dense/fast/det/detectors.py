"""Detectors that predict with an inference function. Those of two stages also pass padded proposals on in training."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from mmdet import models
from mmdet.registry import MODELS
from mmengine.structures import InstanceData
from torch import Tensor

from swin_dense.fast.accelerator.masks import paste_and_encode
from swin_dense.fast.accelerator.transfer import upload
from swin_dense.fast.choose import Choice, choose
from swin_dense.fast.cuda.graphs import Replays
from swin_dense.fast.det.inference import Detections, detect
from swin_dense.fast.det.nms import covers_nms
from swin_dense.fast.det.proposals import limits_of, proposal_losses, propose
from swin_dense.fast.det.roi_heads import BatchedStages
from swin_dense.fast.det.rpn_head import FastRPNHead
from swin_dense.fast.det.single_stage import dense_obstacle, detect_densely
from swin_dense.fast.det.stages import per_stage, with_masks
from swin_dense.fast.layers import Twin


class Detecting(Twin, Replays):
    _may_wait = False  # It turns true once an NMS that does not wait has given up on this model's boxes.

    def choices(self, x: Tensor) -> list[Choice]:
        return [self._choose_inference(x)]

    def _choose_inference(self: Any, x: Tensor) -> Choice:
        return choose('inference function', x, x.dtype != torch.float64 and self.fits_inference_function())

    def _detect(self: Any, function: Callable, images: Tensor, limits: Tensor, *cfgs: Any) -> tuple[Detections, Tensor]:
        """The detections, and a copy on the CPU with a row for each: box, score and label."""
        run = partial(function, self, may_wait=self._may_wait)
        found = Detections(*self.replayed(run, (cfgs, self._may_wait), images, limits))
        columns = (found.scores, found.labels, found.exact.expand_as(found.scores))
        table = torch.cat([found.boxes, *(column[..., None] for column in columns)], 2).cpu()
        if table[0, 0, -1]:
            return found, table
        self._may_wait = True
        return self._detect(function, images, limits, *cfgs)


def _instances(table: Tensor, counts: list[int]) -> list[InstanceData]:
    return [
        InstanceData(bboxes=rows[:count, :4].clone(), scores=rows[:count, 4].clone(), labels=rows[:count, 5].long())
        for rows, count in zip(table, counts, strict=True)
    ]


class OneStage(Detecting):
    def fits_inference_function(self: Any) -> bool:
        return not dense_obstacle(self.bbox_head)

    def predict(self: Any, batch_inputs: Tensor, batch_data_samples: list, rescale: bool = True) -> list:
        if self.training or torch.is_grad_enabled() or not self._choose_inference(batch_inputs).fast:
            return super().predict(batch_inputs, batch_data_samples, rescale)  # type: ignore[misc]
        metas, device = [sample.metainfo for sample in batch_data_samples], batch_inputs.device
        _, table = self._detect(detect_densely, batch_inputs, limits_of(metas, device), self.bbox_head.test_cfg)
        instances = _instances(table.to(device) if self.full_outputs else table, (table[..., 4] >= 0).sum(1).tolist())
        for image, meta in zip(instances, metas, strict=True) if rescale else ():
            image.bboxes /= image.bboxes.new_tensor([*meta['scale_factor']] * 2)
        return self.add_pred_to_datasample(batch_data_samples, instances)


class TwoStages(Detecting):
    def fits_inference_function(self: Any) -> bool:
        if not (self._has_twin_heads() and self.rpn_head.can_propose(self.rpn_head.test_cfg)):
            return False
        test = self.roi_head.test_cfg
        return bool(test) and covers_nms(test.get('nms')) and test.max_per_img > 0 and self.roi_head.has_plain_outputs()

    def _has_twin_heads(self: Any) -> bool:
        """Subclasses from elsewhere may have overridden the methods that would be passed over."""
        rpn, heads = (getattr(self, name, None) for name in ('rpn_head', 'roi_head'))
        ours = all(type(head).__module__.startswith('swin_dense.') for head in (rpn, heads))
        return ours and isinstance(rpn, FastRPNHead) and isinstance(heads, BatchedStages)

    def loss(self: Any, batch_inputs: Tensor, batch_data_samples: list) -> dict:
        images, metas = ([getattr(x, name) for x in batch_data_samples] for name in ('gt_instances', 'metainfo'))
        heads = (self.rpn_head, self.roi_head) if self._has_twin_heads() else ()
        fast = heads and all(head.choose_loss(batch_inputs).fast for head in heads)
        cfg = fast and self.train_cfg.get('rpn_proposal', self.test_cfg.rpn)
        if not (fast and self.rpn_head.can_propose(cfg) and all(torch.is_tensor(image.bboxes) for image in images)):
            return super().loss(batch_inputs, batch_data_samples)  # type: ignore[misc]
        levels, limits = self.extract_feat(batch_inputs), limits_of(metas, batch_inputs.device)
        scores, deltas = ([level.float() for level in part] for part in self.rpn_head(levels))
        found = propose(self.rpn_head, scores, deltas, limits, cfg)
        losses = proposal_losses(self.rpn_head, scores, deltas, images, metas)
        return losses | self.roi_head.batched_loss(levels, found.boxes, found.scores >= 0, batch_data_samples, limits)

    def predict(self: Any, batch_inputs: Tensor, batch_data_samples: list, rescale: bool = True) -> list:
        usual = not (self.training or torch.is_grad_enabled()) and batch_data_samples[0].get('proposals') is None
        if not (usual and self._choose_inference(batch_inputs).fast):
            return super().predict(batch_inputs, batch_data_samples, rescale)  # type: ignore[misc]
        metas, heads = [sample.metainfo for sample in batch_data_samples], self.roi_head
        limits = limits_of(metas, batch_inputs.device)
        found, table = self._detect(detect, batch_inputs, limits, self.rpn_head.test_cfg, heads.test_cfg)
        counts = (table[..., 4] >= 0).sum(1).tolist()
        rles = self._encode_on_device(found, metas, rescale)
        stock_form = self.full_outputs or (heads.with_mask and rles is None)
        instances = _instances(table.to(batch_inputs.device) if stock_form else table, counts)
        if heads.with_mask and rles is None:
            masks = [part[:count] for part, count in zip(found.masks, counts, strict=True)]
            instances = with_masks(heads, instances, masks, metas, rescale)
        elif rescale:
            for index, (image, meta) in enumerate(zip(instances, metas, strict=True)):
                image.bboxes /= image.bboxes.new_tensor([*meta['scale_factor']] * 2)
                image.set_data({'masks': rles[index][: len(image)]} if rles else {})
        return self.add_pred_to_datasample(batch_data_samples, instances)

    def _encode_on_device(self: Any, found: Detections, metas: list[dict], rescale: bool) -> list[list] | None:
        """The masks of the whole batch at once, or None if that is left to the mask head."""
        if found.masks is None or (threshold := self.roi_head.test_cfg.mask_thr_binary) <= 0:
            return None
        head = per_stage(self.roi_head, 'mask_head')[-1]
        if head.choose_pasting(found.boxes, threshold, rescale).path != 'accelerator':
            return None
        factors = upload([[[*meta['scale_factor']] * 2] for meta in metas], found.boxes.device, torch.float32)
        count = found.boxes.shape[1]
        sizes = [meta['ori_shape'][:2] for meta in metas for _ in range(count)]
        rles = paste_and_encode(found.masks.flatten(0, 1), (found.boxes / factors).flatten(0, 1), threshold, sizes)
        return [rles[start : start + count] for start in range(0, len(rles), count)]


@MODELS.register_module()
class FastFasterRCNN(TwoStages, models.FasterRCNN):
    pass


@MODELS.register_module()
class FastMaskRCNN(TwoStages, models.MaskRCNN):
    pass


@MODELS.register_module()
class FastCascadeRCNN(TwoStages, models.CascadeRCNN):
    pass


@MODELS.register_module()
class FastHybridTaskCascade(TwoStages, models.HybridTaskCascade):
    pass


@MODELS.register_module()
class FastATSS(OneStage, models.ATSS):
    pass


@MODELS.register_module()
class FastFCOS(OneStage, models.FCOS):
    pass


@MODELS.register_module()
class FastGFL(OneStage, models.GFL):
    pass


@MODELS.register_module()
class FastRetinaNet(OneStage, models.RetinaNet):
    pass
