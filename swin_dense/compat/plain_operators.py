"""The operators behind `mmcv._ext` that torchvision lacks. Autograd supplies their gradients."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.ops import box_iou

from swin_dense.compat.operators import widen
from swin_dense.ops.deformable import deformable_attention, deformable_roi_pool
from swin_dense.ops.neighbours import carafe, psa_mask


def _differentiate(function: Callable, inputs: Sequence[Tensor], grad_output: Tensor, *gradients: Tensor) -> None:
    leaves = [tensor.detach().requires_grad_() for tensor in widen(*inputs)]
    with torch.enable_grad():
        output = function(*leaves)
    if output.requires_grad:
        found = torch.autograd.grad(output, leaves, grad_output.to(output.dtype), materialize_grads=True)
        for target, gradient in zip(gradients, found, strict=True):
            target.copy_(gradient)


def _attend(sizes: Tensor, *tensors: Tensor) -> Tensor:
    values, places, weights = widen(*tensors)
    return deformable_attention(values, sizes.tolist(), places, weights)


def ms_deform_attn_forward(values: Tensor, sizes: Tensor, _starts: Tensor, *sampling: Tensor, **_: int) -> Tensor:
    return _attend(sizes, values, *sampling).to(values.dtype)


def ms_deform_attn_backward(values: Tensor, sizes: Tensor, _starts: Tensor, *tensors: Tensor, **_: int) -> None:
    _differentiate(partial(_attend, sizes), [values, *tensors[:2]], *tensors[2:])


def _pool(rois: Tensor, options: dict[str, Any], features: Tensor, offsets: Tensor) -> Tensor:
    features, rois, offsets = widen(features, rois, offsets)
    if not offsets.numel():
        offsets = rois.new_zeros(len(rois), 2, options['pooled_height'], options['pooled_width'])
    sampling = options['spatial_scale'], options['sampling_ratio']
    return deformable_roi_pool(features, rois, options['gamma'] * offsets, *sampling)


def deform_roi_pool_forward(features: Tensor, rois: Tensor, offsets: Tensor, output: Tensor, **options: Any) -> None:
    output.copy_(_pool(rois, options, features, offsets))


def deform_roi_pool_backward(*tensors: Tensor, **options: Any) -> None:
    grad_output, features, rois, offsets, *gradients = tensors
    _differentiate(partial(_pool, rois, options), [features, offsets], grad_output, *gradients)


def carafe_forward(features: Tensor, kernels: Tensor, kept: Tensor, *rest: Tensor, kernel_size: int, **_: int) -> None:
    kept.copy_(features)  # The backward pass is given this buffer in their place.
    rest[-1].copy_(carafe(features, kernels, kernel_size))


def carafe_backward(grad_output: Tensor, *tensors: Tensor, kernel_size: int, **_: int) -> None:
    _differentiate(partial(carafe, side=kernel_size), tensors[:2], grad_output, *tensors[-2:])


def psamask_forward(weights: Tensor, output: Tensor, psa_type: int, h_mask: int, w_mask: int, **_: int) -> None:
    output.copy_(psa_mask(weights, h_mask, w_mask, bool(psa_type)))


def psamask_backward(grad_output: Tensor, gradient: Tensor, psa_type: int, h_mask: int, w_mask: int, **_: int) -> None:
    # The operator is linear, so any input of the right shape serves.
    place = partial(psa_mask, rows=h_mask, columns=w_mask, distribute=bool(psa_type))
    _differentiate(place, [gradient], grad_output, gradient)


def masked_im2col_forward(features: Tensor, ys: Tensor, xs: Tensor, patches: Tensor, **sizes: int) -> None:
    padded = F.pad(features[0], [sizes['pad_w']] * 2 + [sizes['pad_h']] * 2)
    windows = padded.unfold(1, sizes['kernel_h'], 1).unfold(2, sizes['kernel_w'], 1)
    patches.copy_(windows[:, ys, xs].permute(0, 2, 3, 1).flatten(0, 2))


def masked_col2im_forward(values: Tensor, ys: Tensor, xs: Tensor, output: Tensor, **_: int) -> None:
    output[0][:, ys, xs] = values.to(output.dtype)


def nms_match(detections: Tensor, iou_threshold: float) -> list[list[int]]:
    """Each box that NMS keeps, followed by those that it suppresses."""
    (detections,) = widen(detections)
    left, groups = detections[:, 4].argsort(descending=True), []
    while len(left):
        near = box_iou(detections[left[:1], :4], detections[left, :4])[0] >= iou_threshold
        near[0] = True
        groups.append(left[near].tolist())
        left = left[~near]
    return groups
