"""Small tools that many tests share."""

import pytest
import torch


def randomise(module, seed=0):
    """Move every weight off its initial value: zero biases and unit norms hide mistakes."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, tensor in module.state_dict().items():
            if not (tensor.is_floating_point() and tensor.ndim):
                continue
            noise = torch.randn(tensor.shape, generator=generator)
            if name.endswith('running_var') or (tensor.ndim == 1 and name.endswith('weight')):
                tensor.copy_(1 + 0.2 * noise.tanh())
            elif tensor.ndim == 1 or 'bias_table' in name:
                tensor.copy_(0.2 * noise)
            else:
                tensor.copy_(noise * tensor[0].numel() ** -0.5)
    return module


def assert_near(actual, expected, tolerance=1e-4):
    """The largest difference is within `tolerance` of the largest expected value."""
    assert actual.shape == expected.shape
    if expected.numel():
        scale = float(expected.detach().abs().max())
        torch.testing.assert_close(actual, expected.to(actual.dtype), rtol=0, atol=tolerance * scale + 1e-12)


def gradients(outputs, inputs):
    """Gradients of a seeded random projection of the outputs."""
    generator = torch.Generator().manual_seed(1)
    outputs = [outputs] if torch.is_tensor(outputs) else outputs
    total = sum((output * torch.randn(output.shape, generator=generator)).sum() for output in outputs)
    return torch.autograd.grad(total, list(inputs))


def assert_same_function(fast, plain, inputs, tolerance=1e-4):
    """Two functions of no arguments agree in value, with and without autograd, and in their gradients."""
    expected, actual = plain(), fast()
    assert_near(actual, expected, tolerance)
    for ours, theirs in zip(gradients(actual, inputs), gradients(expected, inputs), strict=True):
        assert_near(ours, theirs, tolerance)
    with torch.no_grad():
        assert_near(fast(), expected, tolerance)


def slow(*cases):
    """Cases of a test that only `make test-all` runs."""
    return [pytest.param(case, marks=pytest.mark.slow) for case in cases]
