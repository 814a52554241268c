# Cascade Mask R-CNN with the paper's box heads: four convolutions, one linear layer and a GIoU loss.
_base_ = 'mask_rcnn.py'


def box_head(centre_std, size_std):
    return dict(
        type='ConvFCBBoxHead',
        num_shared_convs=4,
        num_shared_fcs=1,
        in_channels=256,
        conv_out_channels=256,
        fc_out_channels=1024,
        roi_feat_size=7,
        num_classes=80,
        norm_cfg=dict(type='SyncBN'),
        bbox_coder=dict(type='DeltaXYWHBBoxCoder', target_stds=[centre_std, centre_std, size_std, size_std]),
        reg_class_agnostic=False,
        reg_decoded_bbox=True,
        loss_cls=dict(type='CrossEntropyLoss'),
        loss_bbox=dict(type='GIoULoss', loss_weight=10.0),
    )


def stage_targets(iou):
    assigner = dict(type='MaxIoUAssigner', pos_iou_thr=iou, neg_iou_thr=iou, min_pos_iou=iou, match_low_quality=False)
    sampler = dict(type='RandomSampler', num=512, pos_fraction=0.25, add_gt_as_proposals=True)
    return dict(assigner=assigner, sampler=sampler, mask_size=28, pos_weight=-1)


model = dict(
    type='CascadeRCNN',
    rpn_head=dict(loss_bbox=dict(type='SmoothL1Loss', beta=1 / 9)),
    roi_head=dict(
        type='CascadeRoIHead',
        num_stages=3,
        stage_loss_weights=[1, 0.5, 0.25],
        bbox_head=[box_head(0.1, 0.2), box_head(0.05, 0.1), box_head(0.033, 0.067)],
    ),
    train_cfg=dict(
        rpn=dict(allowed_border=0),
        rpn_proposal=dict(max_per_img=2000),
        rcnn=[stage_targets(iou) for iou in (0.5, 0.6, 0.7)],
    ),
)
