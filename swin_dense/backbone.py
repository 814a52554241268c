"""`SwinDense`: the Swin Transformer as an mmengine backbone, for mmdet and mmseg alike."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from swin_dense.compat.opencv import explain_missing_libraries
from swin_dense.errors import UserError
from swin_dense.swin.ablations import BiasOnlyAttention, NoBiasAttention, SlidingAttention, replace_attention
from swin_dense.swin.archs import ARCHS, Arch, find_arch
from swin_dense.swin.model import SwinTransformer
from swin_dense.weights.layouts import backbone_of, to_official
from swin_dense.weights.load import load_weights
from swin_dense.weights.report import name_some
from swin_dense.weights.zoo import imagenet_source

with explain_missing_libraries():
    from mmengine.registry import MODELS

    from swin_dense.compat.engine import repair_checkpoint_loading, repair_operator_search

repair_checkpoint_loading()
repair_operator_search()

# Arguments of mmdet's and mmseg's Swin that all published models leave at these values.
_FIXED = {
    'patch_size': 4,
    'strides': (4, 2, 2, 2),
    'qkv_bias': True,
    'qk_scale': None,
    'patch_norm': True,
    'drop_rate': 0,
    'attn_drop_rate': 0,
    'act_cfg': {'type': 'GELU'},
    'norm_cfg': {'type': 'LN'},
}
# Their other arguments, which mean the same here and have the same defaults.
_FIRST_WEIGHTS = {'pretrained', 'init_cfg', 'convert_weights'}
_SHARED = {
    *('embed_dims', 'depths', 'num_heads', 'window_size', 'in_channels', 'out_indices', 'mlp_ratio', 'drop_path_rate'),
    *('use_abs_pos_embed', 'pretrain_img_size', 'with_cp', 'frozen_stages'),
}


# The root registry serves both scopes. The name differs from theirs, because their own classes would shadow it.
@MODELS.register_module()
class SwinDense(SwinTransformer):
    """A `SwinTransformer` that is sized by name and knows where its first weights come from.

    Args:
        arch: 'tiny', 'small', 'base' or 'large'. `embed_dims`, `depths` and `num_heads` override it.
        pretrained: 'imagenet', 'imagenet1k', 'imagenet22k' or any checkpoint. Nothing is read before `init_weights`,
            which runners call only when training starts.
        init_cfg: `dict(type='Pretrained', checkpoint=...)`, used where `pretrained` is None.
        convert_weights: has no effect, because layouts are recognised from their keys.
        stock_names: the optimiser's `custom_keys` mean the names that mmdet's and mmseg's Swin give the parameters.
    """

    def __init__(
        self,
        arch: str = 'tiny',
        pretrained: str | None = None,
        init_cfg: dict | None = None,
        embed_dims: int | None = None,
        depths: Sequence[int] | None = None,
        num_heads: Sequence[int] | None = None,
        convert_weights: bool = False,
        stock_names: bool = False,
        **arguments: Any,
    ) -> None:
        for name in _FIXED.keys() & arguments.keys():
            if reason := _departure(name, arguments.pop(name)):
                raise UserError(f'{reason}.')
        named = find_arch(arch)
        size = Arch(embed_dims or named.embed_dims, tuple(depths or named.depths), tuple(num_heads or named.num_heads))
        super().__init__(*size, **arguments)
        if init_cfg and not (isinstance(init_cfg, dict) and init_cfg.get('type') == 'Pretrained'):
            raise UserError(f"SwinDense takes init_cfg=dict(type='Pretrained', checkpoint=...), not {init_cfg}.")
        self.size, self.stock_names = size, stock_names
        self.pretrained = pretrained or (init_cfg['checkpoint'] if init_cfg else None)

    def init_weights(self) -> None:
        if self.pretrained:
            load_weights(self, self._pretrained_source(self.pretrained), mode='pretrained')

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *arguments: Any) -> None:
        """Serve mmengine's loader too, which would only warn about another layout and leave the weights random."""
        stored = {key.removeprefix(prefix): state_dict.pop(key) for key in list(state_dict) if key.startswith(prefix)}
        if stored:
            weights = backbone_of(to_official(stored)[1])
            misfits = [
                key
                for key, value in self.state_dict().items()
                if (weights[key].shape != value.shape if key in weights else not key.startswith('norm'))
            ]
            if misfits:
                raise UserError(
                    f'These backbone weights are missing from the checkpoint or have another shape: '
                    f"{name_some(misfits)}. To resize position tables, pass the file as the backbone's `pretrained`."
                )
            state_dict.update({prefix + key: value for key, value in weights.items()})
        super()._load_from_state_dict(state_dict, prefix, *arguments)

    def _pretrained_source(self, pretrained: str) -> str:
        if pretrained not in ('imagenet', 'imagenet1k', 'imagenet22k'):
            return pretrained
        for name, size in ARCHS.items():
            if size == self.size:
                return imagenet_source(name, self.window_size, pretrained)
        raise UserError(f'There are no ImageNet weights for {self.size}. Set pretrained to a checkpoint or to None.')


