# UperNet, Swin-S, 512x512 (Table 3).
_base_ = 'upernet_swin_t_ade20k.py'

model = dict(backbone=dict(arch='small'))
