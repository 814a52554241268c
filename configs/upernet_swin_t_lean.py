# What `train` chooses for label maps on a CPU: the lite model with fewer layers, because further steps gain more.
_base_ = 'upernet_swin_t_lite.py'

# There is no pooling over the whole input, which gives other values on a small crop than on an image.
model = dict(decode_head=dict(channels=64, pool_scales=(), dropout_ratio=0.0))
del _base_.model.auxiliary_head, _base_.optim_wrapper.paramwise_cfg.custom_keys.auxiliary_head
