"""The fused backbone against the plain path. tests/fast/test_kernels_on_cpu.py runs this file under the interpreter."""

import json

import pytest
import torch
from safetensors import safe_open

from swin_dense.fast.cuda.operator import window_attention
from swin_dense.ops.attention import attend
from swin_dense.ops.windows import partition, region_mask, relative_position_index, shift_regions, unpartition
from swin_dense.swin.archs import ARCHS
from swin_dense.swin.model import SwinTransformer
from swin_dense.weights.load import load_weights
from tests.helpers import assert_near, randomise

# Batch, height, width, heads, width of a head, window, shift.
SMALL = [
    (2, 8, 6, 2, 32, 7, 3),
    (1, 13, 5, 1, 64, 12, 6),
    (1, 9, 9, 2, 24, 9, 0),
    (2, 9, 10, 2, 8, 4, 2),
    (1, 1, 2, 3, 5, 1, 0),
    (1, 3, 8, 1, 16, 8, 7),
]
LARGE = [(2, 200, 333, 3, 32, 7, 3), (2, 50, 84, 24, 32, 12, 6), (2, 30, 41, 2, 64, 7, 0)]


def plain_attention(qkv, bias, table, size, shift):
    _, height, width, _ = qkv.shape
    windows = (partition(qkv, size, shift) + bias).to(qkv.dtype)
    mask = region_mask(shift_regions(height, width, size, shift, qkv.device), table.dtype) if shift else None
    mixed = attend(windows, table.T[:, relative_position_index(size)], mask)
    return unpartition(mixed, height, width, size, shift)


def make_inputs(case, device):
    batch, height, width, heads, depth, size, _ = case
    torch.manual_seed(0)
    shapes = [(batch, height, width, 3 * heads * depth), (3 * heads * depth,), ((2 * size - 1) ** 2, heads)]
    return [torch.randn(shape).to(device).requires_grad_() for shape in shapes]


def with_gradients(outputs, inputs):
    """The outputs, then the gradients of a seeded projection of them."""
    generator = torch.Generator().manual_seed(1)
    directions = [torch.randn(output.shape, generator=generator).to(output) for output in outputs]
    return [*outputs, *torch.autograd.grad(outputs, inputs, directions)]


def evaluate(function, inputs, case, autocast=None):
    with torch.autocast(inputs[0].device.type, autocast, enabled=autocast is not None):
        output = function(*inputs, *case[-2:])
    return with_gradients([output], inputs)


def exactly(inputs, case):
    return evaluate(plain_attention, [x.double() for x in inputs], case)


@pytest.fixture(params=SMALL + LARGE, ids=str)
def case(request, device):
    if request.param in LARGE and device == 'cpu':
        pytest.skip('too large for the interpreter')
    return request.param


def test_float32_values_and_gradients(case, device):
    inputs = make_inputs(case, device)
    for ours, exact in zip(evaluate(window_attention, inputs, case), exactly(inputs, case), strict=True):
        # TF32 would miss this by far. With one token in a window, some gradients are exactly zero.
        assert (ours - exact).abs().max() <= 2e-5 * exact.abs().max() + 1e-5


def test_16_bit_error_is_at_most_twice_the_plain_paths(case, device, half):
    inputs = make_inputs(case, device)
    exact = exactly(inputs, case)
    fused = evaluate(window_attention, inputs, case, half)
    plain = evaluate(lambda qkv, *others: plain_attention(qkv.to(half), *others), inputs, case, half)
    assert [x.dtype for x in fused] == [half, torch.float32, torch.float32, torch.float32]
    for ours, theirs, truth in zip(fused, plain, exact, strict=True):
        assert (ours - truth).norm() <= 2 * (theirs - truth).norm() + 1e-5


def test_the_mask_is_finite(device):
    """A bias of 100 between distant rows cancels the mask, so tokens attend across the regions of a window."""
    case = (1, 4, 4, 1, 8, 4, 2)
    qkv, bias, table = make_inputs(case, device)
    inputs = [qkv, bias, torch.cat([table[:14] + 100, table[14:]])]
    for ours, exact in zip(evaluate(window_attention, inputs, case), exactly(inputs, case), strict=True):
        assert_near(ours, exact)


