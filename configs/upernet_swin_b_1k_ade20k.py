# UperNet, Swin-B from ImageNet-1K, 512x512.
_base_ = 'upernet_swin_t_ade20k.py'

model = dict(
    backbone=dict(arch='base'),
    decode_head=dict(in_channels=[128, 256, 512, 1024]),
    auxiliary_head=dict(in_channels=512),
)
