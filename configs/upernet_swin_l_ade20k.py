# UperNet, Swin-L from ImageNet-22K, 640x640 (Table 3).
_base_ = 'upernet_swin_b_ade20k.py'

model = dict(
    backbone=dict(arch='large'),
    decode_head=dict(in_channels=[192, 384, 768, 1536]),
    auxiliary_head=dict(in_channels=768),
)
