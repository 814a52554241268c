"""ONNX files from the TorchScript tracer, as release 0.1 and the code after it wrote them. Never regenerate them."""

import lzma
from pathlib import Path

import numpy as np
import pytest

import swin_dense
from swin_dense.errors import UserError

HERE = Path(__file__).parent


@pytest.mark.parametrize('name', ['0.1_det', '0.1_seg', 'traced_det', 'traced_seg'])
def test_they_predict_as_their_checkpoints_did(tmp_path, name):
    path, task = tmp_path / 'model.onnx', name[-3:]
    path.write_bytes(lzma.decompress((HERE / f'released/{name}.onnx.xz').read_bytes()))
    expected, model = np.load(HERE.parent / f'engine/format_1/{task}/predicted.npz'), swin_dense.load(path)
    result = model(expected['image'])
    for key in set(expected) - {'image', 'features'}:
        np.testing.assert_allclose(np.asarray(getattr(result, key), float), expected[key], atol=2e-3)
    assert model.score_threshold == 0.3
    if model.runtime != 'openvino':  # It cannot compile these detectors.
        with pytest.raises(UserError, match=r'OpenVINO cannot load .* Export it again'):
            swin_dense.load(path, runtime='openvino')
