"""Recognising a state dict's layout from its keys, and rewriting it in the official one.

The result has the backbone under `backbone.`, with the names of the official detection code. An ImageNet model's final
norm is `backbone.norm` and its classifier is `head`. Dense heads keep mmdet's and mmseg's names.
"""

import re
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

Weights = dict[str, Tensor]
Rules = Sequence[tuple[str, str | Callable[[re.Match[str]], str]]]

# Rebuilt from the window size. Saved copies are tied to one window or one image size.
_GEOMETRY = ('relative_position_index', 'attn_mask')
_CLASSIFIER = r'^(head\.fc|head|classifier|fc)\.(weight|bias)$'

_OPENMMLAB: Rules = (
    (r'^stages\.', 'layers.'),
    (r'^patch_embed\.projection\.', 'patch_embed.proj.'),
    (r'\.attn\.w_msa\.', '.attn.'),
    (r'\.ffn\.layers\.0\.0\.', '.mlp.fc1.'),
    (r'\.ffn\.layers\.1\.', '.mlp.fc2.'),
)
_TO_OPENMMLAB: Rules = (
    (r'^layers\.', 'stages.'),
    (r'^patch_embed\.proj\.', 'patch_embed.projection.'),
    (r'\.attn\.', '.attn.w_msa.'),
    (r'\.mlp\.fc1\.', '.ffn.layers.0.0.'),
    (r'\.mlp\.fc2\.', '.ffn.layers.1.'),
)
# timm 0.9 moved each merging layer to the start of the next stage.
_TIMM: Rules = ((r'^layers\.(\d+)\.downsample\.', lambda match: f'layers.{int(match[1]) - 1}.downsample.'),)
_TORCHVISION: Rules = (
    (r'^features\.0\.0\.', 'patch_embed.proj.'),
    (r'^features\.0\.2\.', 'patch_embed.norm.'),
    (r'^features\.([1357])\.', lambda match: f'layers.{int(match[1]) // 2}.blocks.'),
    (r'^features\.([246])\.', lambda match: f'layers.{int(match[1]) // 2 - 1}.downsample.'),
    (r'\.mlp\.0\.', '.mlp.fc1.'),
    (r'\.mlp\.3\.', '.mlp.fc2.'),
)
# Both spellings: the one in saved files, and the one in transformers 5's modules.
_TRANSFORMERS: Rules = (
    (r'^swin\.', ''),
    (r'^embeddings\.patch_embeddings\.projection\.', 'patch_embed.proj.'),
    (r'^embeddings\.norm\.', 'patch_embed.norm.'),
    (r'^embeddings\.position_embeddings$', 'absolute_pos_embed'),
    (r'^encoder\.', ''),
    (r'^layernorm\.', 'norm.'),
    (r'^hidden_states_norms\.stage(\d+)\.', lambda match: f'norm{int(match[1]) - 1}.'),
    (r'\.layernorm_before\.', '.norm1.'),
    (r'\.layernorm_after\.', '.norm2.'),
    (r'\.attention\.(output\.dense|o_proj)\.', '.attn.proj.'),
    (r'\.attention\.self\.(q|k|v)(uery|ey|alue)\.', r'.attn.\1_proj.'),
    (r'\.attention\.(self\.|relative_position_bias\.)?', '.attn.'),
    (r'\.intermediate\.dense\.', '.mlp.fc1.'),
    (r'\.output\.dense\.', '.mlp.fc2.'),
)
_HEADS: Rules = (
    (_CLASSIFIER, r'head.\2'),
    (r'^((decode|auxiliary)_head\..*)\.batch_norm\.', r'\1.bn.'),
    (r'^((decode|auxiliary)_head)\.classifier\.', r'\1.conv_seg.'),
)


