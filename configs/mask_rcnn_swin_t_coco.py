# Mask R-CNN, Swin-T, 36 epochs.
_base_ = [
    '_base_/models/mask_rcnn.py',
    '_base_/datasets/coco.py',
    '_base_/schedules/coco_3x.py',
    '_base_/runtime_det.py',
]
