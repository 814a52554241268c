"""Each operator, called as mmcv calls it, against its definition written as loops."""

from itertools import product

import pytest
import torch
import torch.nn.functional as F
import torchvision
from mmcv import ops
from mmcv.ops.multi_scale_deform_attn import MultiScaleDeformableAttnFunction, multi_scale_deformable_attn_pytorch

from tests.compat.test_operators import ROIS, assert_same_with_gradients, random, seed  # noqa: F401


def test_deformable_attention_on_the_path_that_cuda_takes():
    sizes, starts = torch.tensor([[5, 7], [3, 4]]), torch.tensor([0, 35])
    inputs = values, places, weights = random(2, 47, 3, 4), random(2, 6, 3, 2, 5, 2), random(2, 6, 3, 2, 5)
    actual = MultiScaleDeformableAttnFunction.apply(values, sizes, starts, 0.5 + places / 3, weights, 64)
    expected = multi_scale_deformable_attn_pytorch(values, sizes, 0.5 + places / 3, weights)
    assert_same_with_gradients(actual, expected, inputs)
    narrow = MultiScaleDeformableAttnFunction.apply(values.bfloat16(), sizes, starts, places, weights, 64)
    assert narrow.dtype == torch.bfloat16 and torch.autograd.grad(narrow.sum(), places)[0].any()


@pytest.mark.parametrize('samples', [0, 2])
def test_deformable_roi_pooling_is_roi_align_of_each_moved_bin(samples):
    features, offsets, rois = random(2, 3, 9, 11), random(3, 2, 2, 3), ROIS.double()
    bins = []
    for row, column in product(range(2), range(3)):
        moved = rois + F.pad((0.3 * offsets[:, :, row, column] * (rois[:, 3:] - rois[:, 1:3])).repeat(1, 2), (1, 0))
        bins.append(torchvision.ops.roi_align(features, moved.detach(), (2, 3), 0.5, samples, True)[..., row, column])

    def pool(offsets, rois=rois):
        return ops.deform_roi_pool(features, rois, offsets, (2, 3), 0.5, samples, 0.3)

    assert_same_with_gradients(pool(offsets), torch.stack(bins, 2).unflatten(2, (2, 3)), [features])
    assert torch.autograd.gradcheck(pool, offsets, fast_mode=True)
    assert_same_with_gradients(
        pool(None), torchvision.ops.roi_align(features, rois, (2, 3), 0.5, samples, True), features
    )
    assert not torch.autograd.grad(pool(None, rois[:0]).sum(), features)[0].any()


def test_carafe():
    features, kernels = random(2, 4, 3, 2), random(2, 2 * 9, 6, 4)
    padded, expected = F.pad(features, [1] * 4), torch.zeros(2, 4, 6, 4, dtype=torch.float64)
    for channel, y, x in product(range(4), range(6), range(4)):
        around = padded[:, channel, y // 2 : y // 2 + 3, x // 2 : x // 2 + 3].flatten(1)
        expected[:, channel, y, x] = (around * kernels[:, channel // 2 * 9 :, y, x][:, :9]).sum(1)
    assert_same_with_gradients(ops.carafe(features, kernels, 3, 2, 2), expected, [features, kernels])


@pytest.mark.parametrize('kind', ['collect', 'distribute'])
def test_psa_mask(kind):
    weights, expected = random(2, 3 * 4, 3, 5), torch.zeros(2, 3, 5, 3, 5, dtype=torch.float64)
    for y, x, row, column in product(range(3), range(5), range(3), range(4)):
        covered = y + row - 1, x + column - 1
        if covered[0] in range(3) and covered[1] in range(5):
            place = (*covered, y, x) if kind == 'collect' else (y, x, *covered)
            expected[:, *place] = weights[:, row * 4 + column, y, x]
    assert_same_with_gradients(ops.PSAMask(kind, (3, 4))(weights), expected.flatten(1, 2), [weights])


def test_masked_convolution():
    layer, features, mask = ops.MaskedConv2d(3, 4, (3, 5), padding=(1, 2)), torch.randn(1, 3, 6, 7), torch.rand(1, 6, 7)
    torch.testing.assert_close(layer(features, mask > 0.5), layer(features) * (mask > 0.5))


def test_nms_match_groups_boxes_under_those_that_nms_keeps():
    corners, scores = torch.rand(60, 2) * 20, torch.rand(60)
    boxes = torch.cat([corners, corners + 10], dim=1)
    groups = ops.nms_match(torch.cat([boxes, scores[:, None]], dim=1), 0.4)
    assert [group[0] for group in groups] == torchvision.ops.nms(boxes, scores, 0.4).tolist()
    assert sorted(torch.cat(groups).tolist()) == list(range(60))
    assert all(torchvision.ops.box_iou(boxes[group[:1]], boxes[group]).min() >= 0.4 for group in groups)


def test_deformable_convolution_reads_the_start_of_larger_offsets():
    features, weight, offsets, mask = random(2, 3, 4, 5), random(4, 3, 3, 3), random(2, 18, 8, 10), random(2, 9, 8, 10)
    read = [values.flatten(1)[:, : values.shape[1] * 20].view(2, -1, 4, 5) for values in (offsets, mask)]
    actual = ops.modulated_deform_conv2d(features, offsets, mask, weight, None, 1, 1)
    expected = torchvision.ops.deform_conv2d(features, read[0], weight, padding=1, mask=read[1])
    assert_same_with_gradients(actual, expected, [features, weight, offsets, mask])


def test_offsets_that_diverged_do_not_crash_the_process():
    offsets = torch.full((1, 18, 8, 8), torch.nan, requires_grad=True)
    output = ops.deform_conv2d(torch.randn(1, 4, 8, 8), offsets, torch.randn(4, 4, 3, 3), 1, 1)
    assert output.shape == (1, 4, 8, 8) and torch.autograd.grad(output.sum(), offsets)
