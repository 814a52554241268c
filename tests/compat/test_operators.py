import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
import torchvision
from mmcv import ops

from swin_dense.errors import UserError

ROIS = torch.tensor([[0, 1.5, 2.0, 17.0, 13.5], [1, -3.0, 4.0, 30.0, 9.0], [1, 5.0, 5.0, 5.5, 6.0]])


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def random(*shape):
    return torch.randn(*shape, dtype=torch.float64, requires_grad=True)


def assert_same_with_gradients(actual, expected, inputs):
    torch.testing.assert_close(actual, expected)
    upstream = torch.randn_like(actual)
    torch.testing.assert_close(*(torch.autograd.grad(output, inputs, upstream) for output in (actual, expected)))


def test_mmdet_imports_without_naming_swin_dense(tmp_path):
    code = 'import mmdet.apis, mmcv._ext as ext; print(ext.nms.__module__)'
    done = subprocess.run([sys.executable, '-c', code], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.strip() == 'swin_dense.compat.operators', done.stderr


@pytest.mark.parametrize('dtype', [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(('offset', 'expected'), [(0, [1, 0, 2]), (1, [1, 2])])
def test_nms(dtype, offset, expected):
    # The first two boxes have an IoU of 1/3, or of 1/2 when the last column counts.
    boxes = torch.tensor([[0, 0, 2, 2], [1, 0, 3, 2], [9, 9, 12, 12]], dtype=dtype)
    assert ops.nms(boxes, torch.tensor([0.5, 0.9, 0.1], dtype=dtype), 0.4, offset)[1].tolist() == expected


@pytest.mark.parametrize(('sampling_ratio', 'aligned'), [(0, True), (2, False)])
@pytest.mark.parametrize('count', [0, 3])
def test_roi_align(sampling_ratio, aligned, count):
    features, rois = random(2, 3, 9, 11), ROIS[:count].double()
    actual = ops.RoIAlign((3, 4), 0.5, sampling_ratio, aligned=aligned)(features, rois)
    expected = torchvision.ops.roi_align(features, rois, (3, 4), 0.5, sampling_ratio, aligned)
    assert_same_with_gradients(actual, expected, [features])


def test_roi_align_keeps_the_precision_of_boxes_on_bfloat16_features():
    features = torch.randn(1, 2, 4, 600).bfloat16().requires_grad_()
    rois = torch.tensor([[0, 513.3, 0, 518.9, 3]])
    actual = ops.RoIAlign(3)(features, rois)
    expected = torchvision.ops.roi_align(features.float(), rois, 3, aligned=True).bfloat16()
    assert_same_with_gradients(actual, expected, [features])


@pytest.mark.parametrize(('gamma', 'alpha'), [(2.0, 0.25), (1.5, 0.6), (0.0, 0.5)])
def test_focal_loss(gamma, alpha):
    logits, labels = random(40, 4), torch.randint(5, (40,))
    actual = ops.sigmoid_focal_loss(logits, labels, gamma, alpha, None, 'none')
    expected = torchvision.ops.sigmoid_focal_loss(logits, F.one_hot(labels, 5)[:, :4].double(), alpha, gamma)
    assert_same_with_gradients(actual, expected, [logits])


def test_focal_loss_stays_finite_on_confident_half_precision_logits():
    logits = torch.tensor([[200.0, -200.0], [-200.0, 200.0]], dtype=torch.float16, requires_grad=True)
    loss = ops.sigmoid_focal_loss(logits, torch.tensor([0, 0]), 2.0, 0.25, None, 'sum')
    loss.backward()
    assert loss == 200 and logits.grad.tolist() == [[0, 0], [-0.25, 0.75]]


@pytest.mark.parametrize(('modulated', 'biased'), [(False, False), (True, False), (True, True)])
def test_deformable_convolution(modulated, biased):
    features, weight, offset = random(2, 4, 9, 8), random(6, 2, 3, 2), random(2, 24, 5, 10)
    mask, bias = random(2, 12, 5, 10) if modulated else None, random(6) if biased else None
    geometry = (2, 1), (1, 2), (1, 2)
    if modulated:
        actual = ops.modulated_deform_conv2d(features, offset, mask, weight, bias, *geometry, 2, 2)
    else:
        actual = ops.deform_conv2d(features, offset, weight, *geometry, 2, 2)
    expected = torchvision.ops.deform_conv2d(features, offset, weight, bias, *geometry, mask)
    assert_same_with_gradients(actual, expected, [x for x in (features, weight, offset, mask, bias) if x is not None])


@pytest.mark.parametrize(('layer', 'gain'), [(ops.DeformConv2dPack, 1), (ops.ModulatedDeformConv2dPack, 0.5)])
def test_new_deformable_layers_are_plain_convolutions(layer, gain):
    module, features = layer(3, 5, 3, padding=1, bias=False), torch.randn(2, 3, 6, 7)
    torch.testing.assert_close(module(features), gain * F.conv2d(features, module.weight, padding=1))


@pytest.mark.parametrize(
    ('call', 'named'),
    [
        (lambda: ops.RoIAlign(2, pool_mode='max')(torch.zeros(2, 1, 8, 8), ROIS), 'pool_mode'),
        (lambda: ops.RoIPool(2)(torch.zeros(2, 1, 8, 8), ROIS), 'roi_pool_forward'),
        (lambda: ops.SigmoidFocalLoss(2, 0.25, torch.ones(2))(torch.zeros(1, 2), torch.tensor([0])), 'class weights'),
    ],
)
def test_the_rest_is_refused_by_name(call, named):
    with pytest.raises(UserError, match=named):
        call()
