"""Which keys of a config take effect. Each of the others is a variable, which is dropped, or a mistake."""

import re
from collections.abc import Iterator, Mapping
from difflib import get_close_matches
from typing import Any

from swin_dense.config.tree import sections
from swin_dense.errors import UserError, logger

_LOADERS = ('train_dataloader', 'val_dataloader', 'test_dataloader')
KEYS = frozenset(
    {
        # mmengine's
        *('model', 'data_preprocessor', 'train_cfg', 'val_cfg', 'test_cfg', 'val_evaluator', 'test_evaluator'),
        *(*_LOADERS, 'optim_wrapper', 'param_scheduler', 'auto_scale_lr', 'default_hooks', 'custom_hooks'),
        *('work_dir', 'experiment_name', 'load_from', 'resume', 'randomness', 'default_scope', 'custom_imports'),
        *('launcher', 'env_cfg', 'model_wrapper_cfg', 'find_unused_parameters', 'sync_bn', 'runner_type', 'compile'),
        *('activation_checkpointing', 'efficient_conv_bn_eval', 'log_level', 'log_processor', 'visualizer'),
        *('vis_backends', 'tta_model', 'tta_pipeline'),
        # ours
        *(
            'data',
            'fast',
            'precision',
            'patience',
            'max_detections',
            'tensorboard',
            'checkpoint_minutes',
            'tta',
            'tile',
        ),
    }
)
# The sections that no constructor checks.
SECTIONS = {
    'auto_scale_lr': {'enable', 'base_batch_size'},
    'custom_imports': {'imports', 'allow_failed_imports'},
    'env_cfg': {'cudnn_benchmark', 'mp_cfg', 'dist_cfg', 'resource_limit'},
    'randomness': {'seed', 'diff_rank_seed', 'deterministic'},
    'tta': {'scales', 'flip'},
}
_CHOICES = {
    'default_scope': ('mmdet', 'mmseg'),
    'fast': (True, False),
    'launcher': ('none', 'pytorch'),
    'log_level': ('DEBUG', 'INFO', 'WARNING', 'ERROR', 'CRITICAL', 10, 20, 30, 40, 50),
    'precision': ('fp32', 'bf16', 'fp16'),
    'resume': (True, False),
    'runner_type': ('Runner',),
    'sync_bn': ('torch',),
}
# The settings that mmdet's and mmseg's heads look up in `model.train_cfg` and `model.test_cfg`, and that mmengine looks
# up in `paramwise_cfg`. Other heads have others, so only a near miss is a mistake.
_LOOKED_UP = """
    allowed_border alpha assigner beta center_ratio conf_thr crop_size filter_low_score filter_thr ga_assigner
    ga_sampler ignore_ratio importance_sample_ratio instance_on iou_thr iou_topk mask_size mask_thr mask_thr_binary
    max_per_image max_per_img min_bbox_size mode neg_pos_ratio nms nms_post nms_pre num_points oversample_ratio
    panoptic panoptic_on pos_weight rcnn reg_assigner rpn rpn_proposal sampler score_thr semantic_on stride top_k topk
    bias_decay_mult bias_lr_mult bypass_duplicate custom_keys dcn_offset_lr_mult dwconv_decay_mult flat_decay_mult
    norm_decay_mult decay_mult lr_mult decay_rate decay_type layer_decay_rate max_norm norm_type clip_value type
""".split()  # noqa: SIM905
# These classes take any argument, and drop what they do not know.
_ARGUMENTS = {
    'CheckpointHook': """
        type priority interval by_epoch save_optimizer save_param_scheduler out_dir max_keep_ckpts save_last save_best
        rule greater_keys less_keys filename_tmpl published_keys save_begin
    """,
    'IoUMetric': 'type ignore_index iou_metrics nan_to_num beta collect_device output_dir format_only prefix',
}
_NUMBERS = ('checkpoint_minutes', 'max_detections', 'patience', 'tile')
_DEFAULT_HOOKS = {'checkpoint': 'CheckpointHook', 'logger': 'LoggerHook'}
# What earlier releases of mmdet and mmseg, and other toolkits, call our keys.
_OTHER_NAMES = {
    'checkpoint_config': 'default_hooks.checkpoint',
    'evaluation': 'val_evaluator',
    'hooks': 'custom_hooks',
    'log_config': 'default_hooks.logger',
    'lr_config': 'param_scheduler',
    'optimizer_wrapper': 'optim_wrapper',
    'resume_from': 'resume',
}


