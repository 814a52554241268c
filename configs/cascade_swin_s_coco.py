# Cascade Mask R-CNN, Swin-S, 36 epochs (Table 2b).
_base_ = 'cascade_swin_t_coco.py'

model = dict(backbone=dict(arch='small'))
