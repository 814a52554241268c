# Cascade Mask R-CNN, Swin-T, 36 epochs (Table 2 of the paper).
_base_ = [
    '_base_/models/cascade.py',
    '_base_/datasets/coco.py',
    '_base_/schedules/coco_3x.py',
    '_base_/runtime_det.py',
]