def _departure(name: str, value: Any) -> str | None:
    if isinstance(value, dict):
        value = {key: item for key, item in value.items() if (key, item) != ('requires_grad', True)}
    if (tuple(value) if isinstance(value, list) else value) == _FIXED[name]:
        return None
    return f'SwinDense supports only {name}={_FIXED[name]!r}, as in the published models, not {value!r}'


def stock_obstacle(settings: Mapping[str, Any]) -> str | None:
    """Why `SwinDense` cannot stand in for mmdet's or mmseg's Swin with these settings, or None if it can."""
    for name, value in settings.items():
        if name in _FIXED and (reason := _departure(name, value)):
            return reason
        if name not in {*_FIXED, *_SHARED, *_FIRST_WEIGHTS, 'type', '_scope_'}:
            return f'{name} is no argument of the stock Swin'
    if settings.get('use_abs_pos_embed'):
        return 'SwinDense keeps its absolute position embedding in another shape'
    start = settings.get('init_cfg')
    if start and not (isinstance(start, Mapping) and start.get('type') == 'Pretrained' and 'checkpoint' in start):
        return "SwinDense takes only init_cfg=dict(type='Pretrained', checkpoint=...)"
    return None


def as_stock_swin(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings of mmdet's or mmseg's Swin that equals this `SwinDense`, without its first weights."""
    given = {name: value for name, value in settings.items() if name in {*_SHARED, *_FIXED} and value is not None}
    return {'type': 'SwinTransformer'} | find_arch(settings.get('arch', 'tiny'))._asdict() | given


@MODELS.register_module()
class SwinAblation(SwinDense):
    """The variants in the paper's ablation tables.

    Args:
        shift: whether every second block shifts its windows.
        position: 'relative', 'none', 'absolute', 'absolute+relative' or 'bias_only' (no query-key term).
        sliding: centre a window on each token.
    """

    def __init__(self, shift: bool = True, position: str = 'relative', sliding: bool = False, **arguments: Any) -> None:
        variants = {
            'relative': SlidingAttention if sliding else None,
            'absolute+relative': None,
            'absolute': NoBiasAttention,
            'none': NoBiasAttention,
            'bias_only': BiasOnlyAttention,
        }
        if position not in variants or (sliding and position != 'relative'):
            raise UserError(f"position must be one of {list(variants)}, and 'relative' with sliding; got {position!r}.")
        variant = variants[position]
        arguments['use_abs_pos_embed'] = 'absolute' in position
        if variant:
            if arguments.get('attention') == 'triton':
                raise UserError("The Triton kernel does not cover this ablation. Use attention='auto'.")
            arguments['attention'] = 'torch'
        super().__init__(**arguments)
        self.shift = shift
        # ImageNet files of the default model may start a variant, though they differ in these weights.
        self.optional_weights = ['absolute_pos_embed']
        if variant is NoBiasAttention:
            self.optional_weights.append('relative_position_bias_table')
        if variant:
            replace_attention(self, variant)

    def shift_for(self, grid: Tensor) -> int:
        return super().shift_for(grid) if self.shift else 0
