"""Loading a checkpoint of any known layout into a backbone, a classifier or a whole model."""

import logging
import re
from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from swin_dense.errors import UserError
from swin_dense.weights.adapt import embedding_as_grid, resize
from swin_dense.weights.layouts import Weights, backbone_of, to_official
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
) -> Report:
    """Load `checkpoint` into `module` and print one line of coverage. A misfit raises before anything changes.

    A backbone takes the backbone of any file; a whole model needs every weight. Position weights and the patch
    embedding are resized to fit. `mode` changes that:

    - 'exact': nothing may be missing or resized.
    - 'pretrained': a dense model takes only its backbone. Keys that match the backbone's `optional_weights` may be
      absent on either side.
    - 'finetune': layers that depend on the classes keep their present values when the count differs, or when
      `classes` differs from the file's names. Mask, semantic and auxiliary heads that the model lacks are dropped.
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
    weights = _select(weights, module, checkpoint.source)
    report = Report(checkpoint.source, layout)
    state = module.state_dict()
    if mode == 'finetune':
        renamed = bool(classes and checkpoint.classes and [name.strip() for name in classes] != checkpoint.classes)
        _set_aside_for_finetuning(weights, state, module, renamed, report)
    _set_aside_absent(weights, state, module, mode, report)
    state.update(_fit(weights, state, mode, report))
    module.load_state_dict(state)

    logger = logging.getLogger('swin_dense')
    (logger.info if logger.handlers else print)(str(report))
    return report


def _select(weights: Weights, module: nn.Module, source: str) -> Weights:
    """The part of the file that is meant for this kind of module, under the module's names."""
    if newer := [key for key in weights if any(mark in key for mark in _SWIN_V2)]:
        raise UserError(
            f'{source} is a Swin V2 checkpoint (it has {name_some(newer, 2)}). V2 is another architecture: '
            "use Swin V1 weights, such as pretrained='imagenet'."
        )
    if (embedding := 'backbone.absolute_pos_embed') in weights:
        weights[embedding] = embedding_as_grid(weights[embedding])
    if not hasattr(module, 'backbone'):
        return backbone_of(weights)
    if _is_classifier(module):
        return {key.replace('backbone.norm.', 'backbone.norm3.'): value for key, value in weights.items()}
    state = module.state_dict()
    if _is_headless(weights) and not _is_headless(state) and weights.keys() & state.keys():
        raise UserError(
            f'{source} holds a backbone only, with no detection or segmentation heads. '
            f'To train from it, pass --cfg-options model.backbone.pretrained={source}'
        )
    return weights


def _is_classifier(module: nn.Module) -> bool:
    return isinstance(getattr(module, 'head', None), nn.Linear)


def _is_headless(weights: Weights) -> bool:
    return all(key.startswith(('backbone.', 'head.')) for key in weights)


def _set_aside_for_finetuning(
    weights: Weights, state: Weights, module: nn.Module, renamed: bool, report: Report
) -> None:
    """Take out of `weights` the heads that the model lacks, and the layers that belong to other classes."""
    for head in _OPTIONAL_HEADS:
        stored = [key for key in weights if key.startswith(f'{head}.')]
        if stored and not any(key.startswith(f'{head}.') for key in state):
            report.dropped.append(head)
            for key in stored:
                del weights[key]
    for key, value in state.items():
        is_class_layer = key in weights and _CLASS_LAYER.fullmatch(key)
        if is_class_layer and (weights[key].shape != value.shape or (renamed and _follows_classes(module, key))):
            report.reset.append(key)
            del weights[key]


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


def _fit(weights: Weights, state: Weights, mode: str, report: Report) -> Weights:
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
        if len(lines) == 1 and misshapen and all(_CLASS_LAYER.match(entry) for entry in misshapen):
            remedy = "Only the classes differ. Use the data it was trained on, or --load-from (mode='finetune')."
        elif mode == 'finetune':
            remedy += ' To start from its backbone alone, set model.backbone.pretrained to it instead.'
        raise UserError('\n'.join([f'The weights in {report.source} do not fit this model.', *lines, remedy]))
    report.loaded = list(fitted)
    return fitted
