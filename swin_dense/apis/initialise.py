"""The weights that a training run starts from."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import replace
from functools import partial
from pathlib import PurePath
from typing import Any

import torch
from mmengine.config import Config
from mmengine.model import initialize
from torch import nn

from swin_dense.apis.build import build_model, read_any_checkpoint, reading_safely
from swin_dense.config.read import read_config
from swin_dense.config.stored import refuse_planted_code
from swin_dense.config.task import task_of
from swin_dense.config.tree import sections
from swin_dense.engine.log import quieten_mmengine
from swin_dense.errors import UserError
from swin_dense.weights.layouts import to_official
from swin_dense.weights.load import check_first_weights, load_weights
from swin_dense.weights.read import Checkpoint
from swin_dense.weights.sources import DownloadError
from swin_dense.weights.zoo import MODELS


def initialise(
    model: Any, config: Config, classes: Sequence[str], read: Callable[[str], Checkpoint] = read_any_checkpoint
) -> None:
    """Give `model` its first weights: those of `load_from`, or else those that its parts name, or else random ones."""
    quieten_mmengine()
    source = config.get('load_from')
    starts = {module: start for module in model.modules() if (start := _start(module, config))}
    if model in starts and not source and not starts[model].get('prefix'):
        source = starts[model]['checkpoint']
    try:
        if not source:
            return _pretrain(model, starts)
        for module in starts:
            _forget_start(module)
        model.init_weights()
        checkpoint = read(source)
    except DownloadError as error:
        if config.get('load_from'):
            raise
        raise UserError(
            f'{error}\nThese are the first weights that the config names. To use a local file, set that `checkpoint` '
            'or `pretrained` to its path, as in --cfg-options model.backbone.init_cfg.checkpoint=FILE. To train from '
            'scratch, set it to None: --cfg-options model.backbone.init_cfg=None (or model.backbone.pretrained=None, '
            'or model.pretrained=None).'
        ) from error
    refuse_planted_code(checkpoint, config.to_dict())
    checkpoint = replace(checkpoint, classes=checkpoint.classes or _zoo_classes(checkpoint.source))
    load_weights(model, checkpoint, 'finetune', classes=classes, wider=class_layers(model, config, len(classes)))


def _zoo_classes(source: str) -> list[str] | None:
    """The classes of a published model, given by its name, its address or the file that was downloaded."""
    for entry in MODELS.values():
        if source == entry.name or PurePath(source).name == PurePath(entry.url).name:
            config = read_config(entry.config)
            return task_of(config).default_classes(config)
    return None


def class_layers(model: nn.Module, config: Config, count: int) -> dict[str, torch.Size]:
    """The weights that change shape when there is one class more, with the shapes that they then have."""
    wider = deepcopy(config)
    for section in sections(wider.model):
        if isinstance(section.get('class_weight'), list | tuple):
            section['class_weight'] = None
    task_of(wider).fit_classes(wider, count + 1)
    with torch.random.fork_rng(devices=[]):
        shapes = {key: value.shape for key, value in build_model(wider).state_dict().items()}
    return {
        key: shapes[key] for key, value in model.state_dict().items() if shapes.get(key, value.shape) != value.shape
    }


def _rules(module: nn.Module) -> list[dict[str, Any]]:
    rules = getattr(module, 'init_cfg', None) or []
    return [rules] if isinstance(rules, dict) else rules


def _start(module: nn.Module, config: Config) -> dict[str, Any] | None:
    """The `Pretrained` entry that applies to `module`."""
    file = getattr(module, 'pretrained', None)
    for rule in _rules(module):
        if rule.get('checkpoint'):
            return rule
    if isinstance(file, str):
        named = [start for start in sections(config.model) if start.get('checkpoint') == file]
        return {'type': 'Pretrained', 'checkpoint': file, 'prefix': named[0].get('prefix') if named else None}
    return None


def _forget_start(module: Any) -> None:
    rest = [rule for rule in _rules(module) if 'checkpoint' not in rule]
    module.init_cfg, module.pretrained = rest or None, None


def _pretrain(model: Any, starts: dict[nn.Module, dict[str, Any]]) -> None:
    """A Swin takes any layout through `load_weights`. Other parts load themselves, since some convert their file."""
    swins = {}
    hooks: dict[nn.Module, Any] = {}

    def check(module: nn.Module, weights: dict[str, Any], prefix: str, *_: Any) -> None:
        if not prefix:
            hooks.pop(module).remove()
            check_first_weights(module, weights, starts[module]['checkpoint'])

    for module, start in starts.items():
        if to_official(module.state_dict())[0] != 'plain':
            swins[module] = getattr(module, '_pretrained_source', str)(start['checkpoint']), start.get('prefix')
            _forget_start(module)
        else:
            hooks[module] = module._register_load_state_dict_pre_hook(partial(check, module))
    with reading_safely():
        model.init_weights()
        for module in list(hooks):  # Many heads override `init_weights` and pass over their `init_cfg`.
            initialize(module, dict(starts[module], type='Pretrained'))
    for module, (source, prefix) in swins.items():
        load_weights(module, read_any_checkpoint(source, prefix), 'pretrained')
