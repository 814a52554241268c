"""Keeping boxes, NMS and losses in float32 under autocast. In bf16, coordinates near 1000 are 4 pixels apart."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

# Every head of mmdet and mmseg turns its layers' outputs into losses or predictions in one of these.
_AFTER_THE_LAYERS = ('loss_by_feat', 'predict_by_feat')


def predict_in_float32(model: nn.Module) -> None:
    """The hooks go on whole heads. On the layers inside they would switch the fast paths off."""
    for module in model.modules():
        methods = [name for name in _AFTER_THE_LAYERS if hasattr(module, name)]
        for name in methods:
            # Unlike a closure, a partial follows its module into a deep copy.
            setattr(module, name, partial(_call_without_autocast, module, name))
        # DETR's heads add their reference boxes to the output of such a layer, in place.
        if methods or (isinstance(module, nn.Linear) and module.out_features == 4):
            module.register_forward_hook(_widen_output)
        elif hasattr(module, 'roi_layers') and not hasattr(module, 'keeps_boxes_exact'):
            # mmdet's extractors round the boxes to the type of the features.
            module.register_forward_pre_hook(_widen_inputs)


def _call_without_autocast(head: nn.Module, name: str, *arguments: Any, **options: Any) -> Any:
    method, device = getattr(type(head), name), next(head.parameters(), torch.empty(0)).device.type
    if not torch.is_autocast_enabled(device):
        return method(head, *arguments, **options)
    with torch.autocast(device, enabled=False):
        return method(head, *_widen(arguments), **_widen(options))


def _widen_output(module: nn.Module, inputs: tuple, output: Any) -> Any:
    return _widen(output)


def _widen_inputs(module: nn.Module, inputs: tuple) -> tuple:
    return _widen(inputs)


def _widen(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_widen, value))
    if type(value) is dict:
        return {key: _widen(item) for key, item in value.items()}
    return value.float() if isinstance(value, Tensor) and value.dtype in (torch.bfloat16, torch.float16) else value
