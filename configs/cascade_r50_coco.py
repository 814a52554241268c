# The ResNet-50 baseline, on the same recipe as Swin-T (Table 2a).
_base_ = 'cascade_swin_t_coco.py'

model = dict(
    backbone=dict(
        _delete_=True,
        type='ResNet',
        depth=50,
        out_indices=(0, 1, 2, 3),
        frozen_stages=1,
        norm_eval=True,
        init_cfg=dict(type='Pretrained', checkpoint='hf://timm/resnet50.tv_in1k'),
    ),
    neck=dict(in_channels=[256, 512, 1024, 2048]),
)
