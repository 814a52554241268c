"""Exporting a checkpoint as one ONNX file, which is written only once it has matched PyTorch."""

from collections.abc import Callable, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from mmengine.config import Config

from swin_dense.apis.export_int8 import Int8Export
from swin_dense.apis.export_scoring import path_digest
from swin_dense.apis.export_stock import claim_stock_files, write_stock_files
from swin_dense.config.stored import data_settings, score_threshold
from swin_dense.config.task import task_of
from swin_dense.errors import UserError
from swin_dense.files import claim_output, write_output
from swin_dense.inference.export.description import Description, Resize
from swin_dense.inference.export.graph import Graph, Mismatch, backbone_graph, refuse
from swin_dense.inference.export.write import check, record, serialise
from swin_dense.inference.model import Model, load_checkpoint
from swin_dense.weights.read import Checkpoint, read_checkpoint

_FIXED = {'fast': True, 'precision': 'fp32'}


def export(
    checkpoint: str | PathLike[str],
    out: str | PathLike[str],
    config: str | PathLike[str] | None = None,
    cfg_options: Mapping[str, Any] | None = None,
    backbone: bool = False,
    say: Callable[[str], object] = print,
    *,
    precision: str | None = None,
    data: str | PathLike[str] | None = None,
    data_options: Mapping[str, Any] | None = None,
) -> None:
    """Write the model, or its `backbone` alone, to `out`. A `precision` of 'int8' is calibrated and scored on `data`.

    The other arguments are those of `swin_dense.load`.
    """
    out = Path(out)
    _check_options(out, backbone, precision, data, data_options)
    if out.suffix.lower() == '.pth':
        claim_stock_files(out)
        return write_stock_files(load_checkpoint(checkpoint, config, 'cpu', cfg_options), out, say)
    claim_output(out, _is_exported)
    for key in [key for key, usual in _FIXED.items() if (cfg_options or {}).get(key, usual) != usual]:
        raise UserError(f'An ONNX file is recorded with {key}={_FIXED[key]}. Leave {key} out of --cfg-options.')
    model = load_checkpoint(checkpoint, config, 'cpu', {**(cfg_options or {}), 'fast': True})
    graph, description = _graph_of(model, None if backbone else read_checkpoint(checkpoint))
    int8 = Int8Export(description, out, data, data_options or {}) if data else None
    for note in graph.notes:
        say(note)
    say('Recording the graph, and comparing it with PyTorch at several sizes:')
    recorded = record(graph, model.reader)
    content = serialise(recorded, description)
    try:
        for line in check(graph, content, model.reader):
            say(f'  {line}')
    except Mismatch as error:
        raise UserError(f'{error}. {out} was not written. One of its layers may not export at a free size.') from error
    content = int8.convert(recorded, say) if int8 else content
    with write_output(out) as file:
        file.write(content)
    say(f'Wrote {out} ({len(content) / 1e6:.0f} MB).')


def _check_options(out: Path, backbone: bool, precision: str | None, data: Any, data_options: Any) -> None:
    int8, stock = precision == 'int8', out.suffix.lower() == '.pth'
    mistakes = {
        f'Cannot export to {out}. Name a file that ends in .onnx, or in .pth for mmdet or mmseg.': (
            out.suffix.lower() not in ('.onnx', '.pth') or out.is_dir()
        ),
        f'--precision must be fp32 or int8, not {precision!r}. An fp32 file also runs in bf16: ask on loading it.': (
            precision not in (None, 'fp32', 'int8')
        ),
        '--backbone is for ONNX files. A .pth file always holds the whole model.': stock and backbone,
        '--precision int8 is for ONNX files of whole models, which can be scored.': int8 and (stock or backbone),
        '--precision int8 needs images to calibrate on and labels to score with. Add --data DIR.': int8 and not data,
        '--data and the options for reading it serve --precision int8 only.': (data or data_options) and not int8,
    }
    for message in filter(mistakes.get, mistakes):
        raise UserError(message)


def _graph_of(model: Model, weights: Checkpoint | None) -> tuple[Graph, Description]:
    """Without `weights`, of the backbone alone."""
    _take_rgb(model.network.data_preprocessor, model.config)
    reading: dict[str, Any] = {
        'swin_dense_format': 2 if model.reader.scaling or model.tile else 1,
        'reader': model.reader,
    }
    if weights is None:
        return backbone_graph(model.network), Description(task='backbone', **reading)
    graph = task_of(model.config).export_graph(model.network)
    data_options: Any = {name: value for name, value in data_settings(weights).items() if name != 'root'}
    return graph, Description(
        task=model.task,
        class_names=list(model.class_names),
        category_ids=model.category_ids,
        resize=_resize_rule(model.config),
        tile=model.tile or None,
        best_threshold=score_threshold(weights) if 'score_threshold' in weights.meta else None,
        data_options=data_options,
        held_out=[path_digest(str(name)) for name in weights.meta.get('held_out') or ()],
        **reading,
        **graph.settings,
    )


def _is_exported(path: Path) -> bool:
    with path.open('rb') as file:
        return b'\x12\x0aswin_dense' in file.read(32)  # the field `producer_name`


def _take_rgb(preprocessor: Any, config: Config) -> None:
    """Every file takes RGB. Where the pipeline would have reversed the channels, the preprocessor now does."""
    if any(step.get('channel_order') == 'bgr' for step in config.test_dataloader.dataset.pipeline):
        name = 'channel_conversion' if hasattr(preprocessor, 'channel_conversion') else '_channel_conversion'
        setattr(preprocessor, name, not getattr(preprocessor, name))


def _resize_rule(config: Config) -> Resize | None:
    """All that the test pipeline does to an image, since whoever runs the file must do the same."""
    rule = None
    for step in config.test_dataloader.dataset.pipeline:
        plain = set(step) == {'type', 'scale', 'keep_ratio'} and step['keep_ratio']
        if step['type'] == 'Resize' and plain and rule is None:
            sides = [step['scale']] if isinstance(step['scale'], int) else step['scale']
            rule = Resize(max(sides), min(sides))
        elif step['type'] not in ('ReadImage', 'PackDetInputs', 'PackSegInputs') and step.get('scale_factor') != 1:
            refuse(f'{dict(step)} in its test pipeline')
    return rule
