"""The CPU's paths without gradients, in float32 and bfloat16, against plain PyTorch in float32."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from mmcv.cnn import ConvModule
from torch.nn import functional as F

from swin_dense.fast import layers, logits, resample
from swin_dense.fast.conv import convolve, convolve_pyramid
from swin_dense.fast.cpu import buffers, conv, onednn, prepared, swin, winograd
from swin_dense.fast.cpu.attention import attend_quickly
from swin_dense.fast.cpu.linear import Product, multiply
from swin_dense.fast.det.heads import FastFPN
from swin_dense.ops.attention import attend
from swin_dense.ops.windows import region_mask
from swin_dense.swin.model import SwinTransformer
from tests.helpers import assert_near, randomise

# The error's norm, over the result's. One bfloat16 convolution alone has 0.003.
ERRORS = {torch.float32: 5e-6, torch.bfloat16: 0.006}


@pytest.fixture(autouse=True)
def seeded_and_in_small_pieces(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(winograd, '_CHUNK_BYTES', 32000)
    monkeypatch.setattr(winograd, '_CHUNK_PIXELS', 1)
    monkeypatch.setattr(conv, '_FEWEST_PIXELS', 20)
    monkeypatch.setattr(conv, '_FEWEST_CHANNELS', dict.fromkeys(ERRORS, 8))
    monkeypatch.setattr(conv, 'has_matrix_tiles', lambda: False)
    monkeypatch.setattr(buffers, '_IDLE', {})
    for module in (buffers, conv, swin):
        monkeypatch.setattr(module, 'PIECE', 4096)
    with torch.no_grad():
        yield


@pytest.fixture(params=ERRORS, ids=str)
def dtype(request):
    return request.param


def computing_in(dtype):
    return torch.autocast('cpu', enabled=dtype == torch.bfloat16)


def assert_accurate(actual, expected, dtype, layers=1):
    assert actual.shape == expected.shape
    assert (actual - expected).norm() <= layers * ERRORS[dtype] * expected.norm()


def block(channels=16):
    """A twin of convolution, batch norm and ReLU, and the stock block that shares its weights."""
    stock = randomise(ConvModule(channels, channels, 3, padding=1, bias=False, norm_cfg=dict(type='BN'))).eval()
    stock.conv, plain = layers._twin_of(stock.conv), stock.conv
    twin = layers._twin_of(stock).eval()
    stock.conv = plain
    assert isinstance(twin, layers.FastConvModule)
    return twin, stock


@pytest.mark.parametrize('side', [1, 3])
@pytest.mark.parametrize('shape', [(1, 2, 3), (41, 7, 7), (20, 4, 6), (18, 14, 14), (2, 37, 22), (1, 1, 130)])
def test_convolution(shape, side, dtype):
    maps, weight, bias = torch.randn(shape[0], 16, *shape[1:]), torch.randn(24, 16, side, side), torch.randn(24)
    expected = F.conv2d(maps, weight, bias, padding=side // 2)
    with computing_in(dtype):
        found, rectified = convolve(maps, weight, bias), convolve(maps, weight, bias, relu=True)
    assert found.dtype == dtype
    assert_accurate(found, expected, dtype)
    assert_accurate(rectified, expected.relu(), dtype)


@pytest.mark.parametrize('align_corners', [False, True])
def test_pyramid_with_several_slices_of_channels_and_a_level_that_shrinks(align_corners, dtype):
    levels = [torch.randn(2, *shape) for shape in [(12, 5, 9), (8, 1, 1), (8, 3, 4), (6, 6, 6)]]
    weight, bias = torch.randn(150, 34, 3, 3), torch.randn(150)
    resized = [F.interpolate(level, (5, 9), mode='bilinear', align_corners=align_corners) for level in levels]
    with computing_in(dtype):
        found = convolve_pyramid(levels, weight, bias, align_corners)
    assert_accurate(found, F.conv2d(torch.cat(resized, 1), weight, bias, padding=1), dtype)


@pytest.mark.parametrize(
    ('mode', 'matrix'), [('nearest', resample.nearest_matrix), ('bilinear', resample.resize_matrix)]
)
def test_adding_a_coarser_level(mode, matrix):
    grid, coarse = torch.randn(2, 25, 38, 6), torch.randn(2, 13, 19, 6)
    expected = grid + F.interpolate(coarse.permute(0, 3, 1, 2), (25, 38), mode=mode).permute(0, 2, 3, 1)
    assert_near(conv.add_resized(grid, coarse, matrix(13, 25), matrix(19, 38)), expected, 1e-5)


@pytest.mark.parametrize('offset', [0, 45, 200, -45, -200])
@pytest.mark.parametrize('masked', [False, True])
def test_attention_also_where_exponentials_would_overflow_or_vanish(offset, masked):
    qkv, bias = torch.randn(6, 49, 48), torch.randn(2, 49, 49) + offset
    mask = region_mask(torch.randint(3, (3, 49)), torch.float32) if masked else None
    assert_near(attend_quickly(qkv, bias, mask), attend(qkv, bias, mask))


@pytest.mark.parametrize('size', [(45, 70), (64, 33)])
def test_backbone_in_pieces_keeps_its_residual_stream_in_float32(size, dtype):
    model, images = randomise(SwinTransformer(16, (2, 2), (1, 2), out_indices=(0, 1))).eval(), torch.randn(2, 3, *size)
    with computing_in(dtype):
        found = model(images)
    for stage in model.layers:
        stage.attention = 'torch'
    for ours, expected in zip(found, model(images), strict=True):
        assert ours.dtype == torch.float32
        assert_accurate(ours, expected, dtype, layers=2)


@pytest.mark.parametrize('sizes', [[(48, 68)], [(48, 68), (31, 40)], [(48, 68), (150, 9)], [(12, 17)]])
def test_labels_from_the_edges_between_classes(sizes, monkeypatch):
    monkeypatch.setattr(logits, '_BAND_PIXELS', 500)
    monkeypatch.setattr(logits, '_EDGE_VALUES', 900)
    scores = F.interpolate(torch.randn(1, 9, 4, 4), (12, 17), mode='bicubic')  # Regions of several cells.
    grid, matrices = scores[0].permute(1, 2, 0), [torch.eye(12), torch.eye(17)]
    for size in sizes:
        scores, matrices = F.interpolate(scores, size, mode='bilinear'), list(map(resample.resize_rows, matrices, size))
    assert torch.equal(logits.label_map([logits.CoarseLogits(grid, *matrices)]).long(), scores[0].argmax(0))


CHANGES = {
    'one value through data': lambda block: block.conv.weight.data[3, 5, 1, 2].add_(3),
    'values that change places': lambda block: block.conv.weight.data.copy_(block.conv.weight.flip(3)),
    'other storage': lambda block: setattr(block.conv.weight, 'data', -block.conv.weight.data),
    'running variance': lambda block: block.norm.running_var.data.mul_(2),
    'running mean': lambda block: block.norm.running_mean.data.sub_(1),
    'epsilon': lambda block: setattr(block.norm, 'eps', 1.0),
    'state dict': lambda block: randomise(block, seed=1),
}


@pytest.mark.parametrize('change', CHANGES.values(), ids=CHANGES)
def test_prepared_weights_follow_any_change(change, dtype):
    (twin, stock), maps = block(), torch.randn(1, 16, 9, 9)
    with computing_in(dtype):
        before = twin(maps)
        change(twin)
        after = twin(maps)
    assert (after - before).norm() > 0.05 * before.norm()
    assert_accurate(after, stock(maps), dtype)


def test_weights_are_prepared_once_and_freed_by_training_or_with_the_layer():
    neck, made = FastFPN([16], 16, 1).eval(), []
    weight = neck.fpn_convs[0].conv.weight

    def use():
        return weakref.ref(prepared.prepared('form', lambda: made.append(1) or torch.ones(1), weight))

    first = use()
    assert use()() is first() and len(made) == 1
    neck.train()
    assert first() is None
    second = use()
    for shape in [(1, 16, 2, 2), (1, 16, 9, 9)]:  # No method's form may keep the weight alive.
        convolve(torch.randn(shape), weight)
    neck = weight = None
    gc.collect()
    assert second() is None


def test_a_buffer_is_used_again_only_when_its_last_view_is_gone():
    first = buffers.empty((50, 50), torch.float32).zero_()
    address, view = first.data_ptr(), first[7].detach().numpy()
    del first
    second = buffers.empty((50, 50), torch.float32).fill_(1)
    assert not view.any()
    del view
    assert second.data_ptr() != address == buffers.empty((40, 100), torch.bfloat16).data_ptr()


def test_idle_buffers_are_bounded(monkeypatch):
    monkeypatch.setattr(buffers, '_MOST_IDLE', 100_000)
    held = [buffers.empty((size,), torch.uint8) for size in range(5000, 150_000, 9000)]
    held.clear()
    assert 0 < sum(map(len, buffers._IDLE.values())) <= 100_000


def test_threads_share_one_model():
    (twin, stock), inputs = block(), [torch.randn(1, 16, 20 + index % 3, 20) for index in range(24)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(torch.no_grad()(lambda maps: twin(twin(maps))), inputs))
    for found, maps in zip(results, inputs, strict=True):
        assert_near(found, stock(stock(maps)))


PRIVATE = [
    '_linear_pointwise',
    '_reorder_linear_weight',
    '_convolution_pointwise',
    '_reorder_convolution_weight',
    '_get_mkldnn_serialized_md',
]


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason='this PyTorch has no oneDNN')
def test_this_pytorch_has_the_private_operators():
    assert onednn.computes_in(torch.float32)


@pytest.mark.parametrize('fault', ['missing', 'other arguments'])
@pytest.mark.parametrize('name', PRIVATE)
def test_without_a_private_operator_the_plain_path_runs(name, fault, monkeypatch, request):
    operators = {other: getattr(torch.ops.mkldnn, other, None) for other in PRIVATE if other != name}
    changed = {} if fault == 'missing' else {name: torch.ops.aten.dot}
    monkeypatch.setattr(torch.ops, 'mkldnn', SimpleNamespace(**operators, **changed))
    onednn.computes_in.cache_clear()
    request.addfinalizer(onednn.computes_in.cache_clear)
    assert not onednn.computes_in(torch.float32)

    (twin, stock), maps, weight = block(64), torch.randn(1, 64, 56, 56), torch.randn(64, 64)
    for gradients in (False, True):
        with torch.set_grad_enabled(gradients):
            assert_near(twin(maps), stock(maps))
    grid = maps.permute(0, 2, 3, 1)
    assert_near(multiply(grid, weight), F.linear(grid, weight))
    assert_near(Product(weight, None, torch.float32)(grid), F.linear(grid, weight))
