"""The restated operators and the decoding, against PyTorch's, torchvision's and mmcv's own."""

import tracemalloc

import mmcv
import numpy as np
import pytest
import torch
import torchvision
from torch.nn import functional as F

from swin_dense.inference.export import decode
from swin_dense.inference.export.description import Description, Resize
from swin_dense.inference.export.graph import Graph
from swin_dense.inference.export.operators import AdaptivePool, RoiAlign, suppress
from swin_dense.inference.export.runtime import Session
from swin_dense.inference.export.write import probe_images, trace


def through_onnx(function, outputs, images, **inputs):
    class Wrapper(torch.nn.Module):
        def forward(self, *arguments):
            return function(*arguments)

    graph = Graph(Wrapper(), {name: {0: 'count'} for name in outputs}, None, extra_inputs=inputs)
    session = Session(trace(graph, Description(swin_dense_format=1, task='backbone')))
    return session(images=images, **{name: tensor.numpy() for name, tensor in inputs.items()})


def random_boxes(*shape):
    """Some are tiny, some reach past a 100x130 image, and some have no width or height."""
    generator = torch.Generator().manual_seed(0)
    corners, sides = torch.rand(2, *shape, 2, generator=generator)
    sides = 150 * sides**2 * (torch.rand(*shape, 2, generator=generator) > 0.1)
    return torch.cat([100 * corners, 100 * corners + sides], -1)


@pytest.mark.parametrize('ratio', [0, 2])
def test_roi_align(ratio):
    images, boxes = probe_images(1, 25, 33), random_boxes(200)

    def pool(images, boxes):
        maps = images.float().permute(0, 3, 1, 2)
        return RoiAlign.apply(maps, boxes, torch.zeros(len(boxes), dtype=torch.long), (7, 7), 0.25, ratio)

    maps = torch.from_numpy(images).float().permute(0, 3, 1, 2)
    expected = torchvision.ops.roi_align(maps, [boxes], 7, 0.25, ratio, aligned=True)
    np.testing.assert_allclose(through_onnx(pool, ['bins'], images, boxes=boxes)['bins'], expected, atol=0.01)


def test_nms_keeps_the_boxes_of_each_group_apart():
    boxes, scores = random_boxes(3, 300), torch.rand(3, 300, generator=torch.Generator().manual_seed(1))

    def select(images, boxes, scores):
        return *suppress(boxes, scores, -1, 0.3, torch.tensor([0.2])), images + 1

    found = through_onnx(select, ['groups', 'kept', 'unused'], probe_images(1, 4, 4), boxes=boxes, scores=scores)
    for group in range(3):
        kept = torchvision.ops.nms(boxes[group], scores[group], 0.3)
        assert found['kept'][found['groups'] == group].tolist() == kept[scores[group, kept] > 0.2].tolist()


@pytest.mark.parametrize('bins', [1, 2, 3, 6])
def test_adaptive_pooling(bins):
    for height in range(1, 20):
        maps = torch.randn(2, 3, height, 23 - height, generator=torch.Generator().manual_seed(height))
        torch.testing.assert_close(AdaptivePool(bins)(maps), F.adaptive_avg_pool2d(maps, bins))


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
