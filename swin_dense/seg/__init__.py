"""Semantic segmentation. Importing this package registers its parts with mmseg."""

from swin_dense import backbone
from swin_dense.seg import dataset, heads, repairs, segmentor

__all__ = ['backbone', 'dataset', 'heads', 'repairs', 'segmentor']