def test_strided_inputs_and_an_empty_batch(device):
    qkv, bias, table = make_inputs((1, 3, 5, 2, 8, 4, 2), device)
    qkv = qkv.transpose(1, 2)
    fused, plain = (
        torch.autograd.grad(function(qkv, bias, table, 4, 2).sum(), [qkv, bias, table])
        for function in (window_attention, plain_attention)
    )
    torch.testing.assert_close(fused, plain, rtol=0, atol=1e-4)
    empty = window_attention(qkv[:0], bias, table, 4, 2)
    assert empty.shape == (0, 5, 3, 16)
    assert not torch.autograd.grad(empty.sum(), table)[0].any()


@pytest.mark.parametrize('name', ['window7', 'window12', 'window7_abs_pos'])
def test_matches_the_official_backbone(device, shared, name):
    with safe_open(shared / f'golden/{name}.expected.safetensors', 'pt') as golden, torch.no_grad():
        arguments = json.loads(golden.metadata()['backbone'])
        model = SwinTransformer(**arguments, attention='triton').eval()
        load_weights(model, shared / f'golden/{name}.pth')
        cases = [key.removesuffix('.input') for key in golden.keys() if key.endswith('.input')]  # noqa: SIM118
        batch = None
        if device == 'cpu':
            cases, batch = {'window7': ['3'], 'window12': ['1']}.get(name), 1
        if not cases:
            pytest.skip('too large for the interpreter')
        for case in cases:
            outputs = model.to(device)(golden.get_tensor(f'{case}.input')[:batch].float().to(device))
            for index, output in enumerate(outputs):
                expected = golden.get_tensor(f'{case}.out{index}')[:batch].float()
                torch.testing.assert_close(output.cpu(), expected, rtol=0, atol=1e-4)


def test_the_operator_is_registered_correctly(device):
    arguments = (*make_inputs((1, 3, 5, 2, 8, 4, 2), device), 4, 2)
    assert set(torch.library.opcheck(torch.ops.swin_dense.window_attention, arguments).values()) == {'SUCCESS'}


def one_stage(device, **options):
    return randomise(SwinTransformer(16, (2,), (2,), 4, out_indices=(0,), **options)).to(device)


@pytest.mark.parametrize('with_cp', [False, True])
def test_a_backbone_trains_as_on_the_plain_path(device, with_cp):
    images, results = torch.randn(2, 3, 19, 10, device=device, requires_grad=True), []
    for attention in ('triton', 'torch'):
        model = one_stage(device, attention=attention, with_cp=with_cp, drop_path_rate=0.4)
        torch.manual_seed(0)
        results.append(with_gradients(model(images), [images, *model.parameters()]))
    for fused, plain in zip(*results, strict=True):
        assert_near(fused, plain)


# Width, heads, window, and images of which the first is for the interpreter.
MODELS = [(24, 2, 4, (2, 3, 19, 26)), (96, 3, 7, (2, 3, 403, 600)), (192, 6, 12, (2, 3, 290, 301))]


@pytest.mark.parametrize(('width', 'heads', 'window', 'shape'), MODELS)
def test_two_stages_in_32_and_16_bits(device, half, width, heads, window, shape):
    """The norm and MLP kernels too, and merging. Each gradient on its own may have twice the plain path's error."""
    if device == 'cpu' and width > 24:
        pytest.skip('too large for the interpreter')
    images = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(device)

    def run(attention, dtype, autocast=False):
        options = dict(out_indices=(0, 1), drop_path_rate=0, attention=attention)
        model = randomise(SwinTransformer(width, (2, 1), (heads, 2 * heads), window, **options)).to(device, dtype)
        with torch.autocast(device, half, autocast):
            return with_gradients(model(images.to(dtype)), list(model.parameters()))

    exact = run('torch', torch.float64)
    for ours, truth in zip(run('triton', torch.float32), exact, strict=True):
        assert_near(ours, truth, 2e-5)
    narrow = [run(attention, torch.float32, autocast=True) for attention in ('triton', 'torch')]
    for ours, theirs, truth in zip(*narrow, exact, strict=True):
        # The output norms' biases see float32 alone on both sides.
        assert (ours - truth).norm() <= 2 * (theirs - truth).norm() + 1e-6 * truth.norm()


