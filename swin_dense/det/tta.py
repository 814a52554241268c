"""Multi-scale and flip testing for detectors, with masks."""

from typing import Any

import torch
from mmcv.ops import batched_nms
from mmdet.registry import MODELS
from mmdet.structures import DetDataSample
from mmdet.structures.bbox import bbox2roi, bbox_flip
from mmengine import ConfigDict
from mmengine.model import BaseTTAModel
from mmengine.structures import InstanceData
from torch import Tensor

from swin_dense.errors import UserError
from swin_dense.fast.det.stages import context_of, mask_probabilities, with_masks
from swin_dense.fast.twins import stock_name

_MERGEABLE = ('StandardRoIHead', 'CascadeRoIHead', 'LeanCascadeRoIHead', 'HybridTaskCascadeRoIHead')
_CANNOT_MERGE = '--tta can merge the masks of Mask R-CNN, Cascade Mask R-CNN and HTC only. Test this model without it.'
_FLIPPED_AXES = {'horizontal': [2], 'vertical': [1], 'diagonal': [1, 2]}
_NMS_FOR_MODELS_WITHOUT = dict(type='nms', iou_threshold=0.5)  # Sparse R-CNN needs none for a single view


@MODELS.register_module()
class DetectionTTA(BaseTTAModel):
    """Pools the boxes of all views under the model's own NMS, then averages the views' masks on the boxes that stay."""

    def test_step(self, data: dict[str, list]) -> list[DetDataSample]:
        """`data` holds `inputs` and `data_samples`, each a list over the views of lists over the images."""
        if not getattr(self.module, 'with_mask', False):
            return super().test_step(data)
        if stock_name(type(getattr(self.module, 'roi_head', None)).__name__) not in _MERGEABLE:
            raise UserError(_CANNOT_MERGE)
        images = zip(zip(*data['inputs'], strict=True), zip(*data['data_samples'], strict=True), strict=True)
        return [
            self._predict_with_masks([_View(self.module, *view) for view in zip(inputs, samples, strict=True)])
            for inputs, samples in images
        ]

    def merge_preds(self, data_samples_list: list[list[DetDataSample]]) -> list[DetDataSample]:
        """Merge the finished predictions of a model without masks."""
        settings = self.module.test_cfg.get('rcnn', self.module.test_cfg)
        for samples in data_samples_list:
            for sample in samples:
                if 'masks' in sample.pred_instances:
                    raise UserError(_CANNOT_MERGE)
                sample.pred_instances.bboxes = _mirror(sample.pred_instances.bboxes, sample, sample.ori_shape)
            if len(samples) > 1:
                samples[0].pred_instances = _suppress([sample.pred_instances for sample in samples], settings)
        return [samples[0] for samples in data_samples_list]

    def _predict_with_masks(self, views: list['_View']) -> DetDataSample:
        # Boxes are merged in the first view's pixels, so that one view alone takes the steps of the plain test.
        head, sample = self.module.roi_head, views[0].sample
        found = _suppress([view.candidates(sample) for view in views], head.test_cfg)
        probabilities = found.bboxes.new_zeros(0, 1, 1)
        if len(found):
            probabilities = torch.stack([view.masks(found, sample) for view in views]).mean(0)
        (sample.pred_instances,) = with_masks(head, [found], [probabilities], [sample.metainfo])
        return sample


class _View:
    """One resized and perhaps flipped copy of an image, with its features.

    Boxes and masks go in and out unflipped, at the scale of the sample given as `frame`.
    """

    def __init__(self, model: Any, image: Tensor, sample: DetDataSample) -> None:
        batch = model.data_preprocessor({'inputs': [image], 'data_samples': [sample]}, False)
        self.head = model.roi_head
        (self.sample,) = batch['data_samples']
        self.features = model.extract_feat(batch['inputs'])
        self.proposals = model.rpn_head.predict(self.features, [self.sample], rescale=False)
        self.context = context_of(self.head, self.features)

    def candidates(self, frame: DetDataSample) -> InstanceData:
        """All boxes above the score threshold, before NMS: soft-NMS must not decay a score twice."""
        settings = ConfigDict(self.head.test_cfg, nms=None, max_per_img=-1)
        (found,) = self.head.predict_bbox(
            self.features, [self.sample.metainfo], self.proposals, settings, **self.context
        )
        boxes = _mirror(found.bboxes.float(), self.sample, self.sample.img_shape)
        found.bboxes = _rescale(boxes, self.sample, frame)
        return found

    def masks(self, found: InstanceData, frame: DetDataSample) -> Tensor:
        """Return (N, h, w) probabilities."""
        rois = bbox2roi([_mirror(_rescale(found.bboxes, frame, self.sample), self.sample, self.sample.img_shape)])
        masks = mask_probabilities(self.head, self.features, rois, found.labels, self.context)
        return masks.flip(_FLIPPED_AXES[self.sample.flip_direction]) if self.sample.get('flip') else masks


def _mirror(boxes: Tensor, sample: DetDataSample, shape: tuple[int, int]) -> Tensor:
    """Apply the sample's flip, which also undoes it."""
    return bbox_flip(boxes, shape, sample.flip_direction) if sample.get('flip') else boxes


def _rescale(boxes: Tensor, source: DetDataSample, target: DetDataSample) -> Tensor:
    return boxes * (boxes.new_tensor(target.scale_factor) / boxes.new_tensor(source.scale_factor)).repeat(2)


def _suppress(views: list[InstanceData], settings: ConfigDict) -> InstanceData:
    pooled = InstanceData.cat(views)
    if not len(pooled):
        return pooled
    nms = settings.get('nms', _NMS_FOR_MODELS_WITHOUT)
    detections, keep = batched_nms(pooled.bboxes.float(), pooled.scores.float(), pooled.labels, nms)
    best = slice(settings.max_per_img if settings.max_per_img > 0 else None)
    return InstanceData(bboxes=detections[best, :4], scores=detections[best, 4], labels=pooled.labels[keep[best]])
