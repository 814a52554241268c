"""Loading a checkpoint of any known layout into a backbone, a classifier or a whole model."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from swin_dense.errors import UserError, logger
from swin_dense.weights.adapt import embedding_as_grid, resize, spread_channels
from swin_dense.weights.classes import carry_classes, match_classes
from swin_dense.weights.layouts import Weights, backbone_of, from_official, to_official
from swin_dense.weights.read import Checkpoint, as_checkpoint, read_checkpoint
from swin_dense.weights.report import Report, name_some
from swin_dense.weights.sources import Source

MODES = ('auto', 'exact', 'pretrained', 'finetune')

_OUTPUT_NORM = re.compile(r'(backbone\.)?norm\d?\.(weight|bias)')
_CLASS_LAYER = re.compile(r'(.*\.(fc_cls|fc_reg|conv_logits|conv_seg|atss_cls)|head)\.(weight|bias)')
_OPTIONAL_HEADS = ('roi_head.mask_head', 'roi_head.semantic_head', 'auxiliary_head')
_SWIN_V2 = ('logit_scale', 'cpb_mlp', 'continuous_position_bias_mlp')


def load_weights(
    module: nn.Module,
    checkpoint: Source | Checkpoint | Mapping[str, Any],
    mode: str = 'auto',
    *,
    classes: Sequence[str] | None = None,
    wider: Mapping[str, Sequence[int]] | None = None,
) -> Report:
    """Load `checkpoint` into `module` and print one line of coverage. A misfit raises before anything changes.

    A backbone takes the backbone of any file; a whole model needs every weight. Position weights and the patch
    embedding are resized to fit. `mode` changes that:

    - 'exact': nothing may be missing or resized.
    - 'pretrained': a dense model takes only its backbone. Keys that match the backbone's `optional_weights` may be
      absent on either side.
    - 'finetune': layers that depend on the classes keep their present values when the count differs, or when
      `classes` differs from the file's names. Mask, semantic and auxiliary heads that the model lacks are dropped.
      `wider` has the shapes of those layers with one class more, by key. With it, the classes that the file names
      too keep their weights. Without it, the layers are those of the shipped models' heads.
    """
    if mode not in MODES:
        raise UserError(f'Unknown mode {mode!r}. Choose from {", ".join(MODES)}.')
    if isinstance(checkpoint, Mapping):
        checkpoint = as_checkpoint(checkpoint, 'the state dict')
    elif not isinstance(checkpoint, Checkpoint):
        checkpoint = read_checkpoint(checkpoint)
    if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
        module = module.module
    if mode == 'pretrained' and not _is_classifier(module):
        module = getattr(module, 'backbone', module)

    layout, weights = to_official(checkpoint.state_dict)
    if newer := [key for key in weights if any(mark in key for mark in _SWIN_V2)]:
        raise UserError(
            f'{checkpoint.source} is a Swin V2 checkpoint (it has {name_some(newer, 2)}). V2 is another architecture: '
            "use Swin V1 weights, such as pretrained='imagenet'."
        )
    weights = _select(weights, module)
    report = Report(checkpoint.source, layout)
    own = module.state_dict()
    prefix = '' if hasattr(module, 'backbone') else 'backbone.'
    state = _select(to_official(own)[1], module)
    if not prefix and not _is_classifier(module) and _is_headless(weights, state):
        raise UserError(
            f'{checkpoint.source} holds a backbone only, with no detection or segmentation heads. '
            f'To train from it, pass --cfg-options model.backbone.pretrained={checkpoint.source}'
        )
    usual = (key for key in state if _CLASS_LAYER.fullmatch(key) and _follows_classes(module, key))
    class_layers = dict.fromkeys(usual) if wider is None else wider
    if mode == 'finetune':
        _set_aside_heads(weights, state, report)
        _fit_classes(weights, state, module, class_layers, checkpoint.classes or (), classes or (), report)
    _set_aside_absent(weights, state, module, mode, report)
    fitted = {prefix + key: value for key, value in _fit(weights, state, mode, class_layers, report).items()}
    if _is_classifier(module):
        fitted = {key.replace('backbone.norm3.', 'backbone.norm.'): value for key, value in fitted.items()}
    module.load_state_dict(own | from_official(fitted, own))
    _say(report)
    return report


def check_first_weights(module: nn.Module, weights: Weights, source: str) -> None:
    """Fit, in place, the `weights` that a part other than a Swin is about to load, and refuse a misfit.

    Configs add layers to ImageNet networks (offsets, attention, output norms). So a weight may be missing if the file
    has no layer of that name anywhere. The first layer may not, nor half of all.
    """
    state = {key: value for key, value in module.state_dict().items() if value.is_floating_point()}
    if not weights.keys() & state.keys():
        weights.update(backbone_of(weights))
    for key in weights.keys() - module.state_dict().keys():
        del weights[key]
    report, known, first = Report(source, 'plain'), _words(*weights), next(iter(state))
    if first in weights and state[first].ndim == 4 and weights[first].shape[1] != state[first].shape[1]:
        weights[first] = spread_channels(weights[first].float(), state[first].shape[1])
        report.resized.append(first)
    if first in weights and 2 * sum(map(torch.numel, weights.values())) > sum(map(torch.numel, state.values())):
        absent = [key for key in state if key not in weights]
        report.reset = [key for key in absent if _words(key) - known or _OUTPUT_NORM.fullmatch(key)]
    _fit({key: weights[key] for key in state if key in weights}, state, 'exact', (), report)
    weights.update({key: value for key, value in module.state_dict().items() if key not in weights})
    _say(report)


def _words(*keys: str) -> set[str]:
    return {word for key in keys for word in re.sub(r'\d', '', key).split('.')}


def _say(report: Report) -> None:
    (logger.info if logger.handlers else print)(str(report))


def _select(weights: Weights, module: nn.Module) -> Weights:
    """The part of the weights that is meant for this kind of module."""
    if (embedding := 'backbone.absolute_pos_embed') in weights:
        weights[embedding] = embedding_as_grid(weights[embedding])
    if not hasattr(module, 'backbone'):
        return backbone_of(weights)
    if _is_classifier(module):
        return {key.replace('backbone.norm.', 'backbone.norm3.'): value for key, value in weights.items()}
    return weights


def _is_classifier(module: nn.Module) -> bool:
    return isinstance(getattr(module, 'head', None), nn.Linear)


def _is_headless(weights: Weights, state: Weights) -> bool:
    """Whether the file holds the model's backbone, and none of its heads."""
    bare = [all(key.startswith(('backbone.', 'head.')) for key in side) for side in (weights, state)]
    return bare == [True, False] and bool(weights.keys() & state.keys())


