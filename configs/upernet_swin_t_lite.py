# UperNet with narrow heads and small inputs, for fine-tuning on a laptop.
_base_ = [
    '_base_/models/upernet.py',
    '_base_/datasets/semantic_lite.py',
    '_base_/schedules/lite.py',
    '_base_/runtime_seg.py',
]

model = dict(
    data_preprocessor=dict(size=(320, 320)),
    backbone=dict(drop_path_rate=0.0),  # In so few steps it only slows learning.
    decode_head=dict(channels=128, norm_cfg=dict(type='BN'), loss_decode=dict(type='BalancedLoss', power=-0.45)),
    auxiliary_head=dict(channels=64, norm_cfg=dict(type='BN'), loss_decode=dict(type='BalancedLoss', power=-0.45)),
)
# A classifier starts near zero. At a lower rate its logits stay too small, for hundreds of steps, to give a rare class.
__rates = {name: dict(lr_mult=100, muon=0.05) for name in ('decode_head', 'auxiliary_head')}
optim_wrapper = dict(paramwise_cfg=dict(custom_keys=__rates | {'conv_seg.weight': dict(lr_mult=100)}))
