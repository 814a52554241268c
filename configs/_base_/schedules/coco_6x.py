_base_ = 'coco_3x.py'

_base_.param_scheduler[1].update(milestones=[63, 69], end=72)
train_cfg = dict(max_epochs=72)
