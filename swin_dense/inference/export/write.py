"""Recording a graph as an ONNX model, and proving it against PyTorch."""

import gc
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from functools import partial
from io import StringIO
from typing import Any

import numpy as np
import torch

from swin_dense import __version__
from swin_dense.compat.many_bands import resize
from swin_dense.data.bands import Reader
from swin_dense.errors import UserError
from swin_dense.inference.export.description import Description, explain_missing_extra
from swin_dense.inference.export.graph import Graph, Mismatch, refuse
from swin_dense.inference.export.sessions import Session, installed_runtimes, open_session

with explain_missing_extra():
    import onnx
    from onnx_ir.passes import common as passes
    from onnxscript import optimizer, rewriter
    from onnxscript.rewriter.rules import common as rules

    from swin_dense.inference.export.operators import OPSET, TRANSLATIONS

_LARGEST_FILE = 2**31  # protobuf's limit
# `torch.export` takes a length of 0 or 1 as fixed, so no map may be that small. No pixels are computed.
_RECORDED = (2, 1000, 1400)
# Batch, height and width. The last stage is one token, less than a window, exactly a window of 7, and several windows.
_CHECKED = ((1, 21, 30), (3, 150, 97), (2, 224, 224), (1, 467, 530))


def record(graph: Graph, reader: Reader) -> onnx.ModelProto:
    if sum(weight.nbytes for weight in graph.module.parameters()) >= _LARGEST_FILE:
        raise UserError('The weights exceed 2 GB, which one ONNX file cannot hold. Export a smaller model.')
    try:
        with torch.no_grad(), quietly():
            model = _translate(graph, reader)
    except UserError:
        raise
    except Exception as error:  # from PyTorch, or from the model's own code on meeting a free size
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        refuse(f'a layer that PyTorch cannot write as ONNX ({str(cause).strip().partition(chr(10))[0]:.200})', error)
    if foreign := {node.op_type for node in model.graph.node if node.domain}:
        raise UserError(f'The model needs operators that are not standard ONNX: {", ".join(sorted(foreign))}.')
    _tidy(model, graph)
    return model


def _translate(graph: Graph, reader: Reader) -> onnx.ModelProto:
    shape = (_RECORDED[0] if graph.batched else 1, *_RECORDED[1:], reader.channels)
    inputs = {'images': torch.zeros(shape, dtype=torch.float32 if reader.scaling else torch.uint8)} | graph.extra_inputs
    # The conditions that PyTorch puts on these sizes do not enter the file. `check` finds any that mattered.
    free = [dict.fromkeys(_image_axes(graph), torch.export.Dim.DYNAMIC), *[None] * len(graph.extra_inputs)]
    program = torch.export.export(graph.module.eval(), tuple(inputs.values()), dynamic_shapes=free, strict=False)
    translated: Any = torch.onnx.export(
        program,
        input_names=list(inputs),
        output_names=list(graph.outputs),
        opset_version=OPSET,
        custom_translation_table=TRANSLATIONS,
        verbose=False,
        optimize=False,
    )
    _simplify(translated.model)
    return translated.model_proto


def _simplify(model: Any) -> None:
    """What matters of the exporter's optimiser, whose search for other patterns takes a third of the time."""
    passes.InlinePass()(model)
    optimizer.fold_constants(model)
    rewriter.rewrite(model, [rules.fuse_batchnorm_into_conv_rule, rules.remove_optional_bias_from_conv_rule])
    passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    passes.DeduplicateInitializersPass()(model)
    passes.CommonSubexpressionEliminationPass()(model)  # A stage's blocks then share their windows' order.
    passes.NameFixPass()(model)


def _image_axes(graph: Graph) -> dict[int, str]:
    return {1: 'height', 2: 'width'} | ({0: 'batch'} if graph.batched else {})


def _tidy(model: onnx.ModelProto, graph: Graph) -> None:
    """Name the free axes, and drop the exporter's notes: they hold stack traces with the paths of this computer."""
    body = model.graph
    axes = {'images': _image_axes(graph)} | graph.outputs
    for value in (*body.input, *body.output):
        for axis, name in axes.get(value.name, {}).items():
            value.type.tensor_type.shape.dim[axis].dim_param = name
    for part in (body, *body.node, *body.input, *body.output, *body.initializer):
        del part.metadata_props[:]
    del body.value_info[:]  # A runtime would take the exporter's conditions on the sizes for facts.


@contextmanager
def quietly() -> Iterator[None]:
    """Without the libraries' chatter, and without collecting garbage among their many small objects."""
    level, collecting = logging.root.manager.disable, gc.isenabled()
    logging.disable(logging.ERROR)
    gc.disable()
    try:
        with warnings.catch_warnings(action='ignore'), redirect_stderr(StringIO()):
            yield
    finally:
        logging.disable(level)
        if collecting:
            gc.enable()


def serialise(model: onnx.ModelProto, description: Description) -> bytes:
    model.producer_name, model.producer_version = 'swin_dense', __version__
    onnx.helper.set_model_props(model, description.to_metadata())
    return model.SerializeToString()


def check(graph: Graph, content: bytes, reader: Reader) -> Iterator[str]:
    """One line for each comparison, on each runtime that is installed. Raises `Mismatch` at the first that fails."""
    sessions = [open_session(content, name, precision='fp32') for name in installed_runtimes()]
    for count, height, width in _CHECKED:
        images = probe_images(count if graph.batched else 1, height, width, reader)
        case = f'{len(images)} x {height}x{width}'
        with torch.no_grad():
            expected = graph.reference(images)
        for session in sessions:
            try:
                yield f'{session.title}, {case}: {graph.compare(partial(_run, session, images=images), expected)}'
            except Mismatch as error:
                raise Mismatch(f'{session.title} differs from PyTorch: at {case}, {error}') from error


def _run(session: Session, **inputs: np.ndarray) -> dict[str, np.ndarray]:
    try:
        return session(**inputs)
    except Exception as error:  # The runtimes' errors share no narrower class.
        raise Mismatch(f'the graph does not run: {error}') from error


def probe_images(count: int, height: int, width: int, reader: Reader | None = None) -> np.ndarray:
    """Seeded noise at several scales. Flat areas would give tied scores, which two runtimes may rank differently."""
    reader = reader or Reader()
    random = np.random.default_rng([height, width])

    def noise(side: int) -> np.ndarray:
        return resize(random.uniform(0, 255, (side, side, reader.channels)), (width, height))

    images = np.stack([np.mean([noise(side) for side in (3, 9, 40, 200)], 0) for _ in range(count)])
    return images.astype(np.float32 if reader.scaling else np.uint8)
