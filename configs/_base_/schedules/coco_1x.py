_base_ = 'coco_3x.py'

_base_.param_scheduler[1].update(milestones=[8, 11], end=12)
train_cfg = dict(max_epochs=12)
