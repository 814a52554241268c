import os

import pytest
import torch

from swin_dense.fast.choose import SWITCH


@pytest.fixture
def device(monkeypatch):
    """A GPU with TF32 off, or the CPU under Triton's interpreter, where the tests take smaller cases."""
    monkeypatch.setenv(SWITCH, '1')
    if os.environ.get('TRITON_INTERPRET') == '1':
        yield 'cpu'
        return
    if not torch.cuda.is_available():
        pytest.skip('needs a GPU, or TRITON_INTERPRET=1 for a slow run on the CPU')
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield 'cuda'


@pytest.fixture
def gpu(device):
    if device == 'cpu':
        pytest.skip('needs a GPU')
    return device


@pytest.fixture(params=[torch.bfloat16, torch.float16], ids=str)
def half(request, device):
    if device == 'cpu' and request.param == torch.bfloat16:
        pytest.skip("Triton's interpreter cannot compute in bfloat16")
    return request.param
