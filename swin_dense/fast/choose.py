"""The one place that decides which path an operation takes, and says why.

The paths are 'plain' (the stock or reference code), 'cpu' (float32 and bfloat16), 'chunked' (any type on a CPU),
'triton' (the GPU kernels), 'accelerator' (any device but a CPU, in PyTorch alone), 'cuda' and 'portable' (any device
and type).
"""

import os
from collections.abc import Callable, Container, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from swin_dense.errors import UserError
from swin_dense.fast.trial import machine
from swin_dense.fast.trial.verdicts import Card, card_of
from swin_dense.ops.modes import HAS_FAST_PATHS, computing_dtype, is_eager

SWITCH = 'SWIN_DENSE_KERNELS'
LARGEST_WINDOW, WIDEST_HEAD = 12, 64

# The fast paths of each operation. The first that can run is taken.
PATHS = {
    'Swin blocks': ('chunked', 'triton', 'accelerator'),
    'linear layers': ('cpu',),
    'prediction layers': ('cpu',),
    'convolutions': ('accelerator', 'cpu'),
    'batch norm folding': ('triton',),
    'RPN layers': ('accelerator', 'cpu'),
    'RPN proposals': ('portable',),
    'RPN loss': ('accelerator',),
    'NMS': ('triton', 'accelerator'),
    'RoIAlign': ('triton', 'accelerator', 'cpu'),
    'semantic RoI pooling': ('portable',),
    'box head training': ('cpu',),
    'box coding': ('triton', 'accelerator'),
    'RoI losses': ('accelerator',),
    'inference function': ('portable',),
    'CUDA graphs': ('cuda',),
    'mask targets': ('accelerator', 'portable'),
    'mask pasting': ('accelerator', 'portable'),
    'pyramid fusion': ('accelerator', 'cpu'),
    'segmentation loss': ('accelerator', 'cpu'),
    'label maps': ('triton', 'portable'),
}


class Choice(NamedTuple):
    operation: str
    path: str
    reason: str

    @property
    def fast(self) -> bool:
        return self.path != 'plain'


def choose(
    operation: str,
    x: Tensor,
    covered: object = True,
    skipped: Iterable[nn.Module] = (),
    kinds: Container[type] | None = None,
    without: str | None = None,
) -> Choice:
    """The path of `operation` for tensors like `x`.

    Args:
        covered: whether the fast paths follow the caller's settings.
        skipped: the modules whose work a fast path does without calling them.
        kinds: the classes that it expects those modules and their children to have.
        without: a path that the caller has ruled out.
    """
    if not is_eager():
        return Choice(operation, 'plain', 'a graph is being recorded' if HAS_FAST_PATHS else _OLD_TORCH)
    if not covered:
        return Choice(operation, 'plain', 'the fast paths do not cover these settings')
    obstacles = []
    for path in PATHS[operation]:
        if path == without:
            continue
        obstacle, reason = _REQUIREMENTS[path]
        if found := (path == 'triton' and _objection(operation, x.device, computing_dtype(x))) or obstacle(x):
            obstacles.append(found)
        elif found := interference(skipped, kinds):
            return Choice(operation, 'plain', found)
        else:
            return Choice(operation, path, reason)
    return Choice(operation, 'plain', '; '.join(obstacles))


def choose_for_swin(
    attention: str, grid: Tensor, skipped: Iterable[nn.Module], kinds: Container[type], window: int, head_width: int
) -> Choice:
    """`choose` for the backbone, whose `attention` may ask for a path, and whose kernels also run when compiled."""
    operation = 'Swin blocks'
    if attention == 'torch':
        return Choice(operation, 'plain', "attention='torch'")
    if attention == 'auto' and (grid.is_cpu or not HAS_FAST_PATHS):
        return choose(operation, grid, skipped=skipped, kinds=kinds)
    reason: str | None
    if not HAS_FAST_PATHS:
        reason = _OLD_TORCH
    # PyTorch 2.11 also claims to be exporting under torch.compile.
    elif torch.jit.is_tracing() or (torch.compiler.is_exporting() and not torch.compiler.is_dynamo_compiling()):
        reason = 'the kernels cannot be exported'
    else:
        dtype = computing_dtype(grid)
        reason = _objection(operation, grid.device, dtype) if attention == 'auto' else None
        reason = reason or interference(skipped, kinds) or attention_obstacle(grid.device, dtype, window, head_width)
    if reason and attention == 'triton':
        raise UserError(f"attention='triton' cannot run: {reason}. Use attention='auto'.")
    if reason and not grid.is_cpu:
        return choose(operation, grid, skipped=skipped, kinds=kinds, without='triton')
    return Choice(operation, 'plain', reason) if reason else Choice(operation, 'triton', _REQUIREMENTS['triton'][1])


