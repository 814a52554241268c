"""What a CPU can check of the GPU kernels: their results under the interpreter, their compilation, and refusals."""

import os
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from swin_dense.errors import UserError
from swin_dense.fast import choose
from swin_dense.fast.cuda import boxes, launch
from swin_dense.fast.cuda.fold import fold
from swin_dense.fast.cuda.labels import label_image, taps_of
from swin_dense.fast.cuda.operator import window_attention
from swin_dense.fast.cuda.roi_align import Pooling, pool_pyramid
from swin_dense.fast.trial import machine
from swin_dense.swin import model
from swin_dense.swin.layers import Block
from tests.helpers import slow

needs_triton = pytest.mark.skipif(not find_spec('triton'), reason='Triton is not installed')
# Bytes a program may have. sm_80 and sm_90 allow 163 and 227 KB; this is the limit of sm_86 and sm_89.
SHARED_MEMORY = 99 * 1024


@needs_triton
@pytest.mark.parametrize('tests', ['test_backbone.py', 'test_operators.py', *slow('test_heads.py', 'test_trial.py')])
def test_under_the_interpreter(tests):
    """In a process of its own, because Triton reads the variable when it is imported."""
    command = [sys.executable, '-m', 'pytest', '-q', '--show-capture=no', Path(__file__).parents[1] / 'gpu' / tests]
    run = subprocess.run(command, env=os.environ | {'TRITON_INTERPRET': '1'}, capture_output=True, text=True)
    assert run.returncode == 0 and ' passed' in run.stdout, run.stdout + run.stderr


@pytest.fixture(params=[80, 90])
def compiled(request, monkeypatch, tmp_path):
    """A function that returns the kernels that some work would launch on a GPU, once it has checked that they fit."""
    from triton import knobs
    from triton.backends.compiler import GPUTarget
    from triton.runtime import driver

    if os.environ.get('TRITON_INTERPRET') == '1':
        pytest.skip('the interpreter compiles nothing')
    stand_in = SimpleNamespace(
        get_current_device=lambda: f'sm_{request.param}',
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget('cuda', request.param, 32),
    )
    kernels, find = [], launch._kernel

    def compile_only(name):
        return SimpleNamespace(
            run=lambda *x, **options: kernels.append(find(name).run(*x, **options | {'warmup': True}))
        )

    monkeypatch.setattr(driver, '_active', stand_in)
    monkeypatch.setattr(launch, '_kernel', compile_only)
    monkeypatch.setattr(choose, 'attention_obstacle', lambda *arguments: None)

    def run(work, *arguments):
        kernels.clear()
        work(*arguments)
        for kernel in set(kernels):
            assert f'.target sm_{request.param}' in kernel.asm['ptx']
            assert kernel.metadata.shared <= SHARED_MEMORY, kernel.name
            (tmp_path / 'kernel.cubin').write_bytes(kernel.asm['cubin'])
            command = [knobs.nvidia.cuobjdump.path, '-res-usage', tmp_path / 'kernel.cubin']
            spilled = int(re.search(r'STACK:(\d+)', subprocess.check_output(command, text=True))[1])
            assert spilled <= 512, kernel.name  # bytes of registers a thread
        return list(kernels)

    return run


@needs_triton
@pytest.mark.parametrize(
    ('dtype', 'window', 'depth'),
    [(torch.bfloat16, 7, 32), (torch.bfloat16, 12, 64), (torch.float16, 2, 8), (torch.float32, 12, 64)],
    ids=str,
)
def test_a_stage_compiles_once_for_all_image_sizes(compiled, dtype, window, depth):
    stage = model.Stage([Block(3 * depth, 3, window, 4, 0.1)], None, False, 'triton')

    def work(size):
        stage(torch.zeros(*size, 3 * depth, dtype=dtype, requires_grad=True), 0).sum().backward()

    kernels = compiled(work, (2, 13, 21))
    assert len(kernels) == (11 if window == 12 else 10)
    assert compiled(work, (1, 1, 1)) == compiled(work, (16, 16, 32)) == kernels


