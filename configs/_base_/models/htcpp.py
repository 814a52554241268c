# HTC++ on Swin-B. No config was released; docs/reproducing.md says which values the paper states.
_base_ = 'cascade.py'

for __head, __targets in zip(_base_.model.roi_head.bbox_head, _base_.model.train_cfg.rcnn, strict=True):
    __head.reg_class_agnostic = True
    __targets.assigner.match_low_quality = True

model = dict(
    type='HybridTaskCascade',
    data_preprocessor=dict(pad_seg=True),
    backbone=dict(arch='base', pretrained='imagenet22k'),
    neck=[
        dict(type='GlobalAttention', channels=1024, drop_path_rate=0.2),
        dict(_base_.model.neck, in_channels=[128, 256, 512, 1024]),
    ],
    roi_head=dict(
        type='HybridTaskCascadeRoIHead',
        interleaved=True,
        mask_info_flow=True,
        mask_head=[dict(_base_.model.roi_head.mask_head, type='HTCMaskHead', with_conv_res=i > 0) for i in range(3)],
        semantic_roi_extractor=dict(_base_.model.roi_head.mask_roi_extractor, featmap_strides=[8]),
        semantic_head=dict(
            type='FusedSemanticHead',
            num_ins=5,
            fusion_level=1,
            seg_scale_factor=1 / 8,
            num_convs=4,
            in_channels=256,
            conv_out_channels=256,
            num_classes=183,
            loss_seg=dict(type='CrossEntropyLoss', ignore_index=255, loss_weight=0.2),
        ),
    ),
    test_cfg=dict(rcnn=dict(score_thr=0.001, nms=dict(type='soft_nms', iou_threshold=0.5, min_score=0.001))),
)
