"""The heads' kernels against torchvision, mmdet and our CPU code. These also run under the interpreter."""

import numpy as np
import pytest
import torch
from mmcv.ops import batched_nms
from mmdet.models import SingleRoIExtractor
from mmdet.models.task_modules import DeltaXYWHBBoxCoder
from mmengine import DefaultScope
from torch.nn import functional as F

from swin_dense.fast.accelerator import masks
from swin_dense.fast.cuda.fold import fold
from swin_dense.fast.cuda.labels import label_image, taps_of
from swin_dense.fast.det.coder import FastDeltaXYWHBBoxCoder
from swin_dense.fast.det.masks import LazyMasks
from swin_dense.fast.det.nms import best_after_nms
from swin_dense.fast.det.roi_extractor import FastSingleRoIExtractor
from swin_dense.fast.resample import resize_matrix, resize_rows
from swin_dense.inference.result import Result
from swin_dense.ops.paste import paste
from swin_dense.rle import encode_crop
from tests.helpers import assert_near, gradients, randomise


def random_boxes(count, side, seed=0):
    """Of all sizes, some of them partly outside a square image."""
    generator = torch.Generator().manual_seed(seed)
    centres, sizes = torch.rand(2, count, 2, generator=generator)
    return torch.cat([centres - sizes**2 / 2, centres + sizes**2 / 2], 1) * side


