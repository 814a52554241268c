"""Detection and instance segmentation. Importing this package registers its parts with mmdet."""

from swin_dense import backbone
from swin_dense.det import (
    box_heads,
    cascade,
    dataset,
    global_attention,
    heads,
    instaboost,
    mask_heads,
    roi_extractor,
    rpn_head,
    tta,
)

__all__ = [
    'backbone',
    'box_heads',
    'cascade',
    'dataset',
    'global_attention',
    'heads',
    'instaboost',
    'mask_heads',
    'roi_extractor',
    'rpn_head',
    'tta',
]
