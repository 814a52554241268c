# OpenMMLab's UperNet: Swin-B from ImageNet-22K, 512x512.
_base_ = 'upernet_swin_b_1k_ade20k.py'

model = dict(backbone=dict(pretrained='imagenet22k'))
