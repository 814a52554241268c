"""Exporting a checkpoint as one ONNX file, which is written only once it has matched PyTorch."""

from collections.abc import Callable, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from mmengine.config import Config

from swin_dense.apis.export_stock import claim_stock_files, write_stock_files
from swin_dense.config.task import task_of
from swin_dense.errors import UserError
from swin_dense.files import claim_output, write_output
from swin_dense.inference.export.description import Description, Resize
from swin_dense.inference.export.graph import Mismatch, backbone_graph, refuse
from swin_dense.inference.export.write import check, trace
from swin_dense.inference.model import load_checkpoint


def export(
    checkpoint: str | PathLike[str],
    out: str | PathLike[str],
    config: str | PathLike[str] | None = None,
    cfg_options: Mapping[str, Any] | None = None,
    backbone: bool = False,
    say: Callable[[str], object] = print,
) -> None:
    """Write the model, or its `backbone` alone, to `out`. The other arguments are those of `swin_dense.load`."""
    out = Path(out)
    if out.suffix.lower() not in ('.onnx', '.pth') or out.is_dir():
        raise UserError(f'Cannot export to {out}. Name a file that ends in .onnx, or in .pth for mmdet or mmseg.')
    if out.suffix.lower() == '.pth':
        if backbone:
            raise UserError('--backbone is for ONNX files. A .pth file always holds the whole model.')
        claim_stock_files(out)
        return write_stock_files(load_checkpoint(checkpoint, config, 'cpu', cfg_options), out, say)
    claim_output(out, _is_exported)
    model = load_checkpoint(checkpoint, config, 'cpu', cfg_options)
    _take_rgb(model.network.data_preprocessor, model.config)
    reading: dict[str, Any] = {
        'swin_dense_format': 2 if model.reader.scaling or model.tile else 1,
        'reader': model.reader,
    }
    if backbone:
        graph, description = backbone_graph(model.network), Description(task='backbone', **reading)
    else:
        graph = task_of(model.config).export_graph(model.network)
        description = Description(
            task=model.task,
            class_names=list(model.class_names),
            category_ids=model.category_ids,
            resize=_resize_rule(model.config),
            tile=model.tile or None,
            **reading,
            **graph.settings,
        )
    for note in graph.notes:
        say(note)
    content = trace(graph, description)
    say('Comparing ONNX Runtime with PyTorch at sizes that were not traced:')
    try:
        for line in check(graph, content, model.reader):
            say(f'  {line}')
    except Mismatch as error:
        raise UserError(
            f'ONNX Runtime differs from PyTorch: {error}. {out} was not written. '
            'A layer that the shipped configs do not use may not export at a free size.'
        ) from error
    with write_output(out) as file:
        file.write(content)
    say(f'Wrote {out} ({len(content) / 1e6:.0f} MB).')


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
