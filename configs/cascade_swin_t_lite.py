# Cascade Mask R-CNN with narrow heads and small inputs, for fine-tuning on a laptop.
_base_ = [
    '_base_/models/cascade.py',
    '_base_/datasets/instances_lite.py',
    '_base_/schedules/lite.py',
    '_base_/runtime_det.py',
]

# Two images are too few for batch statistics, and normalising the neck too makes a short run converge sooner.
__norm = dict(type='GN', num_groups=16)
for __head, __targets in zip(_base_.model.roi_head.bbox_head, _base_.model.train_cfg.rcnn, strict=True):
    __head.update(in_channels=64, conv_out_channels=64, fc_out_channels=512, norm_cfg=dict(__norm))
    __head.loss_bbox.loss_weight = 20.0
    __targets.sampler.num = 128

model = dict(
    backbone=dict(drop_path_rate=0.1),
    neck=dict(out_channels=64, norm_cfg=__norm),
    rpn_head=dict(in_channels=64, feat_channels=64),
    roi_head=dict(
        stage_loss_weights=[1, 1, 1],
        bbox_roi_extractor=dict(out_channels=64),
        mask_roi_extractor=dict(out_channels=64),
        mask_head=dict(in_channels=64, conv_out_channels=64),
    ),
    # At this input size the anchors of large objects cross the border, so they must count too.
    train_cfg=dict(rpn=dict(allowed_border=-1), rpn_proposal=dict(nms_pre=1000, max_per_img=1000)),
    test_cfg=dict(rpn=dict(nms_pre=500, max_per_img=300)),
)
optim_wrapper = dict(
    paramwise_cfg=dict(custom_keys={name: dict(lr_mult=8) for name in ('neck', 'rpn_head', 'roi_head')})
)