def interference(skipped: Iterable[Any], kinds: Container[type] | None) -> str | None:
    """What would be lost by reading these modules' weights instead of calling them: a hook, or an adapter."""
    for layer in skipped:
        if layer is None:
            continue
        # A parametrization changes the class, and some adapters set `forward` on the instance.
        if 'forward' in layer.__dict__ or not (kinds is None or type(layer) in kinds):
            return f'a layer has been replaced or wrapped ({type(layer).__name__})'
        if layer._forward_hooks or layer._forward_pre_hooks or layer._backward_hooks or layer._backward_pre_hooks:
            return f'a layer has a hook ({type(layer).__name__})'
        if layer._modules:
            if reason := interference(layer._modules.values(), kinds):
                return reason
        elif any(_GLOBAL_HOOKS):
            return 'there is a hook on all modules'
    return None


def is_cpu_float32(x: Tensor) -> bool:
    """Whether the arithmetic that is tuned for float32 on a CPU applies to `x`."""
    return x.is_cpu and x.dtype == torch.float32 and is_eager() and not torch.is_autocast_enabled('cpu')


def card_on_trial(device: torch.device) -> Card | None:
    """The verdicts for `device`, unless the switch or the hardware leaves nothing to decide."""
    return None if _switch() or not HAS_FAST_PATHS or machine.card_obstacle(device) else card_of(device)


def is_cpu_tuned(x: Tensor) -> bool:
    """Whether `x` is computed on a CPU in one of the types that its fast paths cover."""
    return x.is_cpu and is_eager() and computing_dtype(x) in (torch.float32, torch.bfloat16)


def attention_obstacle(device: torch.device, dtype: torch.dtype, window_size: int, head_width: int) -> str | None:
    """Why the attention kernel cannot run, or None if it can."""
    if window_size > LARGEST_WINDOW:
        return f'the kernel covers windows up to {LARGEST_WINDOW}, not {window_size}'
    if head_width > WIDEST_HEAD:
        return f'the kernel covers heads up to {WIDEST_HEAD} wide, not {head_width}'
    return _kernel_obstacle(device, dtype)


def _accelerator_obstacle(x: Tensor) -> str | None:
    """Under Triton's interpreter the CPU stands in for a GPU."""
    interpreted = x.is_cpu and os.environ.get('TRITON_INTERPRET') == '1' and _switch() == '1'
    return None if interpreted or not (x.is_cpu or x.is_meta) else 'not on an accelerator'


def _switch() -> str:
    if (value := os.environ.get(SWITCH, '')) not in ('', '0', '1'):
        raise UserError(f'{SWITCH} must be 1 (all GPU kernels) or 0 (none), not {value!r}. Unset, a trial decides.')
    return value


@torch.compiler.assume_constant_result
def _objection(operation: str, device: torch.device, dtype: torch.dtype) -> str | None:
    """Why a kernel should not run unasked. On a CPU it takes the switch, and Triton's interpreter."""
    if switch := _switch():
        return None if switch == '1' else f'{SWITCH}=0'
    return machine.card_obstacle(device) or card_of(device).objection(operation, dtype)


def _kernel_obstacle(device: torch.device, dtype: torch.dtype) -> str | None:
    if dtype not in (torch.float32, torch.float16, torch.bfloat16):
        return f'the kernels cover float32, float16 and bfloat16, not {dtype}'
    if device.type == 'cuda':
        return _gpu_obstacle(device)
    if device.type != 'cpu' or os.environ.get('TRITON_INTERPRET') != '1':
        return 'the kernels need an NVIDIA GPU, or TRITON_INTERPRET=1 set before Python starts'
    return "Triton's interpreter cannot compute in bfloat16" if dtype == torch.bfloat16 else None


@torch.compiler.assume_constant_result
def _gpu_obstacle(device: torch.device) -> str | None:
    return machine.card_obstacle(device) or machine.triton_obstacle()


_OLD_TORCH = 'PyTorch is older than 2.10'
_GLOBAL_HOOKS = [
    getattr(torch_module, f'_global_{kind}_hooks') for kind in ('forward', 'forward_pre', 'backward', 'backward_pre')
]
# For each path: what stands in its way for a tensor, and the reason to give when nothing does.
_REQUIREMENTS: dict[str, tuple[Callable[[Tensor], str | None], str]] = {
    'cpu': (lambda x: None if is_cpu_tuned(x) else 'not float32 or bfloat16 on a CPU', 'tuned for a CPU'),
    'chunked': (lambda x: None if x.is_cpu else 'not on a CPU', 'on a CPU'),
    'triton': (lambda x: _kernel_obstacle(x.device, x.dtype), 'the GPU kernels are on and cover it'),
    'accelerator': (_accelerator_obstacle, 'on an accelerator'),
    'cuda': (lambda x: None if x.is_cuda and not torch.version.hip else 'not on an NVIDIA GPU', 'on an NVIDIA GPU'),
    'portable': (lambda x: None, 'it suits any device'),
}
