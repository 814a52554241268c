"""The runtimes behind one interface, and the choice between them. Each is imported without its telemetry."""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from threading import Lock
from typing import Any, ClassVar

import numpy as np

from swin_dense.errors import UserError
from swin_dense.inference.export.description import explain_missing_extra

_FIRST_SIDE = 96


@contextmanager
def without_telemetry() -> Iterator[None]:
    """Import the runtimes in here. Both report their use to their makers by default, from the moment of import."""
    os.environ.setdefault('ORT_DISABLE_TELEMETRY', '1')
    name = 'openvino_telemetry'  # Without it, OpenVINO uses a stub.
    imported, sys.modules[name] = sys.modules.get(name), None  # type: ignore[assignment]
    try:
        with explain_missing_extra():
            yield
    finally:
        del sys.modules[name]
        if imported:
            sys.modules[name] = imported


class Session:
    """Call it with a graph's inputs by name, for its outputs by name."""

    name: ClassVar[str]  # of its package
    title: ClassVar[str]
    metadata: dict[str, str]

    def __init__(self, model: Path | bytes, device: str, precision: str | None, threads: int) -> None:
        """`precision` is 'fp32', 'bf16', or None for the file's own. Zero `threads` leaves them to the runtime."""
        raise NotImplementedError

    def __call__(self, **inputs: np.ndarray) -> dict[str, np.ndarray]:
        raise NotImplementedError


class OpenVino(Session):
    name, title = 'openvino', 'OpenVINO'

    def __init__(self, model: Path | bytes, device: str, precision: str | None, threads: int) -> None:
        if device.partition(':')[0] != 'cpu':
            raise UserError(f'OpenVINO is used on the CPU only, not on {device!r}.')
        with without_telemetry():
            import openvino

        core = openvino.Core()
        has_bf16 = 'BF16' in core.get_property('CPU', 'OPTIMIZATION_CAPABILITIES')
        if precision == 'bf16' and not has_bf16:
            raise UserError('OpenVINO cannot compute in bf16 on this CPU.')
        # Given a path, it would also look for files beside this one.
        graph = core.read_model(model.read_bytes() if isinstance(model, Path) else model)
        if any(
            node.get_type_name() == 'ROIAlign' and node.get_input_partial_shape(1)[1].is_dynamic
            for node in graph.get_ops()
        ):
            raise ValueError('it is a detector from an earlier version')  # Compiling takes seconds to find that out.
        entries = graph.get_rt_info(['framework']).astype(dict) if graph.has_rt_info(['framework']) else {}
        self.metadata = {key: value.astype(str) for key, value in entries.items()}
        # Left alone, it would compute in 16 bits wherever it can. That suits only the rest of an int8 file.
        narrow = precision == 'bf16' or (has_bf16 and self.metadata.get('precision') == json.dumps('int8'))
        settings = {'INFERENCE_PRECISION_HINT': 'bf16' if narrow else 'f32', 'ENABLE_CPU_PINNING': False}
        compiled = core.compile_model(graph, 'CPU', settings | {'INFERENCE_NUM_THREADS': threads})
        self._request, self._lock, self._is_new = compiled.create_infer_request(), Lock(), True
        self._outputs = [_output_name(output) for output in compiled.outputs]

    def __call__(self, **inputs: np.ndarray) -> dict[str, np.ndarray]:
        with self._lock:  # A request holds the buffers of one run.
            # In 2026.5, attention whose first run is over a single token is wrong in all later runs.
            if self._is_new and (images := inputs.get('images')) is not None and max(images.shape[1:3]) < _FIRST_SIDE:
                larger = np.zeros((1, _FIRST_SIDE, _FIRST_SIDE, images.shape[3]), images.dtype)
                self._request.infer(inputs | {'images': larger})
            self._is_new = False
            return dict(zip(self._outputs, self._request.infer(inputs).values(), strict=True))


def _output_name(output: Any) -> str:
    """A tensor also gathers the names of those that were merged into it."""
    return output.get_node().get_friendly_name().removesuffix('/sink_port_0')


class OnnxRuntime(Session):
    name, title = 'onnxruntime', 'ONNX Runtime'

    def __init__(self, model: Path | bytes, device: str, precision: str | None, threads: int) -> None:
        if precision == 'bf16':
            raise UserError('ONNX Runtime cannot compute in bf16.')
        with without_telemetry():
            import onnxruntime

        kind, _, index = device.partition(':')
        providers: list[Any] = ['CPUExecutionProvider']
        if kind == 'cuda' and 'CUDAExecutionProvider' in onnxruntime.get_available_providers():
            providers.insert(0, ('CUDAExecutionProvider', {'device_id': index or '0', 'use_tf32': '0'}))
        elif kind != 'cpu':
            raise UserError(f"ONNX Runtime cannot run on {device!r} here. Use 'cpu', or 'cuda' with onnxruntime-gpu.")
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        self._session = onnxruntime.InferenceSession(model, options, providers)
        self._session.disable_fallback()  # to the CPU, after a run that fails
        if kind != 'cpu' and 'CUDAExecutionProvider' not in self._session.get_providers():
            raise UserError(f'ONNX Runtime cannot start on {device!r}. Install the CUDA and cuDNN that it needs.')
        self.metadata = self._session.get_modelmeta().custom_metadata_map

    def __call__(self, **inputs: np.ndarray) -> dict[str, np.ndarray]:
        names = [output.name for output in self._session.get_outputs()]
        return dict(zip(names, self._session.run(names, inputs), strict=True))


RUNTIMES = {kind.name: kind for kind in (OpenVino, OnnxRuntime)}  # the faster first


def installed_runtimes() -> list[str]:
    if names := list(filter(find_spec, RUNTIMES)):
        return names
    raise UserError("ONNX files need openvino or onnxruntime. Install the extra: pip install 'swin_dense[export]'")


def open_session(
    model: Path | bytes,
    runtime: str | None = None,
    device: str = 'cpu',
    precision: str | None = None,
    threads: int | None = None,
) -> Session:
    """The model on `runtime`, or on the first installed one that can do as asked."""
    if runtime not in (None, *RUNTIMES):
        raise UserError(f'--runtime must be {" or ".join(RUNTIMES)}, not {runtime!r}.')
    # Neither runtime heeds the variable that limits PyTorch.
    limit, reasons = os.environ.get('OMP_NUM_THREADS', ''), []
    for kind in (RUNTIMES[name] for name in ([runtime] if runtime else installed_runtimes())):
        try:
            return kind(model, device, precision, threads or (int(limit) if limit.isdecimal() else 0))
        except UserError as error:
            reasons.append(str(error))
        except Exception as error:  # The runtimes' errors share no narrower class.
            cause = str(error).strip().splitlines()[-1]
            source = model if isinstance(model, Path) else 'the graph'
            reasons.append(f'{kind.title} cannot load {source} ({cause:.200}). Export it again.')
    if precision == 'bf16' and not find_spec(OpenVino.name):
        reasons.append('Install openvino, or leave --precision out.')
    raise UserError(' '.join(reasons))
