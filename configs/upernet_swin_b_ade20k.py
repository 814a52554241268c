# UperNet, Swin-B from ImageNet-22K, 640x640 (Table 3).
_base_ = [
    '_base_/models/upernet.py',
    '_base_/datasets/ade20k_640.py',
    '_base_/schedules/ade20k_160k.py',
    '_base_/runtime_seg.py',
]

model = dict(
    data_preprocessor=dict(size=(640, 640)),
    backbone=dict(arch='base', pretrained='imagenet22k'),
    decode_head=dict(in_channels=[128, 256, 512, 1024]),
    auxiliary_head=dict(in_channels=512),
)
