# Relative bias without the query-key term (Table 4). Matching the paper needs ImageNet weights trained this way.
_base_ = '../cascade_swin_t_coco.py'

model = dict(backbone=dict(type='SwinAblation', position='bias_only'))
