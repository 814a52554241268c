"""Further contenders of the inference suite: stock networks on the runtimes, and our exported files."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import onnx
import torch
from mmengine.config import Config
from msgspec.structs import replace
from torch import nn

from swin_dense.apis.export import export
from swin_dense.benchmark.sides import batch_reader, build_side
from swin_dense.benchmark.timing import Settings, Work
from swin_dense.config.task import task_of
from swin_dense.engine.devices import autocast
from swin_dense.inference.export.decode import label_map
from swin_dense.inference.export.operators import OPSET, TRANSLATIONS
from swin_dense.inference.export.runtime import OnnxModel, load_exported
from swin_dense.inference.export.sessions import open_session
from swin_dense.inference.export.write import quietly, serialise
from swin_dense.inference.result import Result

Paths = Callable[[int], list[str]]  # the images of a round


def export_stock(config: Config, weights: Path, image: str, out: Path) -> None:
    """A segmenter's whole network, or a detector's backbone and neck: mmdet's heads cannot be exported.

    The file takes the size of `image` only, which suits the runtimes best.
    """
    config, model = build_side('stock', config, weights, 'cpu')
    parts = nn.Sequential(*filter(None, (getattr(model, name, None) for name in ('backbone', 'neck', 'decode_head'))))
    inputs = model.data_preprocessor(batch_reader(config)([image]))['inputs']
    options: dict[str, Any] = {'opset_version': OPSET, 'custom_translation_table': TRANSLATIONS, 'verbose': False}
    with torch.no_grad(), quietly():
        torch.onnx.export(parts.eval(), (inputs,), out, input_names=['maps'], external_data=False, **options)


def stock_on(
    runtime: str, path: Path, read_config: Callable[[], Config], weights: Path, paths: Paths, settings: Settings
) -> Work:
    """A segmenter's logits become labels by our code, which is quicker than mmseg's."""
    session = open_session(path, runtime, settings.device, settings.precision, torch.get_num_threads())
    config, model = build_side('stock', read_config(), weights, settings.device)
    read, model = batch_reader(config), model.eval()
    model.extract_feat = lambda maps: tuple(
        torch.from_numpy(level).to(maps.device) for level in session(maps=maps.cpu().numpy()).values()
    )

    def segment(images: list[str]) -> Result:
        batch = model.data_preprocessor(read(images))
        (logits,), sample = model.extract_feat(batch['inputs']), batch['data_samples'][0]
        labels = label_map(logits[0].cpu().numpy(), batch['inputs'].shape[2:], sample.ori_shape, model.align_corners)
        return Result(class_names=[], label_map=labels)

    @torch.no_grad()
    def detect(images: list[str]) -> Any:
        with autocast(torch.device(settings.device), settings.precision):
            return model.test_step(read(images))[0]

    if hasattr(model, 'decode_head'):
        return Work(segment, paths, lambda result: result)
    return Work(detect, paths, lambda output: task_of(config).to_result(output, []))


def export_ours(name: str, weights: Path, options: dict[str, Any], out: Path) -> None:
    export(weights, out, name, options, say=lambda line: None)


def quantise_ours(path: Path, images: list[str], out: Path) -> None:
    """Untrained weights have no score to lose, so this calibrates on a few images and scores none."""
    from swin_dense.inference.export.quantise import quantise  # needs ONNX Runtime

    about = load_exported(path, runtime='onnxruntime').description
    inputs = (about.inputs(about.feed(about.reader.read(image))[None]) for image in images)
    out.write_bytes(serialise(quantise(onnx.load(path), inputs), replace(about, precision='int8')))


def ours_on(runtime: str | None, path: Path, precision: str | None, paths: Paths, settings: Settings) -> Work:
    model = OnnxModel(open_session(path, runtime, settings.device, precision, torch.get_num_threads()), str(path))
    return Work(model, paths, lambda results: results[0])
