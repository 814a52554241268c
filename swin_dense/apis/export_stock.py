"""Writing a trained model as a checkpoint and a config that mmdet or mmseg load without swin_dense."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from mmengine.config import Config
from mmengine.registry import MODELS, TRANSFORMS

from swin_dense.apis.build import build_model, building
from swin_dense.backbone import as_stock_swin
from swin_dense.config.tree import as_plain, sections
from swin_dense.config.write import config_text
from swin_dense.errors import UserError
from swin_dense.fast.twins import stock_named
from swin_dense.files import claim_output, write_output
from swin_dense.inference.model import Model
from swin_dense.report.tags import colour
from swin_dense.weights.layouts import from_official, to_official

_DATASETS = {'mmdet': 'CocoDataset', 'mmseg': 'BaseSegDataset'}
_LATER_STAGE = re.compile(r'(?<=mask_head\.)\d+')


def claim_stock_files(out: Path) -> None:
    for path in (out, config := out.with_suffix('.py')):
        claim_output(path)
    if config.exists() and not out.exists():  # Another command wrote it, as `train` does a run's config.py.
        raise UserError(f'{config} is not from this export, and would be replaced. Move it, or choose another name.')


def write_stock_files(model: Model, out: Path, say: Callable[[str], object]) -> None:
    """Write the weights to `out`, and the config for prediction beside it, ending in .py."""
    names = list(model.class_names)
    metainfo = {'classes': names, 'palette': [tuple(map(int, colour(index))) for index in range(len(names))]}
    config = _stock_config(model.config, metainfo)
    # The stock Swin also stores its index buffers, so a model is needed to take them from.
    weights = build_model(Config(config.to_dict() | {'fast': False})).state_dict()
    trained = from_official(to_official(model.network.state_dict())[1], weights)
    # Where the stages share a mask head, each gets a copy.
    weights |= {key: trained[first] for key in weights if (first := _LATER_STAGE.sub('0', key)) in trained} | trained
    text = config_text(config)
    with write_output(out) as file:
        torch.save({'state_dict': dict(weights), 'meta': {'dataset_meta': metainfo, 'cfg': text}}, file)
    with write_output(out.with_suffix('.py')) as file:
        file.write(text.encode())
    say(f'Wrote {out} and {out.with_suffix(".py")}, which {config.default_scope} loads by itself.')


def _stock_config(config: Config, metainfo: dict[str, Any]) -> Config:
    model, pipeline = stock_named(as_plain(config.model)), as_plain(config.test_dataloader.dataset.pipeline)
    if model['backbone']['type'] == 'SwinDense':
        if model['backbone'].get('use_abs_pos_embed'):
            _refuse(config, 'an absolute position embedding that is resized to each image')
        model['backbone'] = as_stock_swin(model['backbone'])
    for head in [head for head in sections(model) if head.get('type') in ('LeanRPNHead', 'LeanCascadeRoIHead')]:
        head['type'], model['train_cfg'] = head['type'].removeprefix('Lean'), None  # They differ in training alone.
        head.pop('one_mask_head', None)
        head.pop('train_cfg', None)
    for step in pipeline:
        if step['type'] == 'ReadImage':
            _load_as_stock(config, step, model['data_preprocessor'])
    with building(config, 'stock model'):
        for registry, part in ((MODELS, model), (TRANSFORMS, pipeline)):
            for section in sections(part):
                with registry.switch_scope_and_registry(None) as scoped:
                    found = scoped.get(section['type']) if 'type' in section else None
                if getattr(found, '__module__', '').startswith('swin_dense.'):
                    _refuse(config, section['type'])
    dataset = {'type': _DATASETS[config.default_scope], 'metainfo': metainfo, 'pipeline': pipeline}
    settings = {'model': model, 'test_pipeline': pipeline, 'test_dataloader': {'dataset': dataset}}
    return Config({'default_scope': config.default_scope} | settings)


def _load_as_stock(config: Config, step: dict[str, Any], preprocessor: dict[str, Any]) -> None:
    """Their loader yields BGR, so the preprocessor takes over the swap that ours makes."""
    if step.get('scaling'):
        _refuse(config, 'images of more than 8 bits, or of other bands than RGB')
    if step.get('channel_order', 'rgb') == 'rgb':
        swapped = preprocessor.pop('rgb_to_bgr', False) or preprocessor.get('bgr_to_rgb', False)
        preprocessor['bgr_to_rgb'] = not swapped
    floats = {'to_float32': True} if step.get('to_float32') else {}
    step.clear()
    step.update(type='LoadImageFromFile', **floats)


def _refuse(config: Config, part: str) -> None:
    raise UserError(f'Cannot write this model for plain {config.default_scope}, which lacks {part}.')
