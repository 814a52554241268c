"""The pretend device keeps a GPU's rules, and counts what a GPU would do."""

import pytest
import torch
from mmengine.structures import InstanceData

from swin_dense.compat.accelerators import repair_data_elements
from swin_dense.engine.devices import autocast, choose_device
from tests.pretend.device import NAME, counting


def test_it_is_the_default_device_and_mixes_with_no_other():
    x = torch.arange(3.0, device=choose_device(None))
    assert x.device == torch.device(NAME, 0) and (x * torch.tensor(2)).tolist() == [0, 2, 4]
    for misuse in (lambda: x + torch.ones(3), lambda: torch.ones(3)[x.long()], x.numpy):
        with pytest.raises((RuntimeError, TypeError)):
            misuse()


def test_it_counts_operators_waits_and_blocking_uploads():
    x = torch.randn(4, 3, device=NAME)
    with counting() as counts:
        (x.T @ x).relu().view(-1)
        torch.ones(2).to(NAME, non_blocking=True)
    assert counts.operators == [('mm.default', (3, 4), (4, 3)), ('relu.default', (3, 3)), ('_to_copy.default', (2,))]
    assert counts.waits == counts.stalls == []
    for wait in (x.cpu, x.tolist, x.nonzero, x.unique, x.sum().item, lambda: x[x > 0], lambda: bool(x.any())):
        with counting() as counts:
            wait()
        assert len(counts.waits) == 1, wait
    with counting() as counts:
        torch.tensor([1, 2], device=NAME), x[[0, 2]]
    assert len(counts.stalls) == 2, counts


def test_autocast_narrows_products_and_widens_norms():
    layer = torch.nn.Linear(3, 3).to(NAME)
    with autocast(torch.device(NAME), 'bf16'):
        product = layer(torch.ones(2, 3, device=NAME))
        normed = torch.layer_norm(product, [3])
    normed.square().sum().backward()
    assert (product.dtype, normed.dtype, layer.weight.grad.dtype) == (torch.bfloat16, torch.float32, torch.float32)


def test_instances_take_indices_from_the_device():
    repair_data_elements()
    scores = torch.tensor([0.1, 0.9, 0.5], device=NAME)
    instances = InstanceData(scores=scores, names=['a', 'b', 'c'])
    assert instances[scores > 0.3].names == instances[scores.topk(2).indices].names == ['b', 'c']
