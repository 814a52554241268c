# Mask R-CNN, Swin-S, 36 epochs.
_base_ = 'mask_rcnn_swin_t_coco.py'

model = dict(backbone=dict(arch='small'))
