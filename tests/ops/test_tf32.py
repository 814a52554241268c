import pytest
import torch

from swin_dense.ops.tf32 import true_float32


def switches():
    backends = torch.backends
    parts = (backends.cuda.matmul, backends.cudnn.conv)
    return [part.fp32_precision == 'tf32' for part in parts] + [parts[0].allow_tf32, backends.cudnn.allow_tf32]


def test_tf32_is_off_inside_and_as_it_was_afterwards(request):
    request.addfinalizer(lambda: torch.set_float32_matmul_precision('highest'))
    torch.set_float32_matmul_precision('high')
    gpu = torch.device('cuda')
    with pytest.raises(ZeroDivisionError), true_float32(gpu):
        with true_float32(gpu):
            assert not any(switches())
        assert not any(switches())
        raise ZeroDivisionError
    assert all(switches())
