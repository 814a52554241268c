# OpenMMLab's UperNet: Swin-L from ImageNet-22K, 512x512.
_base_ = 'upernet_swin_t_ade20k.py'

model = dict(
    backbone=dict(arch='large', pretrained='imagenet22k'),
    decode_head=dict(in_channels=[192, 384, 768, 1536]),
    auxiliary_head=dict(in_channels=768),
)
