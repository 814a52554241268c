"""A graph in 8-bit integers, by ONNX Runtime's quantiser. Its standard Q/DQ nodes suit OpenVINO too."""

from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace

import numpy as np
import onnx

from swin_dense.inference.export.sessions import without_telemetry
from swin_dense.inference.export.write import quietly

with without_telemetry():
    from onnxruntime import quantization

_LAYERS = ['Conv', 'MatMul', 'Gemm']


def quantise(model: onnx.ModelProto, inputs: Iterator[dict[str, np.ndarray]]) -> onnx.ModelProto:
    """Calibrate on `inputs`. A layer's weights get a scale for each output channel, and its input one in all."""
    with TemporaryDirectory() as folder, quietly():
        onnx.save(model, path := Path(folder, 'model.onnx'))
        quantization.quantize_static(
            path,
            path,
            SimpleNamespace(get_next=lambda: next(inputs, None)),
            op_types_to_quantize=_LAYERS,
            nodes_to_quantize=_inner_layers(model.graph),
            per_channel=True,
            reduce_range=True,  # x86 processors without VNNI overflow on sums of products with 8-bit weights.
            activation_type=quantization.QuantType.QUInt8,
            # OpenVINO 2026.5 computes UperNet wrongly from quantised outputs, though ONNX Runtime would gain by them.
            extra_options={'OpTypesToExcludeOutputQuantization': _LAYERS, 'QuantizeBias': False},
        )
        return onnx.load(path)


def _inner_layers(graph: onnx.GraphProto) -> list[str]:
    """The layers with weights, except for the first and for those that give scores, boxes or masks."""
    weights = {weight.name for weight in graph.initializer}
    layers = [node.name for node in graph.node if node.op_type in _LAYERS and node.input[1] in weights]
    inner, needed = set(layers[1:]), {output.name for output in graph.output}
    for node in reversed(graph.node):
        if needed.isdisjoint(node.output) or node.op_type == 'Shape':
            continue
        if node.name in inner:
            inner.remove(node.name)
        else:
            needed.update(node.input)
    return sorted(inner)
