"""The operators behind `mmcv._ext`, on torchvision, with the argument lists of mmcv's compiled ones.

mmcv allocates the results and passes them in. Its scratch buffers, and sizes that the tensors already state, are
ignored. 16-bit input is computed in float32.
"""

from importlib import import_module
from math import prod
from typing import Any

import torch
import torch.nn.functional as F
import torchvision
from torch import Tensor

from swin_dense.errors import UserError
from swin_dense.ops.soft_nms import METHODS, soft_nms

_AVERAGE_POOLING = 1
_VERSION_1_OPTIONS = ('dH', 'dW', 'padH', 'padW', 'dilationH', 'dilationW', 'group', 'deformable_group')
_VERSION_2_OPTIONS = ('stride_h', 'stride_w', 'pad_h', 'pad_w', 'dilation_h', 'dilation_w', 'group', 'deformable_group')


def widen(*tensors: Tensor) -> list[Tensor]:
    """Cast all to the first one's type, or to float32 if that is wider."""
    dtype = torch.promote_types(tensors[0].dtype, torch.float32)
    return [tensor.to(dtype) for tensor in tensors]


def _exclusive(boxes: Tensor, offset: int) -> Tensor:
    """With `offset=1`, mmcv counts a box's last row and column as inside it."""
    return boxes + boxes.new_tensor([0, 0, offset, offset]) if offset else boxes


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float, offset: int) -> Tensor:
    boxes, scores = widen(boxes, scores)
    return torchvision.ops.nms(_exclusive(boxes, offset), scores, iou_threshold)


def softnms(boxes: Tensor, scores: Tensor, dets: Tensor, method: int, offset: int, **options: float) -> Tensor:
    boxes, scores = widen(boxes, scores)
    keep, scores = soft_nms(_exclusive(boxes, offset), scores, method=METHODS[method], **options)
    dets[: len(keep)] = torch.cat([boxes[keep], scores[:, None]], dim=1)
    return keep


def roi_align_forward(features: Tensor, rois: Tensor, output: Tensor, *_: Tensor, **options: Any) -> None:
    if options['pool_mode'] != _AVERAGE_POOLING:
        raise UserError("RoIAlign with pool_mode='max' needs a compiled mmcv. Use pool_mode='avg'.")
    scale, sampling = options['spatial_scale'], (options['sampling_ratio'], options['aligned'])
    output.copy_(torch.ops.torchvision.roi_align(*widen(features, rois), scale, *output.shape[2:], *sampling))


def roi_align_backward(
    grad_output: Tensor, rois: Tensor, _argmax_y: Tensor, _argmax_x: Tensor, grad_input: Tensor, **options: Any
) -> None:
    scale, sampling = options['spatial_scale'], (options['sampling_ratio'], options['aligned'])
    sizes = (*grad_output.shape[2:], *grad_input.shape)
    grad_input.copy_(torch.ops.torchvision._roi_align_backward(*widen(grad_output, rois), scale, *sizes, *sampling))


def _focal_terms(logits: Tensor, labels: Tensor, weight: Tensor, alpha: float) -> tuple[Tensor, Tensor, Tensor]:
    """Return each (N, C) entry's logit in favour of the truth, its sign and its alpha. Label C is the background."""
    if weight.numel():
        raise UserError('Sigmoid focal loss with class weights needs a compiled mmcv. Weight its output instead.')
    (logits,) = widen(logits)
    positive = (labels[:, None] == torch.arange(logits.shape[1], device=logits.device)).to(logits.dtype)
    sign = 2 * positive - 1
    return logits * sign, sign, 1 - alpha + positive * (2 * alpha - 1)


def sigmoid_focal_loss_forward(
    logits: Tensor, labels: Tensor, weight: Tensor, output: Tensor, gamma: float, alpha: float
) -> None:
    margin, _, balance = _focal_terms(logits, labels, weight, alpha)
    output.copy_(-balance * torch.sigmoid(-margin) ** gamma * F.logsigmoid(margin))


