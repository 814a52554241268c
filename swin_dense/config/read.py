"""Reading a config with the user's overrides."""

import re
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any
from unittest.mock import patch

from mmengine.config import Config
from mmengine.utils import import_modules_from_strings

from swin_dense.config.keys import KEYS, check_keys, without_variables
from swin_dense.config.shipped import find_config, is_shipped
from swin_dense.config.tree import as_plain, sections
from swin_dense.errors import UserError

# The sections that no constructor checks, and the settings that take effect there though a config may not state them.
_LOOKED_UP = re.compile(r'|(\w+_dataloader|model\.(test|train)_cfg(\.(rpn|rpn_proposal|rcnn|\d+))*)\.')
_LOADER_KEYS = (
    *('batch_size', 'num_workers', 'sampler', 'batch_sampler', 'collate_fn', 'worker_init_fn', 'drop_last', 'timeout'),
    *('persistent_workers', 'pin_memory', 'prefetch_factor', 'multiprocessing_context', 'num_batch_per_epoch'),
)
_OPTIONAL = {'': KEYS, 'dataloader.': _LOADER_KEYS}
_OPTIONAL_IN_MODELS = ('crop_size', 'stride', 'soft_mask_target')
_OURS = ('swin_dense.det', 'swin_dense.seg')


def read_config(source: str | PathLike[str], cfg_options: Mapping[str, Any] | None = None) -> Config:
    """Read a config file, or a shipped config by name. `cfg_options` maps dotted keys to new values.

    The result holds only the keys that take effect, and none of the file's variables.
    """
    path = find_config(source)
    try:
        with patch.object(Config, '_get_cfg_path', _find_base):
            # The task's package takes seconds to import, so that waits until the quick checks have passed.
            file = Config.fromfile(path, import_custom_modules=False)
        texts = [file.text or '', path.read_text('utf-8')]
        settings = as_plain(without_variables(file.to_dict(), texts, is_shipped(path)))
    except UserError:
        raise
    except Exception as error:  # A config is a program, and may fail in any way.
        raise UserError(f'Cannot read the config {path}: {type(error).__name__}: {error}') from error
    for section in sections(settings):
        if section.get('_scope_') == settings.get('default_scope'):
            section.pop('_scope_', None)
    config = Config({'experiment_name': path.stem} | settings)
    override(config, cfg_options)
    check_keys(config)
    teacher = (config.get('model') or {}).get('teacher_config')
    if isinstance(teacher, str) and not Path(teacher).is_file():  # mmdet's own are relative to its repository
        config.model.teacher_config = str(find_config(re.sub('^configs/', 'mmdet::', teacher)))
    wanted = config.get('custom_imports') or {}
    imports = wanted.get('imports') or []
    for module in [imports] if isinstance(imports, str) else imports:
        try:
            if module not in _OURS:
                import_modules_from_strings(module, wanted.get('allow_failed_imports', False))
        except ImportError as error:
            raise UserError(
                f'Cannot import {module}, from custom_imports in {path}. Is it installed, or on PYTHONPATH?'
            ) from error
    return config


def _find_base(base: str, child: str) -> tuple[str, str | None]:
    """A base file and its scope. mmengine 0.10.7 looks for `mmdet::` with `pkg_resources`, which setuptools dropped."""
    library, found, _ = base.partition('::')
    return (str(find_config(base)), library) if found else (str(Path(child).parent / base), None)


def override(config: Config, cfg_options: Mapping[str, Any] | None) -> None:
    """Apply dotted keys."""
    for key, value in (cfg_options or {}).items():
        value = _checked_option(config, key, value)
        try:
            config.merge_from_dict({key: value})
        except (KeyError, TypeError, ValueError) as error:
            raise UserError(f'Cannot set {key}: {error}') from error


def _checked_option(config: Config, key: str, value: Any) -> Any:
    """mmengine would accept a misspelt key, and wherever settings are looked up by name it would then be ignored."""
    present: Any = config
    path = ''
    for name in key.split('.'):
        optional = _OPTIONAL.get(path.rpartition('_')[2], _OPTIONAL_IN_MODELS)
        if isinstance(present, list | tuple) and name.isdecimal() and int(name) < len(present):
            present = present[int(name)]
        elif isinstance(present, Config | Mapping) and name in present:
            present = present[name]
        elif _LOOKED_UP.fullmatch(path) and name not in optional and isinstance(present, Config | Mapping):
            raise UserError(f'Cannot set {key}: there is no {name!r}, only {", ".join(sorted(present))}.')
        else:
            return value
        path += f'{name}.'
    if isinstance(value, str) and isinstance(present, int | float | list | tuple) and key != 'log_level':
        raise UserError(f'Cannot set {key} to the text {value!r}. Give a value like its present one, {present!r:.60}.')
    # `scale=96,64` is read as a list, and mmcv takes only tuples.
    return tuple(value) if isinstance(present, tuple) and isinstance(value, list) else value
