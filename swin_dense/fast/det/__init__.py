"""The twins of mmdet's necks and heads. Importing this package registers them."""

from swin_dense.fast.det import box_heads, cascade, heads, mask_heads, roi_extractor, rpn_head

__all__ = ['box_heads', 'cascade', 'heads', 'mask_heads', 'roi_extractor', 'rpn_head']
