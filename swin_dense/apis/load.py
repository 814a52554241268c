"""`swin_dense.load`: a checkpoint or an ONNX file as a function from images to results.

Each kind imports its own libraries, so that an ONNX file runs without PyTorch.
"""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from swin_dense.compat.noise import hide_known_warnings
from swin_dense.compat.opencv import explain_missing_libraries
from swin_dense.errors import UserError
from swin_dense.wording import naming_arguments

if TYPE_CHECKING:
    import torch

    from swin_dense.inference.export.runtime import OnnxModel
    from swin_dense.inference.model import Model


def load(
    checkpoint: str | PathLike[str],
    config: str | PathLike[str] | None = None,
    device: 'str | torch.device | None' = None,
    cfg_options: Mapping[str, Any] | None = None,
    precision: str | None = None,
    runtime: str | None = None,
) -> 'Model | OnnxModel':
    """Load a path, a URL, hf://owner/repo, a model zoo name, or the path of an exported .onnx file.

    `config` is needed only for a file that swin_dense did not write. `cfg_options` maps dotted keys to new values.
    `precision` is 'fp32' (the default), 'bf16' or 'fp16'. `runtime` is 'openvino' or 'onnxruntime', for an exported
    file; by default the faster that is installed.
    """
    hide_known_warnings()
    with naming_arguments(('config', 'device', 'cfg_options', 'precision', 'runtime')), explain_missing_libraries():
        return load_model(checkpoint, config, device, cfg_options, precision, runtime)


def load_model(
    checkpoint: str | PathLike[str],
    config: str | PathLike[str] | None = None,
    device: 'str | torch.device | None' = None,
    cfg_options: Mapping[str, Any] | None = None,
    precision: str | None = None,
    runtime: str | None = None,
) -> 'Model | OnnxModel':
    """`load` for the commands, whose messages name flags."""
    if not is_exported(checkpoint, runtime):
        from swin_dense.inference.model import load_checkpoint

        return load_checkpoint(checkpoint, config, device, cfg_options, precision)
    if config is not None or cfg_options:
        raise UserError(f'The settings of {checkpoint} are fixed. Give --config and --cfg-options to export instead.')
    from swin_dense.inference.export.runtime import load_exported

    return load_exported(Path(checkpoint).expanduser(), device, precision, runtime)


def is_exported(checkpoint: str | PathLike[str], runtime: str | None) -> bool:
    """Refuses a `runtime` for anything but an ONNX file."""
    if not (exported := str(checkpoint).lower().endswith('.onnx')) and runtime:
        raise UserError(f'--runtime is for exported .onnx files, and {checkpoint} runs on PyTorch. Leave it out.')
    return exported
