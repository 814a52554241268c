"""Semantic segmentation. Importing this package registers its parts with mmseg."""

from swin_dense import backbone
from swin_dense.seg import dataset, heads, segmentor

__all__ = ['backbone', 'dataset', 'heads', 'segmentor']
