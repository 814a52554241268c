"""Semantic segmentation. Importing this package registers its parts with mmseg."""

from swin_dense import backbone
from swin_dense.fast import seg as twins
from swin_dense.seg import balance, dataset, fine, metric, repairs

__all__ = ['backbone', 'balance', 'dataset', 'fine', 'metric', 'repairs', 'twins']
