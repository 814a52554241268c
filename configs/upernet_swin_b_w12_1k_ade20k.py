# OpenMMLab's UperNet: Swin-B with window 12 from ImageNet-1K, 512x512.
_base_ = 'upernet_swin_b_1k_ade20k.py'

model = dict(backbone=dict(window_size=12))
