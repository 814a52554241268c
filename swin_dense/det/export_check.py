"""Comparing an exported detector's objects with those that the model finds in PyTorch."""

from typing import Any

import numpy as np
from mmdet.structures import DetDataSample
from mmengine import ConfigDict

from swin_dense.inference.export.graph import Mismatch, Run, as_batch
from swin_dense.ops.paste import paste

_BOX_PIXELS, _SCORE_SHARE, _MASK_LEVELS = 0.1, 0.01, 3
# Rounding can tip a close call in NMS or in the choice of a pyramid level, which changes an object altogether.
_TIPPED_SHARE = 0.05


def compare_detections(run: Run, expected: Any) -> str:
    """A trained model sees nothing in noise. A threshold of 0 makes it report objects, and one of 1 leaves none."""
    found = run(score_threshold=np.zeros(1, np.float32))
    matched = sum(_has_match(found, expected[index]) for index in range(len(expected)))
    total = max(len(expected), len(found['boxes']))
    if total - matched > max(_TIPPED_SHARE * total, total >= 10):
        raise Mismatch(f'only {matched} of {total} objects agree')
    if any(map(len, run(score_threshold=np.ones(1, np.float32)).values())):
        raise Mismatch('objects are reported at a threshold that none reaches')
    return f'{matched} of {total} objects agree, and the run with no detections is empty'


def every_object(network: Any, head: Any, images: np.ndarray) -> Any:
    """Every object, with the probabilities of its mask as a bitmap from 0 to 255. `head` has the last NMS."""
    size = images.shape[1:3]
    sample = DetDataSample(metainfo={'img_shape': size, 'ori_shape': size, 'scale_factor': (1.0, 1.0)})
    usual, head.test_cfg = head.test_cfg, ConfigDict(head.test_cfg, score_thr=0, mask_thr_binary=-1)
    try:
        return network.test_step(as_batch(images) | {'data_samples': [sample]})[0].pred_instances
    finally:
        head.test_cfg = usual


def _has_match(found: dict[str, np.ndarray], wanted: Any) -> bool:
    close = (
        (found['labels'] == wanted.labels.item())
        & np.isclose(found['scores'], wanted.scores.item(), _SCORE_SHARE, 1e-7)
        & (np.abs(found['boxes'] - wanted.bboxes.numpy()) <= _BOX_PIXELS).all(1)
    )
    if 'masks' not in wanted:
        return bool(close.any())
    bitmap, box = wanted.masks[0].numpy(), wanted.bboxes[0].tolist()
    for mask in found['masks'][close]:
        crop, left, top = paste(mask, box, *bitmap.shape)
        window = bitmap[top : top + crop.shape[0], left : left + crop.shape[1]]
        if np.abs(255 * crop - window).max(initial=0) <= _MASK_LEVELS:
            return True
    return False
