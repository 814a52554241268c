"""The config inside a checkpoint, which is a stranger's data.

mmengine imports dotted type names, mmcv passes the NMS type to `eval`, and some registered classes run a config file
or unpickle a path that their arguments name. So a model is built from a stored config only if each type is a class
from the modules listed here, and no setting could be a path, an address or an expression.
"""

import re
from collections.abc import Iterator, Mapping
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from swin_dense.config.parts import drop_teacher, prediction_steps
from swin_dense.config.tree import as_plain, sections
from swin_dense.errors import UserError
from swin_dense.inference.result import SCORE_THRESHOLD
from swin_dense.weights.read import Checkpoint

_LIBRARIES = {'mmdet': 'swin_dense.det', 'mmseg': 'swin_dense.seg', 'mmpretrain': 'mmpretrain.models'}
_TYPE = re.compile(rf'(({"|".join(_LIBRARIES)})\.)?(?P<name>[A-Za-z]\w*)', re.ASCII)
_WORD = re.compile(r'([\w +-]|\.\d)*', re.ASCII)
_SAFE_MODULES = re.compile(
    r'(swin_dense|torch\.nn|mmcv\.(cnn\.bricks|ops|transforms\.(processing|loading))|mmengine\.(model|utils\.dl_utils)'
    r'|mm(det|seg|pretrain)\.models\.(backbones|necks|layers|utils|losses|data_preprocessors?|detectors|segmentors'
    r'|(dense|roi|seg|decode)_heads|task_modules\.(coders|prior_generators|assigners|samplers))'
    r'|mm(det|seg)\.datasets\.transforms\.(transforms|formatting|loading))(\..*)?'
)
# These fetch or read what their arguments name, or hand their arguments to another library.
_UNSAFE = re.compile(
    r'.*\.(kd_one_stage|lad|d2_wrapper|glip|grounding_dino\w*|atss_vlfusion_head|timm_backbone|hf_backbone|vpd)\.\w+'
    r'|.*\.(Albu|Load(?!ImageFromFile$|(Panoptic)?Annotations$|Objects$|LabelMap$)\w+)'
)
# Types that the part which holds them looks up by itself.
_UNREGISTERED = """
    nms soft_nms RoIAlign SimpleRoIAlign RoIPool DeformRoIPool DeformRoIPoolPack ModulatedDeformRoIPoolPack
    conv interpolation_conv last_conv dilation offset
""".split()  # noqa: SIM905
# These only matter in training, and several of them name files.
_TRAINING_ONLY = ('init_cfg', 'pretrained', 'train_cfg', 'sampler', 'batch_augments')
_DATA_KEYS = ('root', 'task', 'train_split', 'val_split', 'mask_zero', 'mask_255')


def refuse_planted_code(checkpoint: Checkpoint, trusted: Mapping[str, Any]) -> None:
    """Refuse a stored config that names code, unless the user's own config names the same."""
    known = [section.get(key) for section in sections(dict(trusted)) for key in ('type', '_scope_')]
    for section in sections(_stored(checkpoint)):
        name, scope = section.get('type', 'ReLU'), section.get('_scope_', 'mmdet')
        if 'custom_imports' in section or scope not in [*_LIBRARIES, *filter(None, known)]:
            name = section.get('custom_imports', scope)
        elif _TYPE.fullmatch(str(name)) or name in known:
            continue
        raise UserError(f'Refused {checkpoint.source}: its stored config names code ({name!r:.80}). Nothing was run.')


