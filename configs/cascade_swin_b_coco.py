# Cascade Mask R-CNN, Swin-B, 36 epochs (Table 2b).
_base_ = 'cascade_swin_t_coco.py'

model = dict(backbone=dict(arch='base', drop_path_rate=0.3), neck=dict(in_channels=[128, 256, 512, 1024]))
