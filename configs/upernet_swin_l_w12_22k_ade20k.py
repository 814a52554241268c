# OpenMMLab's UperNet: Swin-L with window 12 from ImageNet-22K, 512x512.
_base_ = 'upernet_swin_l_22k_ade20k.py'

model = dict(backbone=dict(window_size=12))
