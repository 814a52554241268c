# UperNet, Swin-T, 512x512 (Table 3 of the paper).
_base_ = [
    '_base_/models/upernet.py',
    '_base_/datasets/ade20k.py',
    '_base_/schedules/ade20k_160k.py',
    '_base_/runtime_seg.py',
]
