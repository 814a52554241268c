# HTC++, Swin-B from ImageNet-22K, 72 epochs (Table 2c).
_base_ = [
    '_base_/models/htcpp.py',
    '_base_/datasets/coco_htcpp.py',
    '_base_/schedules/coco_6x.py',
    '_base_/runtime_det.py',
]
