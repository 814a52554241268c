import json
import random

import pytest
import torch
from safetensors import safe_open

from swin_dense.errors import UserError
from swin_dense.fast.cpu.window_order import window_order
from swin_dense.swin.archs import ARCHS
from swin_dense.swin.model import SwinTransformer
from tests.helpers import assert_near, gradients, randomise

SMALL = dict(embed_dims=16, depths=(2, 2, 2, 2), num_heads=(1, 2, 4, 8))


@pytest.mark.parametrize('attention', ['auto', 'torch'])
@pytest.mark.parametrize('name', ['window7', 'window12', 'window7_abs_pos'])
def test_matches_the_official_backbone(shared, name, attention):
    from swin_dense import load_weights

    with safe_open(shared / f'golden/{name}.expected.safetensors', 'pt') as golden, torch.no_grad():
        model = SwinTransformer(**json.loads(golden.metadata()['backbone']), attention=attention).eval()
        load_weights(model, shared / f'golden/{name}.pth')
        cases = [key.removesuffix('.input') for key in golden.keys() if key.endswith('.input')]  # noqa: SIM118
        assert cases
        for case in cases:
            for index, output in enumerate(model(golden.get_tensor(f'{case}.input').float())):
                torch.testing.assert_close(output, golden.get_tensor(f'{case}.out{index}').float(), rtol=0, atol=1e-4)


@pytest.mark.parametrize('seed', range(6))
def test_fast_path_matches_plain_path_in_training(seed, monkeypatch):
    monkeypatch.setattr('swin_dense.fast.cpu.swin._FEWEST_VALUES_TO_RECOMPUTE', seed % 2 * 10**9)
    choose = random.Random(seed)
    arguments = SMALL | dict(window_size=choose.choice([1, 2, 5, 7, 12]), drop_path_rate=0.4, in_channels=2)
    shape = (3, 2, 230, 301) if seed == 0 else (2, 2, choose.randint(1, 120), choose.randint(1, 120))
    images = torch.randn(shape, generator=torch.Generator().manual_seed(seed)).requires_grad_()
    results = []
    for options in (dict(attention='torch'), dict(), dict(with_cp=True)):
        model = randomise(SwinTransformer(**arguments, **options))
        torch.manual_seed(seed)
        outputs = model(images)
        results.append([*outputs, *gradients(outputs, [images, *model.parameters()])])
    for plain, fast, recomputed in zip(*results, strict=True):
        assert_near(fast, plain)
        assert torch.equal(recomputed, fast)


@pytest.mark.parametrize('size', [(1, 1), (3, 65), (33, 4)])
def test_any_size_gives_four_maps(size):
    outputs = SwinTransformer(**SMALL)(torch.rand(2, 3, *size))
    for index, output in enumerate(outputs):
        assert output.shape == (2, 16 * 2**index, *(-(-side // 2 ** (index + 2)) for side in size))
        assert output.is_contiguous()
    assert len(outputs) == 4


@pytest.mark.parametrize(('name', 'millions'), [('tiny', 27.52), ('small', 48.84), ('base', 86.75), ('large', 195.0)])
def test_sizes(name, millions):
    with torch.device('meta'):
        model = SwinTransformer(*ARCHS[name])
    assert sum(p.numel() for p in model.parameters()) / 1e6 == pytest.approx(millions, abs=0.005)


def test_stages_are_frozen_from_the_start():
    model = SwinTransformer(**SMALL, frozen_stages=2, use_abs_pos_embed=True)
    frozen = ('patch_embed', 'absolute_pos_embed', 'layers.0', 'layers.1', 'norm0', 'norm1')
    assert all(p.requires_grad != name.startswith(frozen) for name, p in model.named_parameters())
    assert model.train() is model
    assert [stage.training for stage in model.layers] == [False, False, True, True]


def test_geometry_cache_is_bounded_and_serves_training_after_inference():
    model = SwinTransformer(**SMALL)
    with torch.inference_mode():
        for side in range(4, 200, 8):
            model(torch.rand(1, 3, side, 9))
    assert window_order.cache_info().currsize == window_order.cache_info().maxsize
    model(torch.rand(1, 3, side, 9))[-1].square().sum().backward()
    assert model.patch_embed.proj.weight.grad.abs().sum() > 0


def test_bfloat16_autocast_stays_close():
    model, images = randomise(SwinTransformer(**SMALL)).eval(), torch.randn(1, 3, 70, 45)
    with torch.autocast('cpu', torch.bfloat16):
        outputs = model(images)
    for output, expected in zip(outputs, model(images), strict=True):
        assert_near(output.float(), expected, 0.1)
    assert all(gradient.isfinite().all() for gradient in gradients(outputs, model.parameters()))


@pytest.mark.parametrize(
    'bad', [dict(num_heads=(3, 3, 3, 3)), dict(out_indices=(4,)), dict(window_size=0), dict(attention='flash')]
)
def test_bad_arguments_are_named(bad):
    with pytest.raises(UserError, match=next(iter(bad))):
        SwinTransformer(**SMALL | bad)


def test_hooks_and_adapters_are_never_passed_over():
    class Adapted(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x) + 1

    images, outputs = torch.randn(1, 3, 20, 20), []
    for attention in ('auto', 'torch'):
        model = randomise(SwinTransformer(8, (1, 1), (1, 1), out_indices=[1], attention=attention)).eval()
        model.layers[0].blocks[0].attn.qkv.__class__ = Adapted
        model.layers[1].blocks[0].mlp.register_forward_hook(lambda layer, inputs, output: -output)
        outputs.append(model(images)[0])
    assert_near(*outputs)
