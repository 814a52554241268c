# What `train` chooses for objects on a CPU: the lite model with fewer layers, because further steps gain more.
_base_ = 'cascade_swin_t_lite.py'

# One box and one mask for all classes, so that a rare class has them from the common ones.
for __head in _base_.model.roi_head.bbox_head:
    __head.update(num_shared_convs=2, fc_out_channels=256, reg_class_agnostic=True)

model = dict(
    rpn_head=dict(anchor_generator=dict(scales=[4], ratios=[1.0]), bbox_coder=dict(target_stds=[0.25, 0.25, 0.5, 0.5])),
    roi_head=dict(
        one_mask_head=True,
        mask_head=dict(class_agnostic=True, norm_cfg=dict(type='GN', num_groups=16), loss_mask=dict(loss_weight=6.0)),
    ),
    test_cfg=dict(rpn=dict(nms_pre=300, max_per_img=150), rcnn=dict(score_thr=0.01)),
)