def prediction_settings(checkpoint: Checkpoint) -> dict[str, Any]:
    """The parts of the stored config that prediction needs, once they are known to be safe to build."""
    refuse_planted_code(checkpoint, {})
    stored = _stored(checkpoint)
    if not (isinstance(stored.get('model'), dict) and stored.get('default_scope') in ('mmdet', 'mmseg')):
        raise UserError(
            f'{checkpoint.source} was not written by swin_dense, so it holds no config that can be used. '
            'Name one with --config (in Python, config=...).'
        )
    settings = {name: stored[name] for name in ('default_scope', 'model', 'fast', 'tile') if name in stored}
    settings['test_dataloader'] = {'dataset': {'pipeline': prediction_steps(stored)}}
    if 'bbox_head' in stored['model'] and stored['model'].keys() & {'teacher_config', 'teacher_backbone'}:
        drop_teacher(stored['model'])
    for section in sections(settings):
        section.update(dict.fromkeys(section.keys() & _TRAINING_ONLY))
        section.pop('attention', None)  # It suited the device that trained the model.
        if isinstance(section.get('class_weight'), str):
            section['class_weight'] = None
    for doubt in _doubts(settings):
        raise UserError(
            f'Refused the config stored in {checkpoint.source}: {doubt:.80} is not known to be safe to build. '
            "If you trust it, pass the run's config.py with --config (in Python, config=...)."
        )
    return settings


def evaluation_settings(checkpoint: Checkpoint) -> dict[str, Any]:
    """`prediction_settings`, and how the run read its data folder. Its own data sets and evaluators are not built."""
    settings, stored = prediction_settings(checkpoint), _stored(checkpoint)
    settings |= {name: stored[name] for name in ('max_detections', 'tta') if name in stored}
    settings['data'] = data_settings(checkpoint)
    # It names the default work directory.
    settings['experiment_name'] = re.sub(r'[/\\:\0]|^\.', '_', str(stored.get('experiment_name') or 'model'))
    return settings


def data_settings(checkpoint: Checkpoint) -> dict[str, str]:
    """The run's data folder, and the options for reading it."""
    data = _stored(checkpoint).get('data')
    return {name: data[name] for name in _DATA_KEYS if isinstance(data, dict) and isinstance(data.get(name), str)}


def score_threshold(checkpoint: Checkpoint) -> float:
    """The threshold that gave these weights their best F1 in validation, or the default if the file has none."""
    value = checkpoint.meta.get('score_threshold', SCORE_THRESHOLD)
    if type(value) not in (int, float) or not 0 <= value <= 1:
        raise UserError(f'{checkpoint.source} is damaged: its score_threshold is {value!r:.40}, not from 0 to 1.')
    return float(value)


def _doubts(settings: dict[str, Any]) -> Iterator[str]:
    """The types and values that stand in the way of building `settings`."""
    types = [str(section['type']) for section in sections(settings) if 'type' in section]
    scopes = {name.rpartition('.')[0] for name in types} | {section.get('_scope_') for section in sections(settings)}
    classes = _registered({settings['default_scope'], *scopes})
    for name in types:
        paths = classes.get(name.rpartition('.')[2], [])
        safe = all(_SAFE_MODULES.fullmatch(path) and not _UNSAFE.fullmatch(path) for path in paths)
        if not (safe and (paths or name in _UNREGISTERED)):
            yield name
    yield from (repr(text) for text in _texts(settings) if not _WORD.fullmatch(text))


def _registered(scopes: set[Any]) -> dict[str, list[str]]:
    """Every class that each name may stand for. `Registry.get` would import an unknown name as a module."""
    classes: dict[str, list[str]] = {}
    libraries = [scope for scope in _LIBRARIES if scope in scopes and find_spec(scope)]
    for library in libraries:
        import_module(_LIBRARIES[library])
    for library in ['mmengine', *libraries]:
        for kind in ('MODELS', 'TASK_UTILS', 'TRANSFORMS'):
            registry = getattr(import_module(f'{library}.registry'), kind)
            registry.import_from_location()
            for name, found in registry.module_dict.items():
                classes.setdefault(name, []).append(f'{found.__module__}.{getattr(found, "__name__", name)}')
    return classes


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        value = [item for key, item in value.items() if key != 'type']
    for item in value if isinstance(value, list | tuple) else ():
        yield from _texts(item)


def _stored(checkpoint: Checkpoint) -> Any:
    # Files of mmdet 2 keep their config as Python text under the same key. That is never run.
    stored = checkpoint.meta.get('config')
    return as_plain(stored, f'The config in {checkpoint.source}') if isinstance(stored, Mapping) else {}