def _set_aside_heads(weights: Weights, state: Weights, report: Report) -> None:
    """Take out of `weights` the heads that the model lacks."""
    for head in _OPTIONAL_HEADS:
        stored = [key for key in weights if key.startswith(f'{head}.')]
        if stored and not any(key.startswith(f'{head}.') for key in state):
            report.dropped.append(head)
            for key in stored:
                del weights[key]


def _fit_classes(
    weights: Weights,
    state: Weights,
    module: nn.Module,
    class_layers: Mapping[str, Sequence[int] | None],
    stored: Sequence[str],
    classes: Sequence[str],
    report: Report,
) -> None:
    """Rearrange the layers that belong to other classes, or take them out of `weights` if nothing can be kept."""
    names, origins = [name.strip() for name in classes], match_classes(stored, classes)
    renamed = bool(names and stored and names != list(stored))
    known = [name for name, origin in zip(names, origins, strict=True) if origin is not None]
    layers = {key: wider for key, wider in class_layers.items() if key in weights}
    for key, wider in layers.items():
        if renamed or weights[key].shape != state[key].shape:
            value = weights.pop(key)
            carried = carry_classes(module, key, value, wider, stored, names) if wider and known else None
            if carried is None:
                report.reset.append(key)
            else:
                weights[key] = carried
    if any(key in weights for key in layers):
        report.kept_classes = known if stored else [] if report.reset else names
    report.new_classes = [name for name in names if name not in report.kept_classes]
    report.named_classes = bool(stored)


def _follows_classes(module: nn.Module, key: str) -> bool:
    """Whether a prediction layer has outputs for each of the data set's classes."""
    *path, layer, _ = key.split('.')
    head = module.get_submodule('.'.join(path))
    if layer == 'fc_reg':
        return not getattr(head, 'reg_class_agnostic', False)
    # HTC's semantic branch has its own list of stuff classes.
    return 'semantic_head' not in path and not getattr(head, 'class_agnostic', False)


def _set_aside_absent(weights: Weights, state: Weights, module: nn.Module, mode: str, report: Report) -> None:
    """Account for the keys that may exist on one side only."""
    optional = getattr(module, 'optional_weights', ()) if mode == 'pretrained' else ()
    # ImageNet files have no output norms, and the official dense training starts them afresh.
    fresh_norms = mode != 'exact' and not hasattr(module, 'backbone')
    for key in [key for key in weights if key not in state]:
        if _OUTPUT_NORM.fullmatch(key):
            del weights[key]
        elif any(mark in key for mark in optional):
            report.dropped.append(key)
            del weights[key]
    for key in state:
        if key in weights:
            continue
        if key.endswith('.num_batches_tracked'):
            # A counter that older files lack, and that no output depends on.
            weights[key] = state[key]
        elif (fresh_norms and _OUTPUT_NORM.fullmatch(key)) or any(mark in key for mark in optional):
            report.reset.append(key)


def _fit(weights: Weights, state: Weights, mode: str, class_layers: Collection[str], report: Report) -> Weights:
    """The weights in the module's shapes. Whatever is still unaccounted for is an error."""
    fitted, misshapen = {}, []
    for key in [key for key in state if key in weights]:
        value, shape = weights[key], state[key].shape
        if value.shape == shape:
            fitted[key] = value
        elif mode != 'exact' and (resized := resize(key, value, shape)) is not None:
            fitted[key] = resized
            report.resized.append(key)
        else:
            misshapen.append(f'{key} (file {tuple(value.shape)}, model {tuple(shape)})')
    misfits = {
        'Missing from the file': [key for key in state if key not in weights and key not in report.reset],
        'Not in the model': [key for key in weights if key not in state],
        'Of another shape': misshapen,
    }
    if lines := [f'  {label}: {name_some(keys)}' for label, keys in misfits.items() if keys]:
        remedy = 'Use the config that the checkpoint was trained with, or a checkpoint of this architecture.'
        if len(lines) == 1 and misshapen and all(entry.split()[0] in class_layers for entry in misshapen):
            remedy = "Only the classes differ. Use the data it was trained on, or --load-from (mode='finetune')."
        elif mode == 'finetune':
            remedy += ' To start from its backbone alone, set model.backbone.pretrained to it instead.'
        raise UserError('\n'.join([f'The weights in {report.source} do not fit this model.', *lines, remedy]))
    report.loaded = list(fitted)
    return fitted
