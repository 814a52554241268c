"""`swin_dense.train`, `evaluate` and `export`: the commands as functions, with an argument for each flag.

Each imports its libraries when it is called.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from numbers import Integral, Real
from os import PathLike, fspath
from pathlib import Path
from typing import Any, Literal

from swin_dense.compat.noise import hide_known_warnings
from swin_dense.compat.opencv import explain_missing_libraries
from swin_dense.errors import UserError, check_counts
from swin_dense.wording import naming_arguments

StrPath = str | PathLike[str]
Precision = Literal['fp32', 'bf16', 'fp16']
Task = Literal['boxes', 'instances', 'semantic']
MaskValue = Literal['class', 'ignore']
Metrics = dict[str, float | None]

_COUNTS = ('epochs', 'iters', 'image_size', 'batch_size', 'patience', 'max_detections')
_READING = ('task', 'train_split', 'val_split', 'mask_zero', 'mask_255')


def train(
    config: StrPath | None = None,
    *,
    data: StrPath | None = None,
    work_dir: StrPath | None = None,
    epochs: int | None = None,
    iters: int | None = None,
    minutes: float | None = None,
    image_size: int | None = None,
    lr: float | None = None,
    batch_size: int | None = None,
    seed: int | None = None,
    resume: bool = False,
    load_from: StrPath | None = None,
    patience: int | None = None,
    tensorboard: bool | None = None,
    max_detections: int | None = None,
    device: str | None = None,
    precision: Precision | None = None,
    cfg_options: Mapping[str, Any] | None = None,
    task: Task | None = None,
    train_split: str | None = None,
    val_split: str | None = None,
    mask_zero: MaskValue | None = None,
    mask_255: MaskValue | None = None,
) -> Metrics:
    """Train as `swin-dense train` does, and return the metrics of the last validation.

    Without a `config`, one is chosen from the folder `data`. `epochs`, `iters` or `minutes` sets the length.
    `work_dir` gets best.pth, last.pth and report.html; by default it lies under work_dirs/.
    """
    with _as_command(locals()) as options:
        if seed is not None and not (isinstance(seed, Integral) and 0 <= seed < 2**32):
            raise UserError(f'--seed must be a whole number between 0 and {2**32 - 1}.')
        from swin_dense.apis.train import train

        return train(**options)


def evaluate(
    checkpoint: StrPath,
    config: StrPath | None = None,
    *,
    data: StrPath | None = None,
    work_dir: StrPath | None = None,
    tta: bool = False,
    tile: int | None = None,
    show_dir: StrPath | None = None,
    test_dev: bool = False,
    max_detections: int | None = None,
    device: str | None = None,
    precision: Precision | None = None,
    runtime: Literal['openvino', 'onnxruntime'] | None = None,
    cfg_options: Mapping[str, Any] | None = None,
    task: Task | None = None,
    train_split: str | None = None,
    val_split: str | None = None,
    mask_zero: MaskValue | None = None,
    mask_255: MaskValue | None = None,
) -> Metrics:
    """Score a checkpoint on the validation split of `data` as `swin-dense test` does, and return the metrics.

    `config` is needed only for a checkpoint that does not hold its own. `work_dir` gets the report.
    """
    with _as_command(locals()) as options:
        from swin_dense.apis.evaluate import evaluate

        return evaluate(**options)


def export(
    checkpoint: StrPath,
    out: StrPath,
    config: StrPath | None = None,
    *,
    backbone: bool = False,
    precision: Literal['fp32', 'int8'] | None = None,
    data: StrPath | None = None,
    cfg_options: Mapping[str, Any] | None = None,
    task: Task | None = None,
    train_split: str | None = None,
    val_split: str | None = None,
    mask_zero: MaskValue | None = None,
    mask_255: MaskValue | None = None,
) -> Path:
    """Write NAME.onnx, or NAME.pth for plain mmdet or mmseg, as `swin-dense export` does. Return its path.

    A `precision` of 'int8' is calibrated on the folder `data`, and scored on its validation split.
    """
    with _as_command(locals()) as options:
        from swin_dense.apis.export import export

        export(**options)
    return Path(out)


@contextmanager
def _as_command(arguments: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Do what the command line does around a command, and yield the arguments as the function behind it takes them."""
    options = {name: _plain(value) for name, value in arguments.items() if value is not None or name == 'config'}
    if reading := {name: options.pop(name) for name in _READING if name in options}:
        options['data_options'] = reading
    hide_known_warnings()
    with naming_arguments(set(arguments)), explain_missing_libraries():
        check_counts(**{name: options.get(name) for name in _COUNTS}, tile=options.get('tile') or None)
        yield options


def _plain(value: Any) -> Any:
    """Paths and NumPy's numbers, as from a sweep, in the types that a config and a checkpoint can hold."""
    if isinstance(value, PathLike):
        return fspath(value)
    return value.item() if isinstance(value, Real) and hasattr(value, 'item') else value
