# ATSS, Swin-T, 36 epochs (Table 2a).
_base_ = [
    '_base_/models/atss.py',
    '_base_/datasets/coco_boxes.py',
    '_base_/schedules/coco_3x.py',
    '_base_/runtime_det.py',
]
