# HTC++, Swin-L from ImageNet-22K, 72 epochs (Table 2c).
_base_ = 'htcpp_swin_b_coco.py'

model = dict(backbone=dict(arch='large'))
_base_.model.neck[0].channels = 1536
_base_.model.neck[1].in_channels = [192, 384, 768, 1536]
