"""Predictions that CUDA graphs replay, against the eager ones."""

import copy

import pytest
import torch

from swin_dense.engine.devices import autocast
from swin_dense.fast import conv
from swin_dense.fast.choose import PATHS, SWITCH
from tests.gpu.test_heads import batch
from tests.reduced import reduced_config
from tests.twins import twins


def predict(model, name, seed, precision):
    data = batch(name)
    data['inputs'] = [image.roll(seed, 2) for image in data['inputs']]
    with torch.no_grad(), autocast(torch.device('cuda'), precision):
        samples = model.test_step(data)
    if 'upernet' in name:
        return [sample.pred_sem_seg.data.tolist() for sample in samples]
    return [(x.bboxes.tolist(), x.scores.tolist(), x.masks) for x in (sample.pred_instances for sample in samples)]


@pytest.mark.parametrize(('kernels', 'precision'), [('1', 'bf16'), ('0', 'bf16'), ('1', 'fp32')])
@pytest.mark.parametrize('name', ['cascade_swin_t_coco', 'upernet_swin_t_ade20k'])
def test_replays_equal_eager_results_and_follow_the_model(gpu, monkeypatch, name, kernels, precision):
    monkeypatch.setenv(SWITCH, kernels)
    model = twins(reduced_config(name))[0].to(gpu).eval()

    def check(seed):
        found = predict(model, name, seed, precision)
        with monkeypatch.context() as patch:
            patch.setitem(PATHS, 'CUDA graphs', ())
            assert found == predict(model, name, seed, precision)
        return found

    results = [check(seed) for seed in range(5)]
    assert len(model._graphs.graphs) == 1 and results[3] != results[4]
    assert not copy.deepcopy(model)._graphs.graphs

    conv._tap_matrices.cache_clear()
    torch.cuda.empty_cache()
    stale = [torch.full((2**size,), torch.nan, device=gpu) for size in range(6, 20) for _ in range(20)]
    assert check(4) == results[4]
    del stale

    weight = model.backbone.patch_embed.proj.weight
    weight.data.neg_()
    assert check(4) != results[4] and model._graphs.graphs
    weight.data = -weight.data
    assert check(4) == results[4] and not model._graphs.graphs