def test_frozen_weights_get_no_gradients(device):
    images, results = torch.randn(1, 3, 19, 10, device=device), []
    for attention in ('triton', 'torch'):
        model = one_stage(device, attention=attention, drop_path_rate=0).requires_grad_(False)
        trained = [model.layers[0].blocks[0].attn.proj.bias.requires_grad_(), model.norm0.weight.requires_grad_()]
        results.append(with_gradients(model(images), trained))
    for fused, plain in zip(*results, strict=True):
        assert_near(fused, plain)


@pytest.mark.parametrize(('backend', 'autocast'), [('aot_eager', False), ('aot_eager', True), ('inductor', True)])
def test_compiles_to_one_graph_for_all_sizes(device, backend, autocast):
    if device == 'cpu' and backend == 'inductor':
        pytest.skip('too slow on a CPU')
    torch.compiler.reset()
    model = one_stage(device, attention='triton', drop_path_rate=0)
    compiled = torch.compile(model.layers[0], backend=backend, fullgraph=True, dynamic=True)
    # Inductor may specialise its own kernels on a size.
    for size, stance in [((5, 3), 'default'), ((3, 7), 'default' if backend == 'inductor' else 'fail_on_recompile')]:
        grid, results = torch.randn(1, *size, 16, device=device, requires_grad=True), []
        for stage in (compiled, model.layers[0]):
            with torch.autocast(device, torch.float16, autocast), torch.compiler.set_stance(stance):
                output = stage(grid, 2)
            results.append(with_gradients([output], [grid, *model.layers.parameters()]))
        for ours, eager in zip(*results, strict=True):
            assert_near(ours, eager, 1e-2 if autocast else 1e-4)


@pytest.mark.parametrize('large', LARGE[:2], ids=str)
def test_runs_repeat_exactly(gpu, large):
    inputs = make_inputs(large, gpu)
    first, second = (evaluate(window_attention, inputs, large, torch.bfloat16) for _ in range(2))
    assert all(map(torch.equal, first, second))


def test_distributed_data_parallel(gpu, tmp_path):
    """With NCCL and checkpointing. The second step would fail if the first had left a gradient unannounced."""
    images = torch.randn(2, 3, 19, 10, device=gpu)
    fused, plain = (one_stage(gpu, attention=way, with_cp=True, drop_path_rate=0) for way in ('triton', 'torch'))
    torch.distributed.init_process_group('nccl', f'file://{tmp_path}/group', world_size=1, rank=0)
    try:
        for model in [torch.nn.parallel.DistributedDataParallel(fused), plain] * 2:
            model(images)[0].sin().sum().backward()
    finally:
        torch.distributed.destroy_process_group()
    for ours, theirs in zip(fused.parameters(), plain.parameters(), strict=True):
        assert_near(ours.grad, theirs.grad)


@pytest.mark.parametrize(('arch', 'window'), [('tiny', 7), ('large', 12)])
def test_keeps_half_of_mmdets_activations(gpu, arch, window):
    from mmdet.models import SwinTransformer as Stock

    if torch.cuda.mem_get_info()[0] < 20e9:
        pytest.skip('needs 20 GB of free GPU memory')

    def kept_bytes(model):
        images = torch.randn(2, 3, 800, 1344, device=gpu)
        before = torch.cuda.memory_allocated()
        with torch.autocast(gpu, torch.bfloat16):
            features = model(images)
        assert all(level.requires_grad for level in features)
        return torch.cuda.memory_allocated() - before

    shape = ARCHS[arch]._asdict() | dict(window_size=window)
    assert kept_bytes(SwinTransformer(**shape, attention='triton').to(gpu)) <= 0.5 * kept_bytes(Stock(**shape).to(gpu))


def test_offsets_beyond_32_bits(gpu):
    if torch.cuda.mem_get_info()[0] < 16e9:
        pytest.skip('needs 16 GB of free GPU memory')
    case = (1, 200, 333, 3, 32, 7, 3)
    qkv, bias, table = make_inputs(case, gpu)
    batch = qkv.bfloat16().expand(2**31 // qkv.numel() + 2, -1, -1, -1).contiguous()
    output = window_attention(batch, bias, table, 7, 3)
    (gradient,) = torch.autograd.grad(output, batch, output.detach())
    assert torch.equal(output[-1], output[0]) and torch.equal(gradient[-1], gradient[0])