@needs_triton
def test_the_heads_kernels_compile_once_for_all_sizes(compiled):
    def work(count):
        pyramid = [torch.zeros(1, 256, count, count + 1, dtype=torch.bfloat16, requires_grad=True) for _ in range(4)]
        pooling = Pooling((1 / 4, 1 / 8, 1 / 16, 1 / 32), 56, (7, 7), 0, 1)
        pool_pyramid(pyramid, torch.zeros(count, 5), pooling).sum().backward()
        boxes.decode(torch.zeros(count, 4), torch.zeros(count, 4), [0.0] * 4, [1.0] * 4, 0.016, (count, count))
        for settings in (dict(type='nms'), dict(type='soft_nms')):
            boxes.suppress(
                torch.zeros(1, 2, count, 4), torch.zeros(1, 2, count), settings | dict(iou_threshold=0.5), count
            )

        fold(torch.zeros(2, count, 3, 3), None, torch.nn.BatchNorm2d(2), torch.bfloat16)
        label_image(torch.zeros(count, count, 150), taps_of(torch.eye(count)), taps_of(torch.eye(count)))

    kernels = compiled(work, 5)
    assert len(kernels) == 7 and compiled(work, 1) == compiled(work, 16) == kernels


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
    arguments = dict(embed_dims=8, depths=(1,), num_heads=(1,), out_indices=(0,), attention='triton') | options
    with pytest.raises(UserError, match=named):
        model.SwinTransformer(**arguments).to(dtype)(torch.zeros(1, 3, 8, 8, dtype=dtype))


@pytest.mark.parametrize(('channels', 'rows', 'shift'), [(12, 49, 0), (24, 48, 0), (24, 49, 4)])
def test_operands_that_do_not_fit_never_reach_the_kernel(channels, rows, shift):
    with pytest.raises(UserError, match='do not fit'):
        window_attention(torch.zeros(1, 4, 4, 24), torch.zeros(channels), torch.zeros(rows, 2), 4, shift)


@pytest.fixture
def path_on_a_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, 'get_device_capability', lambda device: (9, 0))
    driver = SimpleNamespace(active=SimpleNamespace(get_current_target=lambda: None))
    monkeypatch.setitem(sys.modules, 'triton', SimpleNamespace(runtime=SimpleNamespace(driver=driver)))
    for name in ('card_obstacle', 'triton_obstacle'):
        monkeypatch.setattr(machine, name, getattr(machine, name).__wrapped__)
    monkeypatch.setenv(choose.SWITCH, '1')
    grid = SimpleNamespace(is_cpu=False, is_cuda=True, is_meta=False, device=torch.device('cuda'), dtype=torch.float32)
    return lambda attention, window=7: (
        model.Stage([Block(8, 1, window, 4, 0)], None, False, attention).choose(grid).path
    )


def test_the_choice_on_a_gpu(path_on_a_gpu):
    assert list(map(path_on_a_gpu, ['torch', 'triton', 'auto'])) == ['plain', 'triton', 'triton']
    assert path_on_a_gpu('auto', window=13) == 'accelerator'


def test_the_switch_does_not_overrule_the_config(path_on_a_gpu, monkeypatch):
    monkeypatch.setenv(choose.SWITCH, '0')
    assert [path_on_a_gpu('auto'), path_on_a_gpu('triton')] == ['accelerator', 'triton']


def test_auto_needs_no_kernel_where_triton_cannot_start(path_on_a_gpu, monkeypatch):
    def fail():
        raise RuntimeError('Failed to find C compiler.')

    sys.modules['triton'].runtime.driver.active.get_current_target = fail
    assert path_on_a_gpu('auto') == 'accelerator'
    with pytest.raises(UserError, match='C compiler'):
        path_on_a_gpu('triton')
    monkeypatch.setitem(sys.modules, 'triton', None)
    assert path_on_a_gpu('auto') == 'accelerator'