def sigmoid_focal_loss_backward(
    logits: Tensor, labels: Tensor, weight: Tensor, grad_input: Tensor, gamma: float, alpha: float
) -> None:
    margin, sign, balance = _focal_terms(logits, labels, weight, alpha)
    wrong = torch.sigmoid(-margin)
    grad_input.copy_(sign * balance * wrong**gamma * (gamma * margin.sigmoid() * F.logsigmoid(margin) - wrong))


def _deform_arguments(
    features: Tensor, weight: Tensor, offset: Tensor, mask: Tensor | None, bias: Tensor | None, options: dict[str, Any]
) -> list[Any]:
    """The arguments of torchvision's operator. Version 1 is the one without a mask."""
    names = _VERSION_1_OPTIONS if mask is None else _VERSION_2_OPTIONS
    tensors = widen(
        features,
        weight,
        offset.nan_to_num(),  # At NaN, torchvision reads outside its memory, so a run that diverges would crash.
        features.new_zeros(len(features), 1) if mask is None else mask,
        bias if bias is not None and options['with_bias'] else weight.new_zeros(len(weight)),
    )
    return [*tensors, *(options[name] for name in names), mask is not None]


def _deform_gradients(grad_output: Tensor, arguments: list[Any]) -> tuple[Tensor, ...]:
    """Return the gradients of the features, weight, offset, mask and bias."""
    return torch.ops.torchvision._deform_conv2d_backward(*widen(grad_output), *arguments)


def deform_conv_forward(
    features: Tensor, weight: Tensor, offset: Tensor, output: Tensor, *_: Tensor, **options: int
) -> None:
    output.copy_(torch.ops.torchvision.deform_conv2d(*_deform_arguments(features, weight, offset, None, None, options)))


def deform_conv_backward_input(*tensors: Tensor, **options: int) -> None:
    features, offset, grad_output, grad_input, grad_offset, weight, _ = tensors
    gradients = _deform_gradients(grad_output, _deform_arguments(features, weight, offset, None, None, options))
    grad_input.copy_(gradients[0])
    grad_offset.copy_(gradients[2])


def deform_conv_backward_parameters(
    features: Tensor, offset: Tensor, grad_output: Tensor, grad_weight: Tensor, *_: Tensor, **options: int
) -> None:
    # mmcv does not pass the weight. Its gradient depends on its shape alone, so `grad_weight` stands in.
    gradients = _deform_gradients(grad_output, _deform_arguments(features, grad_weight, offset, None, None, options))
    grad_weight.copy_(gradients[1] * options['scale'])


def _as_read(values: Tensor, output: Tensor) -> Tensor:
    """mmcv reads the start of each image's offsets as if they had the output's size. DyHead gives it larger ones."""
    shape = (values.shape[1], *output.shape[2:])
    return values.flatten(1)[:, : prod(shape)].unflatten(1, shape)


def modulated_deform_conv_forward(*tensors: Tensor, **options: int) -> None:
    features, weight, bias, _, offset, mask, output, _ = tensors
    offset, mask = _as_read(offset, output), _as_read(mask, output)
    output.copy_(torch.ops.torchvision.deform_conv2d(*_deform_arguments(features, weight, offset, mask, bias, options)))


def modulated_deform_conv_backward(*tensors: Tensor, **options: int) -> None:
    features, weight, bias, _, offset, mask, _ = tensors[:7]
    grad_input, grad_weight, grad_bias, grad_offset, grad_mask, grad_output = tensors[7:]
    offset, mask = _as_read(offset, grad_output), _as_read(mask, grad_output)
    gradients = _deform_gradients(grad_output, _deform_arguments(features, weight, offset, mask, bias, options))
    for target, gradient in zip((grad_input, grad_weight, grad_offset, grad_mask), gradients, strict=False):
        unread = prod(target.shape[1:]) - prod(gradient.shape[1:])
        target.copy_(F.pad(gradient.flatten(1), (0, unread)).view(target.shape))
    if options['with_bias']:
        grad_bias.copy_(gradients[4])


def is_compiled_mmcv() -> bool:
    """Whether mmcv brought its own operators, in which case the ones above are not used."""
    return not str(import_module('mmcv._ext').__file__).endswith('.py')
