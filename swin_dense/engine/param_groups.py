"""The optimiser's groups of parameters."""

from difflib import get_close_matches
from typing import Any

from mmengine.config import Config
from mmengine.optim import DefaultOptimWrapperConstructor
from mmengine.registry import OPTIM_WRAPPER_CONSTRUCTORS
from torch import nn

from swin_dense.backbone import SwinDense
from swin_dense.config.tree import as_plain
from swin_dense.engine.devices import GUARDED
from swin_dense.engine.muon import MuonAdamW
from swin_dense.engine.optimiser import GuardedOptimWrapper
from swin_dense.errors import UserError
from swin_dense.fast.twins import DEFAULT_CONSTRUCTORS
from swin_dense.weights.layouts import openmmlab_name


@OPTIM_WRAPPER_CONSTRUCTORS.register_module()
class FewGroupsConstructor(DefaultOptimWrapperConstructor):
    """Merges parameters with equal settings. mmengine gives each its own group, which defeats fused optimisers.

    `custom_keys` that were written for mmdet's or mmseg's Swin find the same parameters in `SwinDense`.
    """

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._stock_prefixes: dict[nn.Module, str] = {}

    def add_params(self, params: list[dict], module: nn.Module, prefix: str = '', **options: Any) -> None:
        if isinstance(module, SwinDense) and (module.stock_names or self._has_stock_keys(module, prefix)):
            for name, layer in list(module.named_modules())[1:]:
                self._stock_prefixes[layer] = f'{prefix}.{openmmlab_name(f"{name}.")[:-1]}'
        super().add_params(params, module, self._stock_prefixes.get(module, prefix), **options)
        if not prefix:
            merged: dict[str, dict] = {}
            for group in params:
                settings = {key: value for key, value in group.items() if key != 'params'}
                merged.setdefault(repr(settings), settings | {'params': []})['params'] += group['params']
            params[:] = merged.values()

    def _has_stock_keys(self, backbone: SwinDense, prefix: str) -> bool:
        """Whether a key finds parameters under their stock names only, as after changing a stock config's type."""
        names = [name for name, _ in backbone.named_parameters()]
        own, stock = (' '.join(f'{prefix}.{rename(name)}' for name in names) for rename in (str, openmmlab_name))
        return any(key in stock and key not in own for key in self.paramwise_cfg.get('custom_keys', {}))


def optimiser_settings(config: Config, precision: str = 'fp32') -> dict[str, Any]:
    """`config.optim_wrapper` with few groups, a fused AdamW and our wrapper, where it leaves those open."""
    settings = as_plain(config.optim_wrapper)
    if settings.get('type') == 'AmpOptimWrapper':
        settings.pop('dtype', None)  # `precision` follows it
    if settings.get('type') in GUARDED:
        settings.update(type=GuardedOptimWrapper, precision=precision)
    if settings.get('constructor') in DEFAULT_CONSTRUCTORS:
        settings['constructor'] = 'FewGroupsConstructor'
    optimiser = settings.get('optimizer', {})
    if optimiser.get('type') in ('AdamW', MuonAdamW.__name__) and not optimiser.keys() & {'foreach', 'differentiable'}:
        optimiser.setdefault('fused', True)
    return settings


def check_custom_keys(settings: dict[str, Any], model: nn.Module) -> None:
    """Recipes list parameters that a model may lack, so only a near miss of one of its parts is a mistake."""
    names, parts = ' '.join(name for name, _ in model.named_parameters()), dict(model.named_children())
    for key in (settings.get('paramwise_cfg') or {}).get('custom_keys', {}):
        for meant in [] if key in names or '.' in key else get_close_matches(key, parts.keys() - {key}, 1, 0.85):
            raise UserError(f'custom_keys.{key} matches no parameter. Did you mean {meant}?')
