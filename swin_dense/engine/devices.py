"""Choosing the device and the precision, and joining the processes that torchrun started."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from numbers import Integral
from typing import Any

import torch
from mmengine.config import Config
from mmengine.dist import all_gather_object, all_reduce
from torch import distributed, nn

from swin_dense.errors import UserError
from swin_dense.fast.choose import card_on_trial
from swin_dense.ops.tf32 import true_float32

GUARDED = (None, 'OptimWrapper', 'AmpOptimWrapper')  # the wrappers whose place ours takes
_PRECISIONS = {'fp32': torch.float32, 'bf16': torch.bfloat16, 'fp16': torch.float16}
_LESS_MEMORY = (
    'These help: --cfg-options model.backbone.with_cp=True (recomputes activations), --cfg-options '
    'train_dataloader.batch_size=1 (keeps the total batch by accumulation), --precision bf16, or a _lite config.'
)
# For flags that only the hosts need. Sent through NCCL, each would make them wait for the GPUs.
_host_groups: list[Any] = []


def choose_device(name: str | int | torch.device | None) -> torch.device:
    """A number is a GPU's."""
    name = f'cuda:{name}' if isinstance(name, Integral) else name
    try:
        device = torch.device(name or torch.accelerator.current_accelerator(check_available=True) or 'cpu')
        if device.type != 'cpu' and device.index is None:
            device = torch.device(device.type, int(os.environ.get('LOCAL_RANK', 0)))
        torch.empty(1, device=device)
    except (RuntimeError, AssertionError, ImportError) as error:
        raise UserError(f'Cannot use the device {name}: {str(error).splitlines()[0]} Try --device cpu.') from error
    return device


def free_memory(device: torch.device) -> int | None:
    """An accelerator's, in bytes, if it tells."""
    if device.type == 'mps':
        return torch.mps.recommended_max_memory() - torch.mps.driver_allocated_memory()
    ask = getattr(torch.get_device_module(device), 'mem_get_info', None)
    return ask(device)[0] if ask else None


def can_pin(device: torch.device) -> bool:
    """Whether loaders can pin memory for it. Those are the devices with streams to copy on."""
    return device.type not in ('cpu', 'mps') and hasattr(torch.get_device_module(device), 'Stream')


@contextmanager
def process_group(device: torch.device, config: Config) -> Iterator[None]:
    """Join the other processes, if there are any. mmengine would do so on GPUs only."""
    if select := getattr(torch.get_device_module(device), 'set_device', None):
        select(device)
    several = int(os.environ.get('WORLD_SIZE', 1)) > 1 or distributed.is_initialized()
    if config.get('launcher') == ('none' if several else 'pytorch') and (several or 'RANK' not in os.environ):
        raise UserError(
            f'launcher={config.launcher!r} is not how this run was started. Remove it: torchrun is noticed.'
        )
    if not several or distributed.is_initialized():
        yield
        return
    settings = dict(config.get('env_cfg', {}).get('dist_cfg', {}))
    if settings.get('backend', 'nccl') == 'nccl':
        settings['backend'] = 'nccl' if device.type == 'cuda' else 'gloo'
    # The others wait while the first process scores and saves.
    settings['timeout'] = timedelta(seconds=settings.get('timeout', 3600))
    distributed.init_process_group(**settings)
    if settings['backend'] == 'nccl':
        with suppress(RuntimeError):  # Gloo needs a network interface that it can find by the host's name.
            _host_groups.append(distributed.new_group(backend='gloo', timeout=settings['timeout']))
    try:
        yield
    finally:
        _host_groups.clear()
    distributed.barrier()
    distributed.destroy_process_group()


def largest_of_all(number: int) -> int:
    """The largest of all the processes' numbers. Each of them must ask."""
    if not distributed.is_initialized():
        return int(number)
    shared = torch.tensor(int(number))
    all_reduce(shared, 'max', *_host_groups)
    return int(shared)


def agree_on_kernels(model: nn.Module) -> None:
    """Hold the trial if the card has had none, and keep what passed in all processes. Each of them must call this."""
    device = next(model.parameters()).device
    if device.type == 'cpu' or not any(hasattr(module, 'choices') for module in model.modules()):
        return
    if card := card_on_trial(device):
        card.settle()
    everyone = all_gather_object(card.verdicts if card else {})
    if card:
        card.agree(everyone)


def choose_precision(config: Config, device: torch.device, asked: str | None) -> str:
    """The precision of training. What was `asked` for is written into `optim_wrapper`, in mmengine's words.

    Where nothing says, it is bf16 on accelerators that compute in it natively.
    """
    wrapper, name = config.optim_wrapper, asked or config.get('precision')
    kind = wrapper.get('type')
    if name and kind not in GUARDED:
        raise UserError(f'Cannot set the precision of optim_wrapper.type={kind!r}. Leave one of the two out.')
    if name:
        check_precision(name)
        config.update({'precision': name} if 'precision' in config else {})
        wrapper.update(type='AmpOptimWrapper', dtype=str(_PRECISIONS[name]).removeprefix('torch.'))
        return name
    if kind is None:
        is_native = getattr(torch.get_device_module(device), 'is_bf16_supported', None)
        return 'bf16' if is_native and is_native(including_emulation=False) else 'fp32'
    dtype = wrapper.get('dtype') or ('bfloat16' if device.type == 'cpu' else 'float16')
    names = {str(value).removeprefix('torch.'): name for name, value in _PRECISIONS.items()}
    if dtype not in names:
        raise UserError(f'optim_wrapper.dtype must be one of {", ".join(names)}, not {dtype!r}.')
    return names[dtype] if kind == 'AmpOptimWrapper' else 'fp32'


def check_precision(name: str) -> str:
    if name not in _PRECISIONS:
        raise UserError(f'Unknown precision {name!r}. Choose one of {", ".join(_PRECISIONS)}.')
    return name


@contextmanager
def autocast(device: torch.device, precision: str) -> Iterator[None]:
    """Compute in `precision`. A backward pass belongs outside this, and inside `true_float32`."""
    narrow = _PRECISIONS[precision] if precision != 'fp32' else None
    with true_float32(device), torch.autocast(device.type, narrow, narrow is not None):
        yield


@contextmanager
def explain_memory_errors(remedy: str = _LESS_MEMORY) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not isinstance(error, MemoryError | torch.OutOfMemoryError) and "can't allocate memory" not in str(error):
            raise
        raise UserError(f'Out of memory. {remedy}') from error
