"""What is installed, and whether it works."""

import os
import platform
from collections.abc import Callable
from importlib import import_module
from importlib.metadata import PackageNotFoundError, version

import torch

from swin_dense import __version__
from swin_dense.compat.operators import is_compiled_mmcv
from swin_dense.engine.devices import choose_device
from swin_dense.errors import UserError
from swin_dense.fast.choose import SWITCH, card_on_trial, choose
from swin_dense.fast.conv import convolve
from swin_dense.fast.trial import machine
from swin_dense.swin.model import SwinTransformer

_PACKAGES = (
    'torch',
    'torchvision',
    'mmengine',
    'mmengine-lite',
    'triton',
    'mmcv',
    'mmcv-lite',
    'mmdet',
    'mmsegmentation',
    'hotcoco',
    'onnxruntime',
    'openvino',
)


def examine(device_name: str | None, again: bool = False) -> bool:
    device = choose_device(device_name)
    facts = {'swin_dense': __version__, 'python': platform.python_version()}
    facts |= {name: found for name in _PACKAGES if (found := _version(name))}
    hardware = torch.cuda.get_device_name(device) if device.type == 'cuda' else torch.backends.cpu.get_cpu_capability()
    facts['device'] = f'{device} ({hardware}), {torch.get_num_threads()} threads'
    facts['operators'] = 'compiled mmcv' if is_compiled_mmcv() else "swin_dense's, on torchvision"
    if card := card_on_trial(device):
        card.settle(again)
        facts |= {'driver': f'{card.setup["driver"]}, CUDA {torch.version.cuda}', 'verdicts': str(card.path)}
    elif again:
        raise UserError(f'--again repeats the trial of the GPU kernels, and there is none: {_why_no_trial(device)}.')
    else:
        facts['trial'] = f'none ({_why_no_trial(device)})'
    like = torch.empty(0, device=device)
    facts['attention'] = '{1} ({2})'.format(*SwinTransformer(32, [1], [1], out_indices=[0]).choices(like)[0])
    facts['convolutions'] = '{1} ({2})'.format(*choose('convolutions', like))
    for name, fact in facts.items():
        print(f'{name:16}{fact}')
    if card:
        print(f'\n{"kernel":28}{"verdict":11}time with it and without it')
        print(*(f'{row:28}{outcome:11}{detail}' for row, (outcome, detail) in card.verdicts.items()), '', sep='\n')

    checks = {'backbone': _backbone, 'convolution': _convolution, 'NMS, RoIAlign': _operators}
    return all([_passes(name, check, device) for name, check in checks.items()])


def _why_no_trial(device: torch.device) -> str:
    return machine.card_obstacle(device) or f'{SWITCH}={os.environ.get(SWITCH)} decides'


def _version(name: str) -> str:
    try:
        return version(name)
    except PackageNotFoundError:
        return ''


def _passes(name: str, check: Callable[[torch.device], None], device: torch.device) -> bool:
    torch.manual_seed(0)
    try:
        check(device)
    except Exception as error:  # A broken installation can fail in any way, and the other checks should still run.
        print(f'{name:16}FAILED: {type(error).__name__}: {error}')
        return False
    print(f'{name:16}ok')
    return True


@torch.no_grad()
def _backbone(device: torch.device) -> None:
    plain, fast = (
        SwinTransformer(64, (2, 2), (2, 4), out_indices=[1], attention=way).eval() for way in ('torch', 'auto')
    )
    fast.load_state_dict(plain.state_dict())
    images = torch.randn(1, 3, 90, 130)
    # Loose enough for the TF32 convolutions that GPUs use by default.
    torch.testing.assert_close(fast.to(device)(images.to(device))[0].cpu(), plain(images)[0], rtol=0, atol=1e-2)


def _convolution(device: torch.device) -> None:
    maps, weight = torch.randn(1, 64, 61, 63), torch.randn(64, 64, 3, 3) / 24
    torch.testing.assert_close(convolve(maps, weight), torch.conv2d(maps, weight, padding=1), rtol=0, atol=1e-4)


def _operators(device: torch.device) -> None:
    ops = import_module('mmcv.ops')
    boxes = torch.tensor([[1.0, 1, 5, 5], [1, 1, 5, 4], [6, 6, 8, 8]], device=device)
    torch.testing.assert_close(ops.nms(boxes, boxes.new_tensor([0.9, 0.8, 0.7]), 0.5)[1].cpu(), torch.tensor([0, 2]))
    # Over a ramp, a box averages to the value at its middle.
    ramp = torch.arange(10.0, device=device).repeat(1, 1, 10, 1)
    pooled = ops.roi_align(ramp, torch.nn.functional.pad(boxes, (1, 0)), 1)
    torch.testing.assert_close(pooled.flatten().cpu(), torch.tensor([2.5, 2.5, 6.5]))
