import pytest
import torch
from mmengine.optim import build_optim_wrapper

from swin_dense.apis.build import build_model, building
from swin_dense.engine.muon import MuonAdamW, orthogonalised
from swin_dense.engine.param_groups import optimiser_settings
from tests.helpers import assert_near
from tests.reduced import reduced_config


@pytest.mark.parametrize('scale', [1e-6, 1, 1e4])
def test_the_singular_vectors_stay_and_their_values_come_near_one(scale):
    torch.manual_seed(0)
    matrices = [scale * torch.randn(shape) for shape in ((16, 40), (90, 16))]
    for matrix, found in zip(matrices, orthogonalised(matrices), strict=True):
        left, _, right = torch.linalg.svd(matrix, full_matrices=False)
        values = (core := left.T @ found @ right.T).diagonal()
        assert_near(core, values.diag(), 1e-3)
        assert values.min() > 0.65 and values.max() < 1.25
    assert not orthogonalised([torch.zeros(3, 4)])[0].any()


def test_it_equals_pytorchs_muon_on_matrices_and_its_adamw_on_the_rest():
    torch.manual_seed(0)
    ours = [torch.zeros(shape, requires_grad=True) for shape in ((16, 48), (16,), (8, 8))]
    theirs = [weight.detach().clone().requires_grad_() for weight in ours]
    optimisers = [
        MuonAdamW([dict(params=ours[:2], muon=0.2), dict(params=ours[2:])], 0.1, weight_decay=0.5),
        torch.optim.Muon(theirs[:1], 0.1, weight_decay=0.5, momentum=0.9, adjust_lr_fn='match_rms_adamw'),
        torch.optim.AdamW(theirs[1:], 0.1, weight_decay=0.5),
    ]
    for _ in range(4):
        for first, second in zip(ours, theirs, strict=True):
            first.grad = torch.randn_like(first)
            second.grad = first.grad.clone()
        for optimiser in optimisers:
            optimiser.step()
    for first, second, tolerance in zip(ours, theirs, (0.05, 1e-6, 1e-6), strict=True):  # Theirs is in bfloat16.
        assert_near(first, second, tolerance)


@pytest.mark.parametrize('name', ['cascade_swin_t_lite', 'upernet_swin_t_lite'])
def test_the_lite_configs_keep_it_to_new_hidden_layers(name):
    config = reduced_config(name, classes=7)
    model = build_model(config)
    with building(config, 'optimiser'):
        groups = build_optim_wrapper(model, optimiser_settings(config)).optimizer.param_groups
    chosen = {id(weight) for group in groups if group.get('muon') for weight in group['params']}
    for key, weight in model.named_parameters():
        assert weight.ndim < 2 or (id(weight) in chosen) == (not key.startswith('backbone') and len(weight) == 64), key
