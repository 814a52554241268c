"""Which stock classes have a fast twin, and putting the twins into a copy of a config.

A twin has its stock class's arguments, weights and results. Where a setting is beyond its fast paths, it runs the
stock code for that part.
"""

import re
from collections.abc import Iterator, Mapping
from copy import deepcopy
from importlib import import_module
from typing import Any, NamedTuple

from mmengine.config import Config
from torch import nn

from swin_dense.backbone import stock_obstacle
from swin_dense.config.tree import sections
from swin_dense.errors import UserError
from swin_dense.fast.layers import Twin

TWINS = {
    'mmdet': {
        'SwinTransformer': 'SwinDense',
        'GlobalAttention': 'FastGlobalAttention',
        'FasterRCNN': 'FastFasterRCNN',
        'MaskRCNN': 'FastMaskRCNN',
        'CascadeRCNN': 'FastCascadeRCNN',
        'HybridTaskCascade': 'FastHybridTaskCascade',
        'ATSS': 'FastATSS',
        'FCOS': 'FastFCOS',
        'GFL': 'FastGFL',
        'RetinaNet': 'FastRetinaNet',
        'FPN': 'FastFPN',
        'RPNHead': 'FastRPNHead',
        'LeanRPNHead': 'FastLeanRPNHead',
        'LeanCascadeRoIHead': 'FastLeanCascadeRoIHead',
        'ATSSHead': 'FastATSSHead',
        'RetinaHead': 'FastRetinaHead',
        'StandardRoIHead': 'FastStandardRoIHead',
        'CascadeRoIHead': 'FastCascadeRoIHead',
        'HybridTaskCascadeRoIHead': 'FastHybridTaskCascadeRoIHead',
        'SingleRoIExtractor': 'FastSingleRoIExtractor',
        'ConvFCBBoxHead': 'FastConvFCBBoxHead',
        'Shared2FCBBoxHead': 'FastShared2FCBBoxHead',
        'Shared4Conv1FCBBoxHead': 'FastShared4Conv1FCBBoxHead',
        'FCNMaskHead': 'FastFCNMaskHead',
        'HTCMaskHead': 'FastHTCMaskHead',
        'FusedSemanticHead': 'FastFusedSemanticHead',
    },
    'mmseg': {
        'SwinTransformer': 'SwinDense',
        'EncoderDecoder': 'FastEncoderDecoder',
        'UPerHead': 'FastUPerHead',
        'FineUPerHead': 'FastFineUPerHead',
        'FCNHead': 'FastFCNHead',
    },
}
# SwinDense is a class in its own right, with other arguments and other names for its weights.
_STOCK = {twin: stock for table in TWINS.values() for stock, twin in table.items() if twin != 'SwinDense'}
_REGISTERED_BY = {'mmdet': 'swin_dense.det', 'mmseg': 'swin_dense.seg'}
_PART = re.compile(r'model|.*(backbone|neck|head|extractor)(\.\d+)?')
# These constructors give SwinDense's parameters the settings of the stock ones. See engine/param_groups.py.
DEFAULT_CONSTRUCTORS = (None, 'DefaultOptimWrapperConstructor', 'FewGroupsConstructor')

# Modules that are known to take channels-last maps. Many others call `.view`, which fails on them.
_TAKE_ANY_LAYOUT = re.compile(
    r'(torch|swin_dense|mmengine|mmcv\.cnn|mmcv\.ops\.roi_align|mm(det|seg)\.models\.(losses|data_preprocessors?))\..*'
    r'|mm(det|seg)\..*\.((Faster|Mask|Cascade|Sparse)RCNN|HybridTaskCascade'
    r'|(Standard|Sparse)RoIHead|EmbeddingRPNHead|DIIHead|DynamicConv|PPM)'
)


class Replacement(NamedTuple):
    """What is built for one part of a model, and why."""

    key: str
    named: str
    built: str
    reason: str


def stock_name(name: str) -> str:
    """The stock type for the name of a twin neck, head or segmentor. Any other name is returned as it is."""
    scope, dot, bare = name.rpartition('.')
    return scope + dot + _STOCK.get(bare, bare)


