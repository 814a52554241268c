# COCO for models without a mask head.
_base_ = 'coco.py'

_base_.train_dataloader.dataset.pipeline[1].with_mask = False
