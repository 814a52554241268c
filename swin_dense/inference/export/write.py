"""Tracing a graph into the bytes of an ONNX file, and proving them against PyTorch."""

import warnings
from collections.abc import Iterator
from io import BytesIO

import numpy as np
import torch

from swin_dense import __version__
from swin_dense.compat.many_bands import resize
from swin_dense.data.bands import Reader
from swin_dense.errors import UserError
from swin_dense.inference.export.description import Description, explain_missing_extra
from swin_dense.inference.export.graph import Graph, Mismatch, refuse
from swin_dense.inference.export.runtime import Session

with explain_missing_extra():
    import onnx

OPSET = 17  # the first with LayerNormalization
_LARGEST_FILE = 2**31  # protobuf's limit
_TRACED = (1, 136, 200)
# Batch, height and width. The last stage is one token, less than a window, exactly a window of 7, and several windows.
_CHECKED = ((1, 21, 30), (3, 150, 97), (2, 224, 224), (1, 467, 530))


def trace(graph: Graph, description: Description) -> bytes:
    if sum(weight.nbytes for weight in graph.module.parameters()) >= _LARGEST_FILE:
        raise UserError('The weights exceed 2 GB, which one ONNX file cannot hold. Export a smaller model.')
    try:
        model = onnx.load_from_string(_record(graph, description.reader))
    except torch.onnx.OnnxExporterError as error:
        refuse(f'a layer that PyTorch cannot write as ONNX ({str(error).splitlines()[0]:.200})')
    if foreign := {node.op_type for node in model.graph.node if node.domain}:
        raise UserError(f'The model needs operators that are not standard ONNX: {", ".join(sorted(foreign))}.')
    model.producer_name, model.producer_version = 'swin_dense', __version__
    onnx.helper.set_model_props(model, description.to_metadata())
    return model.SerializeToString()


def _record(graph: Graph, reader: Reader) -> bytes:
    inputs = {'images': torch.from_numpy(probe_images(*_TRACED, reader))} | graph.extra_inputs
    axes = {1: 'height', 2: 'width'} | ({0: 'batch'} if graph.batched else {})
    file = BytesIO()
    # The tracer warns at each of mmdet's assertions on a shape. `check` finds any size that was really frozen.
    with torch.no_grad(), warnings.catch_warnings(action='ignore'):
        torch.onnx.export(
            graph.module.eval(),
            tuple(inputs.values()),
            file,  # type: ignore[arg-type]
            input_names=list(inputs),
            output_names=list(graph.outputs),
            dynamic_axes={'images': axes} | graph.outputs,
            opset_version=OPSET,
            # The TorchScript tracer records sizes as arithmetic, with no conditions on their values.
            dynamo=False,
        )
    return file.getvalue()


def check(graph: Graph, content: bytes, reader: Reader) -> Iterator[str]:
    """One line for each comparison at a size that was not traced. Raises `Mismatch` at the first that fails."""
    session = Session(content)

    def run(**inputs: np.ndarray) -> dict[str, np.ndarray]:
        try:
            return session(**inputs)
        except Exception as error:  # ONNX Runtime's errors share no narrower class.
            raise Mismatch(f'the graph does not run: {error}') from error

    for count, height, width in _CHECKED:
        images = probe_images(count if graph.batched else 1, height, width, reader)
        case = f'{len(images)} x {height}x{width}'
        try:
            with torch.no_grad():
                lines = list(graph.compare(run, images))
        except Mismatch as error:
            raise Mismatch(f'at {case}, {error}') from error
        yield from (f'{case}: {line}' for line in lines)


def probe_images(count: int, height: int, width: int, reader: Reader | None = None) -> np.ndarray:
    """Seeded noise at several scales. Flat areas would give tied scores, which two runtimes may rank differently."""
    reader = reader or Reader()
    random = np.random.default_rng([height, width])

    def noise(side: int) -> np.ndarray:
        return resize(random.uniform(0, 255, (side, side, reader.channels)), (width, height))

    images = np.stack([np.mean([noise(side) for side in (3, 9, 40, 200)], 0) for _ in range(count)])
    return images.astype(np.float32 if reader.scaling else np.uint8)