def stock_named(model: Mapping[str, Any]) -> Any:
    """A copy of a model's settings that names no twin neck, head or segmentor."""
    model = deepcopy(model)
    for section in sections(model):
        if isinstance(section.get('type'), str):
            section['type'] = stock_name(section['type'])
    return model


def with_twins(config: Config) -> tuple[Any, list[Replacement]]:
    """A copy of `config.model` as it is to be built, and the reason for each part's class."""
    fast = config.get('fast', True)
    if not isinstance(fast, bool):
        raise UserError(f'fast must be True or False, not {fast!r}.')
    model, replacements = deepcopy(config.model), []
    for key, section, scope in _typed_sections(model, 'model', config.default_scope):
        named = section['type']
        section['type'] = stock_name(named)
        if named.rpartition('.')[2] in ('SwinDense', 'SwinAblation'):
            reason = 'named in the config' if fast else _make_plain(section)
        else:
            reason = _replace(config, key, section, scope) if fast else 'fast = False'
        if _PART.fullmatch(key) or section['type'] != named:
            replacements.append(Replacement(key, named, section['type'], reason))
    return model, replacements


def _typed_sections(value: Any, key: str, scope: str) -> Iterator[tuple[str, dict, str]]:
    if isinstance(value, dict):
        scope = value.get('_scope_') or scope
        if isinstance(value.get('type'), str):
            yield key, value, scope
    if isinstance(value, dict | list | tuple):
        for name, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _typed_sections(item, f'{key}.{name}', scope)


def _make_plain(backbone: dict) -> str:
    if backbone.get('attention') == 'triton':
        raise UserError("fast = False rules out the backbone's attention='triton'. Remove one of the two.")
    backbone['attention'] = 'torch'
    return 'fast = False, so it takes its plain path'


def _replace(config: Config, key: str, section: dict, scope: str) -> str:
    """Put the twin into `section` if there is one that covers it. Return the reason either way."""
    prefix, dot, name = section['type'].rpartition('.')
    scope = prefix or scope
    if not (twin := TWINS.get(scope, {}).get(name)):
        return 'it has no twin'
    import_module(_REGISTERED_BY[scope])
    if not import_module(f'{scope}.registry').MODELS.get(name).__module__.startswith((f'{scope}.', 'swin_dense.')):
        return 'another class has been registered under this name'
    if twin != 'SwinDense':
        section['type'] = prefix + dot + twin
    elif reason := _needs_stock_names(config, key) or stock_obstacle(section):
        return reason
    else:
        section.update(type=twin, stock_names=True)
    return 'the twin covers it'


def _needs_stock_names(config: Config, key: str) -> str | None:
    """Why something may look for the stock Swin's layers by name, if it may."""
    if key != 'model.backbone':
        return 'it is part of another model or backbone'
    if (constructor := (config.get('optim_wrapper') or {}).get('constructor')) not in DEFAULT_CONSTRUCTORS:
        return f"{constructor} may go by the names of the stock Swin's parameters"
    for setting in ('activation_checkpointing', 'custom_hooks'):
        if re.search(r'\bstages\.\d|backbone\.stages|w_msa|patch_embed\.projection', repr(config.get(setting))):
            return f'{setting} names layers of the stock Swin'
    return None


def unknown_parts(model: nn.Module) -> list[str]:
    """The classes after the backbone that may rely on contiguous maps, or on predictions in their stock form."""
    backbone = set(getattr(model, 'backbone', nn.Identity()).modules())
    kinds = {type(module) for module in model.modules() if module not in backbone}
    return sorted(k.__name__ for k in kinds if not _TAKE_ANY_LAYOUT.fullmatch(f'{k.__module__}.{k.__name__}'))


def set_output_forms(model: nn.Module, full_outputs: bool) -> None:
    """Have the twins of a built model hand on what stock classes would, wherever other code may rely on that."""
    unknown = bool(unknown_parts(model))
    for module in model.modules():
        if isinstance(module, Twin):
            module.contiguous_outputs = unknown
            module.full_outputs = full_outputs or (unknown and module is not model)
