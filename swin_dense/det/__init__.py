"""Detection and instance segmentation. Importing this package registers its parts with mmdet."""

from swin_dense import backbone
from swin_dense.det import crop, dataset, global_attention, instaboost, lean, metric, repairs, tta
from swin_dense.fast import det as twins

__all__ = ['backbone', 'crop', 'dataset', 'global_attention', 'instaboost', 'lean', 'metric', 'repairs', 'tta', 'twins']
