"""Other model families learn the generated shapes from ImageNet weights. This takes half an hour on one core."""

import os

import pytest

from swin_dense.apis.train import train
from swin_dense.data.synthetic import make_instances, make_semantic

pytestmark = pytest.mark.skipif(not os.environ.get('SWIN_DENSE_LEARNING'), reason='long; set SWIN_DENSE_LEARNING=1')

SIZE = (128, 160)
# The images keep their own size, and a short schedule takes the place of the recipe's.
COMMON = """
train_dataloader = dict(batch_size=2, num_workers=0, dataset=dict(pipeline=[{read}, {labels}, {flip}, {pack}]))
val_dataloader = test_dataloader = dict(num_workers=0, dataset=dict(pipeline=[{read}, {resize}, {labels}, {pack}]))
optim_wrapper = dict(
    _delete_=True,
    optimizer=dict(type='AdamW', lr={rate}, weight_decay=0.01),
    clip_grad=dict(max_norm=1),
    paramwise_cfg=dict(custom_keys=dict(backbone=dict(lr_mult=0.3))),
)
param_scheduler = [
    dict(type='LinearLR', start_factor=0.01, by_epoch=False, end=20),
    dict(type='CosineAnnealingLR', by_epoch=False, begin=20, end={steps}),
]
train_cfg = dict(_delete_=True, type='IterBasedTrainLoop', max_iters={steps}, val_interval={steps})
default_hooks = dict(checkpoint=None)
log_processor = dict(by_epoch=False)
"""
MASK_RCNN = """
_base_ = 'mmdet::swin/mask-rcnn_swin-t-p4-w7_fpn_1x_coco.py'
model = dict(train_cfg=dict(rcnn=dict(sampler=dict(num=64))), test_cfg=dict(rpn=dict(max_per_img=100)))
"""
DINO = """
_base_ = 'mmdet::dino/dino-4scale_r50_8xb2-12e_coco.py'
model = dict(
    backbone=dict(_delete_=True, type='SwinDense', out_indices=(1, 2, 3), pretrained='imagenet'),
    neck=dict(in_channels=[192, 384, 768]),
    num_queries=50,
    dn_cfg=dict(group_cfg=dict(num_dn_queries=20)),
    test_cfg=dict(max_per_img=50),
)
"""
MASK2FORMER = """
_base_ = 'mmdet::mask2former/mask2former_swin-t-p4-w7-224_8xb2-lsj-50e_coco.py'
model = dict(
    data_preprocessor=dict(batch_augments=None),
    panoptic_head=dict(num_queries=20),
    train_cfg=dict(num_points=512),
    test_cfg=dict(max_per_image=20),
)
"""
SEMANTIC = """
_base_ = 'mmseg::mask2former/mask2former_swin-t_8xb2-160k_ade20k-512x512.py'
model = dict(data_preprocessor=dict(size=(128, 160)), decode_head=dict(num_queries=20, train_cfg=dict(num_points=512)))
"""


@pytest.mark.parametrize(
    ('model', 'steps', 'rate', 'least'),
    [
        pytest.param(MASK_RCNN, 200, 3e-4, dict(bbox_mAP=0.4, segm_mAP=0.4), id='mask_rcnn'),
        pytest.param(
            "_base_ = 'mmdet::swin/retinanet_swin-t-p4-w7_fpn_1x_coco.py'",
            300,
            3e-4,
            dict(bbox_mAP=0.4),
            id='retinanet',
        ),
        pytest.param(DINO, 400, 2e-4, dict(bbox_mAP=0.4), id='dino'),
        pytest.param(MASK2FORMER, 400, 2e-4, dict(segm_mAP=0.4), id='mask2former'),
        pytest.param(SEMANTIC, 250, 2e-4, dict(mIoU=70), id='semantic_mask2former'),
    ],
)
def test_a_stock_model_learns_the_shapes(tmp_path, model, steps, rate, least):
    semantic, masks = 'mIoU' in least, 'segm_mAP' in least
    data = (make_semantic if semantic else make_instances)(tmp_path / 'data', train=200, val=30, size=SIZE)
    parts = dict(
        read=dict(type='LoadImageFromFile'),
        labels=dict(type='LoadAnnotations', **({} if semantic else dict(with_bbox=True, with_mask=masks))),
        flip=dict(type='RandomFlip', prob=0.5),
        resize=dict(type='Resize', scale=SIZE, keep_ratio=True),
        pack=dict(type='PackSegInputs' if semantic else 'PackDetInputs'),
    )
    (tmp_path / 'mine.py').write_text(model + COMMON.format(steps=steps, rate=rate, **parts))
    metrics = train(tmp_path / 'mine.py', tmp_path / 'run', data=data)
    assert {name: metrics[name] for name in least if metrics[name] < least[name]} == {}
