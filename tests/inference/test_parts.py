"""The restated operators and the decoding, against PyTorch's, torchvision's and mmcv's own."""

import tracemalloc

import mmcv
import numpy as np
import pytest
import torch
import torchvision
from torch.nn import functional as F

from swin_dense.data.bands import Reader
from swin_dense.inference.export import decode
from swin_dense.inference.export.description import Resize
from swin_dense.inference.export.graph import Graph
from swin_dense.inference.export.operators import pool_pyramid, suppress
from swin_dense.inference.export.sessions import RUNTIMES, open_session
from swin_dense.inference.export.write import probe_images, record

BINS = [1, 2, 3, (6, 4)]


class Operators(torch.nn.Module):
    """All in one graph, since each recording takes seconds."""

    def forward(self, images, rois, levels, boxes, scores):
        maps = images.float().permute(0, 3, 1, 2)
        pooled = [pool_pyramid([maps, -maps, maps], rois, levels, [0.25, 0.2, 1.0], (7, 5), ratio) for ratio in (0, 2)]
        return *pooled, suppress(boxes, scores, 0.3, 300), *(F.adaptive_avg_pool2d(maps, bins) for bins in BINS)


@pytest.fixture(scope='module')
def given():
    generator = torch.Generator().manual_seed(1)
    rois, levels = (
        F.pad(random_boxes(200), (1, 0)),
        torch.randint(2, (200,), generator=generator),
    )  # None is on the third.
    scores = torch.rand(3, 300, generator=generator)
    return dict(rois=rois, levels=levels, boxes=random_boxes(3, 300), scores=torch.where(scores > 0.2, scores, -1))


@pytest.fixture(scope='module')
def content(given):
    outputs = {name: {} for name in ['samples0', 'samples2', 'kept', *(f'bins{bins}' for bins in BINS)]}
    return record(Graph(Operators(), outputs, None, None, False, given), Reader()).SerializeToString()


@pytest.fixture(params=RUNTIMES)
def run(request, content, given):
    session, inputs = open_session(content, request.param), {name: x.numpy() for name, x in given.items()}

    def call(height, width):
        images = probe_images(1, height, width)
        return torch.from_numpy(images).float().permute(0, 3, 1, 2), session(images=images, **inputs)

    return call


def random_boxes(*shape):
    """Some are tiny, some reach past a 100x130 image, and some have no width or height."""
    generator = torch.Generator().manual_seed(0)
    corners, sides = torch.rand(2, *shape, 2, generator=generator)
    sides = 150 * sides**2 * (torch.rand(*shape, 2, generator=generator) > 0.1)
    return torch.cat([100 * corners, 100 * corners + sides], -1)


def test_roi_align(run, given):
    maps, found = run(25, 33)
    for ratio in (0, 2):
        first, second = (torchvision.ops.roi_align(maps, given['rois'], (7, 5), x, ratio, True) for x in (0.25, 0.2))
        expected = torch.where(given['levels'].view(-1, 1, 1, 1) == 0, first, -second)
        np.testing.assert_allclose(found[f'samples{ratio}'], expected, atol=0.01)


def test_nms_keeps_the_boxes_of_each_group_apart(run, given):
    for boxes, scores, found in zip(given['boxes'], given['scores'], run(4, 4)[1]['kept'], strict=True):
        kept = torchvision.ops.nms(boxes, scores, 0.3)
        assert torch.equal(torch.from_numpy(found), torch.full_like(scores, -1).index_copy(0, kept, scores[kept]))


def test_adaptive_pooling(run):
    for height in range(1, 20):
        maps, found = run(height, 23 - height)
        for bins in BINS:
            np.testing.assert_allclose(found[f'bins{bins}'], F.adaptive_avg_pool2d(maps, bins), rtol=1e-5)


def test_resize_rule_is_mmcvs():
    for height, width in np.random.default_rng(0).integers(20, 5000, (500, 2)).tolist():
        assert Resize(1333, 800).size(height, width) == mmcv.rescale_size((width, height), (1333, 800))[::-1]


@pytest.mark.parametrize('aligned', [False, True])
@pytest.mark.parametrize('size', [(1, 1), (17, 9), (200, 310)])
def test_label_map_resizes_twice(size, aligned):
    logits = resized = torch.randn(1, 300, 9, 13, generator=torch.Generator().manual_seed(0))
    for target in ((35, 50), size):
        resized = F.interpolate(resized, target, mode='bilinear', align_corners=aligned)
    labels = decode.label_map(logits[0].numpy(), (35, 50), size, aligned)
    assert np.mean(labels == resized[0].argmax(0).numpy()) > 0.9999


def test_label_map_never_holds_full_size_logits():
    logits = np.random.default_rng(0).random((150, 32, 48), np.float32)
    tracemalloc.start()
    decode.label_map(logits, (128, 192), (1000, 1500), False)  # 900 MB at full size
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 30e6
