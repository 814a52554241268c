import pytest
import torch

from swin_dense.backbone import SwinAblation
from swin_dense.swin.ablations import BiasOnlyAttention, NoBiasAttention, SlidingAttention
from swin_dense.swin.layers import WindowAttention
from tests.helpers import assert_near, randomise


def test_sliding_attention_is_the_centre_of_a_window_around_each_token():
    sliding, windowed = randomise(SlidingAttention(8, 2, 5)), randomise(WindowAttention(8, 2, 5))
    grid = torch.randn(2, 8, 9, 8)
    assert_near(sliding(grid, 0)[:, 3, 6], windowed(grid[:, 1:6, 4:9], 0)[:, 2, 2])


def test_sliding_attention_ignores_what_lies_outside_the_map():
    sliding, token = randomise(SlidingAttention(8, 2, 5)), torch.randn(1, 1, 1, 8)
    assert_near(sliding(token, 0), sliding.proj(sliding.qkv(token)[..., 16:]))


@pytest.mark.parametrize(
    ('variant', 'removed'),
    [
        (NoBiasAttention, lambda layer: [layer.relative_position_bias_table]),
        (BiasOnlyAttention, lambda layer: [layer.qkv.weight[8:16], layer.qkv.bias[8:16]]),
    ],
)
def test_variant_equals_the_default_with_a_term_set_to_zero(variant, removed):
    default, ablated = randomise(WindowAttention(8, 2, 4)), variant(8, 2, 4)
    ablated.load_state_dict(default.state_dict(), strict=False)
    with torch.no_grad():
        for tensor in removed(default):
            tensor.zero_()
    grid = torch.randn(1, 6, 9, 8)
    assert_near(ablated(grid, 2), default(grid, 2))


@pytest.mark.parametrize('shift', [False, True])
def test_only_the_shift_connects_windows(shift):
    model = randomise(SwinAblation(shift=shift, embed_dims=8, depths=[2], num_heads=[1], out_indices=[0])).eval()
    images = torch.randn(1, 3, 56, 56, requires_grad=True)
    model(images)[0][0, 0, 6, 6].backward()
    assert bool(images.grad[..., 28:, :].any()) == shift
