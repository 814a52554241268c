# A short fine-tune. The rate is the backbone's; each config raises it for its new heads.
_base_ = 'ade20k_160k.py'

optim_wrapper = dict(optimizer=dict(lr=1e-4, weight_decay=0.05))
param_scheduler = [
    dict(type='LinearLR', start_factor=0.01, by_epoch=False, begin=0, end=30),
    dict(type='CosineAnnealingLR', eta_min=0.0, by_epoch=False, begin=30, end=300),
]
train_cfg = dict(max_iters=300, val_interval=150)
auto_scale_lr = dict(base_batch_size=2)