def to_official(state_dict: Mapping[str, Tensor]) -> tuple[str, Weights]:
    """The name of the layout, and the weights in the official one. Unknown keys pass through unchanged."""
    weights = {key.removeprefix('module.'): value for key, value in state_dict.items() if not key.endswith(_GEOMETRY)}
    if not any(key.startswith('backbone.') for key in weights):
        weights = {key if re.match(_CLASSIFIER, key) else f'backbone.{key}': value for key, value in weights.items()}
    heads = _rename({key: value for key, value in weights.items() if not key.startswith('backbone.')}, _HEADS)
    layout, backbone = _convert_backbone(backbone_of(weights))
    if 'head.weight' in heads and 'norm0.weight' not in backbone:
        # mmpretrain and SwinClassifier name the classifier's final norm after the last stage.
        backbone = _rename(backbone, [(r'^norm3\.', 'norm.')])
    return layout, {f'backbone.{key}': value for key, value in backbone.items()} | heads


def from_official(weights: Weights, like: Mapping[str, Tensor]) -> Weights:
    """Undo `to_official`: the names and arrangement of the state dict `like`, which is ours or OpenMMLab's."""
    keys = list(like)
    layout, places = to_official({key: torch.tensor(place) for place, key in enumerate(keys)})
    restored = {}
    for key, value in weights.items():
        name = keys[places[key]]
        if layout == 'OpenMMLab' and _is_merging(key, value):
            value = value.unflatten(-1, (2, 2, -1)).transpose(-1, -3).flatten(-3)
        elif key.endswith('absolute_pos_embed') and value.ndim > like[name].ndim:
            value = value.flatten(2).transpose(1, 2)
        restored[name] = value
    return restored


def backbone_of(weights: Weights) -> Weights:
    """The weights under `backbone.`, without that prefix."""
    return {key.removeprefix('backbone.'): value for key, value in weights.items() if key.startswith('backbone.')}


def openmmlab_name(key: str) -> str:
    """What mmdet's and mmseg's Swin call a backbone's weight."""
    return _renamed(key, _TO_OPENMMLAB)


def _convert_backbone(weights: Weights) -> tuple[str, Weights]:
    def has(pattern: str) -> bool:
        return any(re.search(pattern, key) for key in weights)

    if has(r'\.attn\.w_msa\.'):
        return 'OpenMMLab', {key: _reorder_merge(key, value) for key, value in _rename(weights, _OPENMMLAB).items()}
    if has(r'^features\.1\.0\.attn\.'):
        return 'torchvision', _rename(weights, _TORCHVISION)
    if has(r'encoder\.layers\.0\.blocks\.0\.attention\.'):
        return 'transformers', _join_qkv(_rename(weights, _TRANSFORMERS))
    if has(r'^layers\.1\.downsample\.') and not has(r'^layers\.0\.downsample\.'):
        return 'timm', _rename(weights, _TIMM)
    return ('official' if has(r'^layers\.0\.blocks\.') else 'plain'), weights


def _rename(weights: Weights, rules: Rules) -> Weights:
    return {_renamed(key, rules): value for key, value in weights.items()}


def _renamed(key: str, rules: Rules) -> str:
    for pattern, replacement in rules:
        key = re.sub(pattern, replacement, key)
    return key


def _is_merging(key: str, value: Tensor) -> bool:
    return bool(re.match(r'(backbone\.)?layers\.\d+\.downsample\.', key) and value.ndim and value.shape[-1] % 4 == 0)


def _reorder_merge(key: str, value: Tensor) -> Tensor:
    """Put a merging layer's input channels in the official order. The shapes agree either way.

    OpenMMLab unfolds: each channel's four pixels are adjacent, row by row. The official code concatenates four runs
    of all channels, column by column.
    """
    if not _is_merging(key, value):
        return value
    return value.unflatten(-1, (-1, 2, 2)).transpose(-1, -3).flatten(-3)  # channel, row, column -> column, row, channel


def _join_qkv(weights: Weights) -> Weights:
    for key in [key for key in weights if '.q_proj.' in key]:
        parts = [key.replace('.q_proj.', f'.{letter}_proj.') for letter in 'qkv']
        if all(part in weights and weights[part].shape == weights[key].shape for part in parts):
            weights[key.replace('.q_proj.', '.qkv.')] = torch.cat([weights.pop(part) for part in parts])
    return weights