@pytest.mark.parametrize(
    ('strides', 'size', 'ratio', 'merge'), [([4, 8, 16, 32], 7, 0, 1), ([4, 8], (2, 3), 2, 1), ([8], 14, 0, 2)]
)
def test_roi_align(device, half, strides, size, ratio, merge):
    count, side, channels = (3, 64, 5) if device == 'cpu' else (500, 700, 264)
    layer = dict(type='RoIAlign', output_size=size, sampling_ratio=ratio)
    with DefaultScope.overwrite_default_scope('mmdet'):
        ours, stock = (
            kind(layer, channels, strides, side // 12) for kind in (FastSingleRoIExtractor, SingleRoIExtractor)
        )
    torch.manual_seed(0)
    pyramid = [torch.randn(2, channels, side // s, side // s + 1).to(half).float().to(device) for s in strides]
    pyramid = [maps.requires_grad_() for maps in pyramid]
    boxes = torch.cat([random_boxes(count, side), torch.tensor([[9.0, 9, 9, 20], [-90, -90, -40, -40]])])
    rois = torch.cat([torch.arange(len(boxes))[:, None] % 2, boxes], 1).to(device)
    expected = F.avg_pool2d(stock(pyramid, rois), merge)
    grads = gradients(expected.cpu(), pyramid)
    for dtype, tolerance in [(torch.float32, 1e-4), (half, 1e-2)][: 2 if merge > 1 or device != 'cpu' else 1]:
        pooled = ours([maps.to(dtype) for maps in pyramid], rois, merge=merge)
        assert pooled.dtype == dtype
        for actual, wanted in zip([pooled, *gradients(pooled.cpu(), pyramid)], [expected, *grads], strict=True):
            assert_near(actual.float(), wanted, tolerance)


def test_roi_align_survives_boxes_that_are_not_finite(device):
    with DefaultScope.overwrite_default_scope('mmdet'):
        extractor = FastSingleRoIExtractor(dict(type='RoIAlign', output_size=2), 8, [4, 8])
    pyramid = [torch.ones(1, 8, side, side, device=device) for side in (4, 2)]
    rois = torch.tensor([[0, torch.nan, 0, 8, 8], [0, -torch.inf, 0, torch.inf, 1e30]], device=device)
    assert extractor(pyramid, rois).isfinite().all()


@pytest.mark.parametrize('shape', [None, (70, 90)])
def test_decoding(device, shape):
    priors = F.pad(random_boxes(300, 100), (1, 0)).to(device)[:, 1:]
    deltas = torch.randn(300, 4, generator=torch.Generator().manual_seed(0)).to(device) * 10
    deltas[0, 0] = torch.nan
    settings = ((0.1, 0, 0, -0.1), (0.1, 0.1, 0.2, 0.3))
    ours, stock = (
        kind(*settings).decode(priors, deltas, shape) for kind in (FastDeltaXYWHBBoxCoder, DeltaXYWHBBoxCoder)
    )
    torch.testing.assert_close(ours, stock, rtol=1e-5, atol=1e-3, equal_nan=True)


@pytest.mark.parametrize(
    'settings',
    [dict(type='nms'), dict(type='soft_nms', min_score=0.2), dict(type='soft_nms', method='gaussian', sigma=0.3)],
    ids=str,
)
@pytest.mark.parametrize('most', [7, 10_000])
def test_nms(device, settings, most):
    count, settings = 20 if device == 'cpu' else 1500, settings | dict(iou_threshold=0.3)
    boxes = (
        random_boxes(4 * count, 100).view(2, 2, count, 4) + 50
    )  # mmcv keeps groups apart only where none is negative
    scores = torch.rand(2, 2, count, generator=torch.Generator().manual_seed(1)) - 0.2
    scores[1, 0] = -1
    picks = best_after_nms(boxes.to(device), scores.to(device), settings, most)
    for index in range(2):
        found = [values[index][picks.scores[index] >= 0] for values in picks[:3]]
        real = scores[index] >= 0
        groups = real.nonzero()[:, 0]
        expected, kept = batched_nms(boxes[index][real].double(), scores[index][real].double(), groups, settings)
        assert_near(found[1].cpu(), expected[:most, 4], 1e-5)
        # Scores that are equal but for rounding may change places.
        assert sorted(found[0].tolist()) == sorted(expected[:most, :4].tolist())
        assert torch.equal(found[2].bincount().cpu(), groups[kept[:most]].bincount())


@pytest.mark.parametrize('threshold', [0.5, 0.1])
def test_pasting(device, monkeypatch, threshold):
    monkeypatch.setattr(masks, '_MOST_VALUES', 7 * 28 * 170)
    boxes = torch.cat([random_boxes(20, 160), torch.tensor([[-9.0, -9, 190, 190], [5.5, 5, 5.5, 9], [200, 0, 220, 9]])])
    maps = torch.rand(len(boxes), 28, 28, generator=torch.Generator().manual_seed(0))
    maps[-3] = 1
    crops = (paste(mask, box, 150, 170) for mask, box in zip(maps.numpy(), boxes.tolist(), strict=True))
    expected = [encode_crop(crop >= threshold, left, top, 150, 170) for crop, left, top in crops]
    found = masks.paste_and_encode(maps.to(device), boxes.to(device), threshold, [(150, 170)] * len(maps))
    assert found[-3:] == expected[-3:]
    ours, theirs = (Result(class_names=[], rles=rles).masks for rles in (found, expected))
    assert (ours != theirs).sum() <= 3 < theirs.sum()


def test_mask_targets(device):
    rng = np.random.default_rng(0)
    crops = [
        (rng.random(size) > 0.3, left, top) for size, left, top in [((9, 20), 0, 0), ((0, 0), 0, 0), ((25, 9), 31, 5)]
    ]
    lazy = LazyMasks(crops, np.arange(30), np.arange(40)).resize((47, 61)).flip().pad((64, 64))
    boxes, objects = random_boxes(30, 64), torch.arange(30) % 3
    expected = lazy.crop_and_resize(boxes.clamp(0, 64).numpy(), (28, 28), objects.numpy()).masks
    assert (
        (lazy.targets(boxes.to(device), objects.to(device), 28).cpu().numpy() != expected).sum() <= 3 < expected.sum()
    )
    assert lazy[[]].targets(boxes[:0].to(device), objects[:0].to(device), 28).shape == (0, 28, 28)


@pytest.mark.parametrize(('coarse', 'length', 'size'), [((3, 2), (11, 8), (9, 37)), ((9, 20), (9, 77), (4, 5))])
@pytest.mark.parametrize('classes', [2, 150])
def test_labels(device, classes, coarse, length, size):
    logits = torch.randn(1, classes, *coarse, generator=torch.Generator().manual_seed(0)).to(device) - 9
    logits[:, -1] = logits[:, 0]  # The first of equals wins.
    expected = F.interpolate(F.interpolate(logits, length, mode='bilinear'), size, mode='bilinear')[0].argmax(0)
    axes = [resize_rows(resize_matrix(a, b, device=device), c) for a, b, c in zip(coarse, length, size, strict=True)]
    assert torch.equal(label_image(logits[0].permute(1, 2, 0), *map(taps_of, axes)), expected.int())


@pytest.mark.parametrize(('side', 'bias'), [(3, False), (1, True)])
@torch.no_grad()
def test_folding(device, side, bias):
    block = randomise(torch.nn.Sequential(torch.nn.Conv2d(300, 5, side, bias=bias), torch.nn.BatchNorm2d(5)))
    conv, norm = block.to(device).eval()
    maps = torch.randn(1, 300, 4, 5, device=device)
    assert_near(F.conv2d(maps, *fold(conv.weight, conv.bias, norm, torch.float32)), block(maps))
