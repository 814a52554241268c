"""What a CPU can check of the fused kernel: its results under the interpreter, its compilation, and its refusals."""

import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from swin_dense.errors import UserError
from swin_dense.ops import attention_triton
from swin_dense.ops.attention_triton import window_attention
from swin_dense.swin import model
from swin_dense.swin.layers import Block

needs_triton = pytest.mark.skipif(not attention_triton._HAS_TRITON, reason='Triton is not installed')
# Bytes a program may have. sm_80 and sm_90 allow 163 and 227 KB; this is the limit of sm_86 and sm_89.
SHARED_MEMORY = 99 * 1024


@needs_triton
def test_under_the_interpreter():
    """In a process of its own, because Triton reads the variable when it is imported."""
    command = [sys.executable, '-m', 'pytest', '-q', Path(__file__).parents[1] / 'gpu/test_kernel.py']
    run = subprocess.run(command, env=os.environ | {'TRITON_INTERPRET': '1'}, capture_output=True, text=True)
    assert run.returncode == 0 and ' passed' in run.stdout, run.stdout + run.stderr


@pytest.fixture
def compile_for(monkeypatch):
    """A function that returns the kernels that a forward and backward pass would launch on a GPU of an architecture."""
    from triton.backends.compiler import GPUTarget
    from triton.runtime import driver

    from swin_dense.ops import attention_kernels

    if os.environ.get('TRITON_INTERPRET') == '1':
        pytest.skip('the interpreter compiles nothing')
    monkeypatch.setattr(attention_triton, 'obstacle', lambda *arguments: None)

    def run(architecture, dtype, window, depth, grid, shift):
        kernels = []

        def launch(name, windows, arguments, constants):
            kernels.append(getattr(attention_kernels, name).warmup(*arguments, grid=(1,), **constants))

        stand_in = SimpleNamespace(
            get_current_device=lambda: f'sm_{architecture}',
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget('cuda', architecture, 32),
        )
        monkeypatch.setattr(driver, '_active', stand_in)
        monkeypatch.setattr(attention_triton, '_launch', launch)
        qkv = torch.zeros(*grid, 9 * depth, dtype=dtype, requires_grad=True)
        output = window_attention(qkv, torch.zeros(9 * depth), torch.zeros((2 * window - 1) ** 2, 3), window, shift)
        output.backward(torch.zeros_like(output))
        return kernels

    return run


@needs_triton
@pytest.mark.parametrize('architecture', [80, 90])
@pytest.mark.parametrize(
    ('dtype', 'window', 'depth'),
    [(torch.bfloat16, 7, 32), (torch.bfloat16, 12, 64), (torch.float16, 2, 8), (torch.float32, 12, 64)],
    ids=str,
)
def test_compiles_once_for_all_image_sizes(compile_for, tmp_path, architecture, dtype, window, depth):
    from triton import knobs

    kernels = compile_for(architecture, dtype, window, depth, (2, 13, 21), 0)
    assert len(kernels) == (3 if window == 12 else 2)
    for grid in [(1, 1, 1), (16, 16, 32)]:
        assert compile_for(architecture, dtype, window, depth, grid, 1) == kernels
    for kernel in kernels:
        assert f'.target sm_{architecture}' in kernel.asm['ptx']
        assert kernel.metadata.shared <= SHARED_MEMORY
        assert ('mma.' in kernel.asm['ptx'] or 'wgmma' in kernel.asm['ptx']) == (dtype != torch.float32)  # no TF32
        (tmp_path / 'kernel.cubin').write_bytes(kernel.asm['cubin'])
        usage = subprocess.check_output(
            [knobs.nvidia.cuobjdump.path, '-res-usage', tmp_path / 'kernel.cubin'], text=True
        )
        assert int(re.search(r'STACK:(\d+)', usage)[1]) <= 512  # bytes of registers that a thread spills


@pytest.mark.parametrize(
    ('options', 'dtype', 'interpret', 'named'),
    [
        (dict(), torch.float32, '0', 'TRITON_INTERPRET=1'),
        (dict(), torch.bfloat16, '1', 'bfloat16'),
        (dict(), torch.float64, '1', 'float64'),
        (dict(window_size=13), torch.float32, '1', 'windows up to 12'),
        (dict(embed_dims=65), torch.float32, '1', 'heads up to 64'),
    ],
)
def test_triton_is_refused_where_it_cannot_run(monkeypatch, options, dtype, interpret, named):
    monkeypatch.setenv('TRITON_INTERPRET', interpret)
    monkeypatch.setattr(attention_triton, '_HAS_TRITON', True)
    arguments = dict(embed_dims=8, depths=(1,), num_heads=(1,), out_indices=(0,), attention='triton') | options
    with pytest.raises(UserError, match=named):
        model.SwinTransformer(**arguments).to(dtype)(torch.zeros(1, 3, 8, 8, dtype=dtype))


@pytest.mark.parametrize(('channels', 'rows', 'shift'), [(12, 49, 0), (24, 48, 0), (24, 49, 4)])
def test_operands_that_do_not_fit_never_reach_the_kernel(channels, rows, shift):
    with pytest.raises(UserError, match='do not fit'):
        window_attention(torch.zeros(1, 4, 4, 24), torch.zeros(channels), torch.zeros(rows, 2), 4, shift)


def test_the_choice_on_a_gpu(monkeypatch):
    monkeypatch.delenv('TRITON_INTERPRET', raising=False)
    monkeypatch.setattr(attention_triton, '_HAS_TRITON', True)
    monkeypatch.setattr(torch.cuda, 'get_device_capability', lambda device: (9, 0))
    grid = SimpleNamespace(is_cpu=False, device=torch.device('cuda'), dtype=torch.float32)

    def path(attention, window=7):
        return model.choose_path(attention, Block(8, 1, window, 4, 0), grid)[0]

    assert [path('torch'), path('triton')] == ['plain', 'triton']
    monkeypatch.setattr(model, 'AUTO_TAKES_TRITON', False)
    assert path('auto') == 'plain'
    monkeypatch.setattr(model, 'AUTO_TAKES_TRITON', True)
    assert [path('auto'), path('auto', window=13)] == ['triton', 'plain']
    monkeypatch.setattr(attention_triton, '_HAS_TRITON', False)
    assert path('auto') == 'plain'
    with pytest.raises(UserError, match='not installed'):
        path('triton')
