# Cascade Mask R-CNN with narrow heads and small inputs, for fine-tuning on a laptop.
_base_ = [
    '_base_/models/cascade.py',
    '_base_/datasets/instances_lite.py',
    '_base_/schedules/lite.py',
    '_base_/runtime_det.py',
]

# Two images are too few for batch statistics, and normalising the neck too makes a short run converge sooner.
__norm = dict(type='GN', num_groups=16)
for __head in _base_.model.roi_head.bbox_head:
    __head.update(in_channels=64, conv_out_channels=64, fc_out_channels=512, norm_cfg=dict(__norm))
    __head.loss_bbox.loss_weight = 12.0

model = dict(
    backbone=dict(drop_path_rate=0.0),  # In so few steps it only slows learning.
    neck=dict(out_channels=64, norm_cfg=__norm),
    rpn_head=dict(
        type='LeanRPNHead',
        in_channels=64,
        feat_channels=64,
        loss_cls=dict(type='QualityFocalLoss', loss_weight=3.0),
        loss_bbox=dict(_delete_=True, type='GIoULoss', loss_weight=6.0),
        init_cfg=dict(
            type='Kaiming',
            layer='Conv2d',
            override=[
                dict(type='Normal', name='rpn_cls', std=0.01, bias_prob=0.05),
                dict(type='Normal', name='rpn_reg', std=0.01),
            ],
        ),
    ),
    roi_head=dict(
        type='LeanCascadeRoIHead',
        stage_loss_weights=[1, 1, 1],
        bbox_roi_extractor=dict(out_channels=64),
        mask_roi_extractor=dict(out_channels=64),
        mask_head=dict(in_channels=64, conv_out_channels=64, loss_mask=dict(loss_weight=2.0)),
    ),
    train_cfg=dict(
        rpn=dict(_delete_=True, positives=9, negatives=256),
        rpn_proposal=dict(nms_pre=300, max_per_img=200),
        rcnn=dict(_delete_=True, rois=64, masks=12, thresholds=(0.4, 0.5, 0.6)),
    ),
    test_cfg=dict(rpn=dict(nms_pre=500, max_per_img=300)),
)
__rates = {name: dict(lr_mult=20, muon=0.25) for name in ('neck', 'rpn_head', 'roi_head')}
__rates |= {f'{name}.weight': dict(lr_mult=20) for name in ('rpn_cls', 'rpn_reg', 'fc_cls', 'fc_reg', 'conv_logits')}
optim_wrapper = dict(paramwise_cfg=dict(custom_keys=__rates))