def without_variables(settings: dict[str, Any], texts: list[str], is_shipped: bool) -> dict[str, Any]:
    """The keys that take effect. `texts` is the source of the config's bases, and last its own."""
    own, everything = (re.sub(r'#.*', '', text) for text in (texts[-1], '\n'.join(texts)))

    def is_read(name: str, text: str) -> bool:
        return bool(re.search(rf'(?<![\w.\'"]){re.escape(name)}\b(?!\s*=[^=])|_base_\.{re.escape(name)}\b', text))

    def is_set_in_vain(name: str) -> bool:
        return not is_shipped and bool(re.search(rf'^{re.escape(name)}\s*=', own, re.M)) and not is_read(name, own)

    kept = {key: value for key, value in settings.items() if key in KEYS}
    if is_shipped and 'root' not in kept.get('data', {'root'}):  # a leftover of mmseg 0
        del kept['data']
    for name in [] if is_shipped else sorted(settings.keys() - KEYS):
        meant = _OTHER_NAMES.get(name) or next(iter(get_close_matches(name.lower(), KEYS, n=1, cutoff=0.84)), None)
        if meant and not is_read(name, everything) and name not in ('train_pipeline', 'test_pipeline', 'val_pipeline'):
            raise UserError(f'The config sets {name}, which has no effect. Did you mean {meant}? If not, rename it.')
    if unused := sorted(filter(is_set_in_vain, settings.keys() - KEYS)):
        logger.warning(f'The config sets variables that it never uses, nor can a base file: {", ".join(unused)}.')

    model = kept.get('model')
    if (preprocessor := kept.pop('data_preprocessor', None)) and isinstance(model, dict):
        in_use = model.setdefault('data_preprocessor', preprocessor)
        if is_set_in_vain('data_preprocessor') and in_use | preprocessor != in_use:
            raise UserError('data_preprocessor has no effect beside model.data_preprocessor. Change that one.')
    return kept


def check_keys(config: Any) -> None:
    """Refuse by name what would be ignored, and move `vis_backends` to where it takes effect."""
    for key, choices in _CHOICES.items():
        if config.get(key) is not None and config[key] not in choices:
            raise UserError(f'Cannot use {key}={config[key]!r}. Choose from {", ".join(map(repr, choices[:5]))}.')
    for key, known in SECTIONS.items():
        section = config.get(key) or {}
        if unknown := sorted(section.keys() - known) if isinstance(section, Mapping) else [section]:
            raise UserError(f'{key} takes {", ".join(sorted(known))}, not {unknown[0]!r}.')
    numbers = {key: config.get(key) for key in _NUMBERS} | {
        'randomness.seed': (config.get('randomness') or {}).get('seed')
    }
    for key, value in numbers.items():
        if value is not None and not (isinstance(value, int | float) and 0 <= value < 2**32):
            raise UserError(f'{key} must be a number from 0 to {2**32 - 1}, not {value!r}.')
    for name, hook in (config.get('default_hooks') or {}).items():
        if hook is not None and 'type' not in hook:
            if name not in _DEFAULT_HOOKS:
                raise UserError(f'default_hooks.{name} needs a type.')
            hook['type'] = _DEFAULT_HOOKS[name]
    _check_looked_up(config)
    if 'sampler_seed' in (hooks := config.get('default_hooks') or {}) and hooks['sampler_seed'] is None:
        raise UserError('default_hooks.sampler_seed cannot be removed. For one fixed order, set shuffle=False.')
    # mmengine reads the back ends from the visualizer alone, which a base file has filled in before they are changed.
    if backends := config.pop('vis_backends', None):
        config.visualizer = config.get('visualizer') or {'type': 'Visualizer'}
        present = list(config.visualizer.get('vis_backends') or [])
        backends = [backends] if isinstance(backends, Mapping | str) else backends
        backends = [{'type': backend} if isinstance(backend, str) else backend for backend in backends]
        known = {backend['type'] for backend in present} | ({'LocalVisBackend'} if present else set())
        config.visualizer.vis_backends = present + [backend for backend in backends if backend['type'] not in known]


def _check_looked_up(config: Any) -> None:
    model, groups = config.get('model') or {}, (config.get('optim_wrapper') or {}).get('paramwise_cfg') or {}
    places = {
        'model.train_cfg': list(_untyped(model.get('train_cfg'))),
        'model.test_cfg': list(_untyped(model.get('test_cfg'))),
        'optim_wrapper.clip_grad': [(config.get('optim_wrapper') or {}).get('clip_grad') or {}],
        'optim_wrapper.paramwise_cfg': [groups, *groups.get('custom_keys', {}).values()],
    }
    for place, parts in places.items():
        for name in {str(name) for part in parts for name in part}.difference(_LOOKED_UP):
            for meant in get_close_matches(name, _LOOKED_UP, n=1, cutoff=0.75):
                raise UserError(f'{name} has no effect in {place}. Did you mean {meant}?')
    for part in sections(
        [config.get(key) for key in ('default_hooks', 'custom_hooks', 'val_evaluator', 'test_evaluator')]
    ):
        known = _ARGUMENTS.get(str(part.get('type')), '').split()
        if known and (unknown := [name for name, value in part.items() if name not in known and value is not None]):
            raise UserError(f'{part["type"]} would ignore {unknown[0]}. It takes {", ".join(known[1:])}.')


def _untyped(value: Any) -> Iterator[Mapping[str, Any]]:
    """The sections that no constructor gets."""
    if isinstance(value, Mapping) and 'type' not in value:
        yield value
        value = list(value.values())
    for item in value if isinstance(value, list | tuple) else ():
        yield from _untyped(item)
