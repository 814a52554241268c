# A short fine-tune. The rate is the backbone's; each config gives its new layers a multiple of it, and Muon's step.
_base_ = 'ade20k_160k.py'

optim_wrapper = dict(optimizer=dict(type='MuonAdamW', lr=2e-4, betas=(0.9, 0.99), weight_decay=0.05))
param_scheduler = [
    dict(type='LinearLR', start_factor=0.03, by_epoch=False, begin=0, end=30),
    dict(type='PolyLR', power=1.0, eta_min=0.0, by_epoch=False, begin=0, end=300),
]
train_cfg = dict(max_iters=300, val_interval=150)
# These rates are near the highest that are stable, so a larger batch must not raise them.
auto_scale_lr = dict(base_batch_size=2, enable=False)
