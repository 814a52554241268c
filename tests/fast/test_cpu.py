"""Each fast operation against the plain PyTorch that it stands for, in values and gradients."""

import pytest
import torch
import torchvision
from torch.nn import functional as F

from swin_dense.fast import logits, resample
from swin_dense.fast.conv import convolve, convolve_pyramid
from swin_dense.fast.cpu import winograd
from swin_dense.fast.cpu.linear import linear
from swin_dense.fast.cpu.roi_align import roi_align
from tests.helpers import assert_near, assert_same_function


@pytest.fixture(autouse=True)
def seeded_and_in_small_pieces(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(winograd, '_CHUNK_BYTES', 32000)
    monkeypatch.setattr(winograd, '_CHUNK_PIXELS', 1)
    monkeypatch.setitem(resample._TILE_VALUES, 'cpu', 900)


def random(*shapes):
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


@pytest.mark.parametrize(('rows', 'inputs', 'outputs'), [((3,), 5, 7), ((2, 300), 96, 200), ((700,), 200, 48)])
@pytest.mark.parametrize('wide', [False, True])
def test_linear(monkeypatch, wide, rows, inputs, outputs):
    monkeypatch.setattr('swin_dense.fast.cpu.linear.has_wide_vectors', lambda: wide)
    x, weight, bias, gain = tensors = random((*rows, inputs), (outputs, inputs), (outputs,), (inputs,))
    assert_same_function(
        lambda: linear(x, weight, bias, lambda x, gain: F.gelu(x) * gain, gain),
        lambda: F.linear(F.gelu(x) * gain, weight, bias),
        tensors,
    )


@pytest.mark.parametrize('relu', [False, True])
@pytest.mark.parametrize('shape', [(1, 1, 1), (23, 7, 7), (3, 14, 14), (2, 37, 22), (1, 3, 130), (1, 61, 2)])
def test_winograd(shape, relu):
    maps, weight, bias = tensors = random((shape[0], 8, *shape[1:]), (20, 8, 3, 3), (20,))
    activation = F.relu if relu else torch.clone
    assert_same_function(
        lambda: activation(winograd.winograd(maps.permute(0, 2, 3, 1), weight, bias).permute(0, 3, 1, 2)),
        lambda: activation(F.conv2d(maps, weight, bias, padding=1)),
        tensors,
        tolerance=1e-5,
    )


def test_convolution_of_no_rois():
    assert convolve(torch.zeros(0, 64, 7, 7), torch.zeros(64, 64, 3, 3)).shape == (0, 64, 7, 7)


@pytest.mark.parametrize('align_corners', [False, True])
@pytest.mark.parametrize('sizes', [[(17, 26), (9, 13), (5, 7), (3, 4)], [(1, 2), (1, 1)]])
def test_convolve_pyramid(sizes, align_corners):
    *levels, weight, bias = tensors = random(*[(2, 6, *size) for size in sizes], (5, 6 * len(sizes), 3, 3), (5,))

    def plain():
        resized = [F.interpolate(level, sizes[0], mode='bilinear', align_corners=align_corners) for level in levels]
        return F.conv2d(torch.cat(resized, 1), weight, bias, padding=1)

    assert_same_function(lambda: convolve_pyramid(levels, weight, bias, align_corners), plain, tensors)


@pytest.mark.parametrize(('sampling_ratio', 'merge'), [(0, 1), (2, 1), (0, 2)])
def test_roi_align(sampling_ratio, merge):
    pyramid, scales = random((2, 5, 40, 53), (2, 5, 20, 27)), [1 / 4, 1 / 8]
    corners = torch.rand(400, 2) * 260 - 30  # some lie partly or wholly outside
    boxes = torch.cat([corners, corners + torch.rand(400, 2) ** 3 * 200], 1)
    boxes[0, 2:] = boxes[0, :2]
    rois, levels = torch.cat([torch.randint(2, (400, 1)), boxes], 1), (torch.rand(400) < 0.1).long()

    def plain():
        size = (7 * merge, 6 * merge)
        first, second = (
            torchvision.ops.roi_align(maps, rois, size, scale, sampling_ratio, aligned=True)
            for maps, scale in zip(pyramid, scales, strict=True)
        )
        return F.avg_pool2d(torch.where(levels[:, None, None, None] == 0, first, second), merge)

    assert_same_function(
        lambda: roi_align(pyramid, scales, rois, levels, (7, 6), sampling_ratio, merge), plain, pyramid
    )


def coarse(grid, size):
    return logits.CoarseLogits(grid, *map(resample.resize_matrix, grid.shape[:2], size))


def resized(grid, size):
    return F.interpolate(grid.permute(2, 0, 1)[None], size, mode='bilinear')


@pytest.mark.parametrize('size', [(45, 31), (4, 3)])
def test_label_map_averages_the_probabilities_of_views(size):
    grids = [torch.randn(12, 8, 9), torch.randn(5, 7, 9)]
    expected = sum(resized(grid, size).softmax(1) for grid in grids).argmax(1)[0]
    assert torch.equal(logits.label_map([coarse(grid, size) for grid in grids]).long(), expected)


def test_cross_entropy():
    (grid,), labels = random((12, 8, 9)), torch.randint(9, (45, 31))
    labels[torch.rand(45, 31) < 0.3] = 255
    assert_same_function(
        lambda: logits.summed_cross_entropy(coarse(grid, (45, 31)), labels, 255)[0],
        lambda: F.cross_entropy(resized(grid, (45, 31)), labels[None], ignore_index=255, reduction='sum'),
        [grid],
    )
    correct = logits.summed_cross_entropy(coarse(grid, (45, 31)), labels, 255)[1]
    assert_near(correct, (resized(grid, (45, 31)).argmax(1) == labels).sum(), 0)
