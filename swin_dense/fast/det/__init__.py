"""The twins of mmdet's detectors, necks and heads. Importing this package registers them."""

from swin_dense.fast.det import box_heads, detectors, heads, mask_heads, roi_extractor, roi_heads, rpn_head

__all__ = ['box_heads', 'detectors', 'heads', 'mask_heads', 'roi_extractor', 'roi_heads', 'rpn_head']
