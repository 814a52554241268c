"""The twins of mmseg's segmentor and heads. Importing this package registers them."""

from swin_dense.fast.seg import heads, segmentor

__all__ = ['heads', 'segmentor']
