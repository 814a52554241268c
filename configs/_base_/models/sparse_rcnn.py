# Sparse R-CNN on Swin-T, with 300 learned proposals and six stages.


def box_head():
    return dict(
        type='DIIHead',
        num_classes=80,
        in_channels=256,
        num_heads=8,
        feedforward_channels=2048,
        num_cls_fcs=1,
        num_reg_fcs=3,
        dynamic_conv_cfg=dict(
            type='DynamicConv', in_channels=256, feat_channels=64, out_channels=256, input_feat_shape=7
        ),
        bbox_coder=dict(type='DeltaXYWHBBoxCoder', clip_border=False, target_stds=[0.5, 0.5, 1.0, 1.0]),
        loss_cls=dict(type='FocalLoss', use_sigmoid=True, gamma=2.0, alpha=0.25, loss_weight=2.0),
        loss_bbox=dict(type='L1Loss', loss_weight=5.0),
        loss_iou=dict(type='GIoULoss', loss_weight=2.0),
    )


def stage_targets():
    costs = [
        dict(type='FocalLossCost', weight=2.0),
        dict(type='BBoxL1Cost', weight=5.0, box_format='xyxy'),
        dict(type='IoUCost', iou_mode='giou', weight=2.0),
    ]
    return dict(
        assigner=dict(type='HungarianAssigner', match_costs=costs), sampler=dict(type='PseudoSampler'), pos_weight=1
    )


model = dict(
    type='SparseRCNN',
    data_preprocessor=dict(
        type='DetDataPreprocessor',
        mean=[123.675, 116.28, 103.53],
        std=[58.395, 57.12, 57.375],
        bgr_to_rgb=False,  # ReadImage yields RGB
        pad_size_divisor=32,
    ),
    backbone=dict(
        type='SwinDense',
        arch='tiny',
        window_size=7,
        drop_path_rate=0.2,
        out_indices=(0, 1, 2, 3),
        pretrained='imagenet',
    ),
    neck=dict(type='FPN', in_channels=[96, 192, 384, 768], out_channels=256, num_outs=4),
    rpn_head=dict(type='EmbeddingRPNHead', num_proposals=300, proposal_feature_channel=256),
    roi_head=dict(
        type='SparseRoIHead',
        num_stages=6,
        stage_loss_weights=[1] * 6,
        proposal_feature_channel=256,
        bbox_roi_extractor=dict(
            type='SingleRoIExtractor',
            roi_layer=dict(type='RoIAlign', output_size=7, sampling_ratio=2),
            out_channels=256,
            featmap_strides=[4, 8, 16, 32],
        ),
        bbox_head=[box_head() for _ in range(6)],
    ),
    train_cfg=dict(rpn=None, rcnn=[stage_targets() for _ in range(6)]),
    test_cfg=dict(rpn=None, rcnn=dict(max_per_img=300)),
)
