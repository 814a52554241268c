# Cascade Mask R-CNN, Swin-T, 12 epochs.
_base_ = [
    '_base_/models/cascade.py',
    '_base_/datasets/coco.py',
    '_base_/schedules/coco_1x.py',
    '_base_/runtime_det.py',
]

model = dict(backbone=dict(drop_path_rate=0.0))
