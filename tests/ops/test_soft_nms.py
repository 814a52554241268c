import numpy as np
import pytest
import torch
from mmcv import ops
from safetensors.torch import load_file
from torchvision.ops import box_iou

from swin_dense.ops.soft_nms import METHODS, soft_nms


def textbook(boxes, scores, method, iou_threshold=0.5, min_score=1e-3):
    iou = box_iou(boxes, boxes).nan_to_num().numpy()
    near = iou >= iou_threshold
    factors = {'naive': ~near, 'linear': 1 - iou * near, 'gaussian': np.exp(-(iou**2) / 0.5)}[method]
    scores, waiting, keep = scores.numpy().copy(), np.arange(len(boxes)), []
    while len(waiting):
        keep.append(waiting[scores[waiting].argmax()])
        waiting = waiting[waiting != keep[-1]]
        scores[waiting] *= factors[keep[-1], waiting]
        waiting = waiting[scores[waiting] >= min_score]
    return torch.tensor(keep), torch.from_numpy(scores[keep])


def candidates(count, spread, seed=0):
    generator = torch.Generator().manual_seed(seed)
    corners = torch.rand(count, 2, generator=generator, dtype=torch.float64) * spread
    sizes = torch.rand(count, 2, generator=generator, dtype=torch.float64) * 60
    sizes[::17] = 0
    return torch.cat([corners, corners + sizes], 1), torch.rand(count, generator=generator, dtype=torch.float64) ** 3


@pytest.mark.parametrize('method', METHODS)
def test_matches_compiled_mmcv(shared, method):
    golden = load_file(shared / 'golden/soft_nms.safetensors')
    dets, keep = ops.soft_nms(golden['boxes'], golden['scores'], 0.5, 0.5, 1e-3, method)
    assert keep.tolist() == golden[f'{method}.keep'].tolist()
    torch.testing.assert_close(dets, golden[f'{method}.dets'], atol=1e-7, rtol=1e-5)


@pytest.mark.parametrize('split_thr', [10, 10000], ids=['loop over classes', 'class offsets'])
def test_batched_matches_compiled_mmcv(shared, split_thr):
    golden = load_file(shared / 'golden/soft_nms.safetensors')
    settings = dict(type='soft_nms', iou_threshold=0.5, split_thr=split_thr)
    dets, keep = ops.batched_nms(golden['boxes'], golden['scores'], golden['labels'], settings)
    assert keep.tolist() == golden['per_label.keep'].tolist()
    torch.testing.assert_close(dets, golden['per_label.dets'], atol=1e-7, rtol=1e-5)


@pytest.mark.parametrize('method', METHODS)
@pytest.mark.parametrize(('count', 'spread'), [(1, 10), (200, 30), (500, 20000), (2200, 300)])
def test_matches_the_textbook_loop(method, count, spread):
    boxes, scores = candidates(count, spread, seed=count)
    torch.testing.assert_close(soft_nms(boxes, scores, 0.5, method=method), textbook(boxes, scores, method))


@pytest.mark.parametrize('method', METHODS)
@pytest.mark.parametrize(('iou_threshold', 'min_score'), [(0, 1e-3), (0.5, 0), (0.5, 2)])
def test_extreme_settings(method, iou_threshold, min_score):
    boxes, scores = candidates(300, 500)
    before = scores.clone()
    keep, decayed = soft_nms(boxes, scores, iou_threshold, min_score=min_score, method=method)
    torch.testing.assert_close((keep, decayed), textbook(boxes, scores, method, iou_threshold, min_score))
    assert torch.equal(scores, before)


def test_no_boxes():
    dets, keep = ops.soft_nms(torch.zeros(0, 4), torch.zeros(0))
    assert dets.shape == (0, 5) and keep.shape == (0,)
