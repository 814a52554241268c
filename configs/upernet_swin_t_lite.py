# UperNet with narrow heads and small inputs, for fine-tuning on a laptop.
_base_ = [
    '_base_/models/upernet.py',
    '_base_/datasets/semantic_lite.py',
    '_base_/schedules/lite.py',
    '_base_/runtime_seg.py',
]

model = dict(
    data_preprocessor=dict(size=(320, 320)),
    backbone=dict(drop_path_rate=0.1),
    decode_head=dict(channels=128, norm_cfg=dict(type='BN'), loss_decode=dict(type='BalancedLoss')),
    auxiliary_head=dict(channels=64, norm_cfg=dict(type='BN'), loss_decode=dict(type='BalancedLoss')),
)
optim_wrapper = dict(
    paramwise_cfg=dict(custom_keys={name: dict(lr_mult=20) for name in ('decode_head', 'auxiliary_head')})
)
