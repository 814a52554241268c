"""Reading a config with the user's overrides, and writing one out."""

import re
from collections.abc import Mapping
from keyword import iskeyword
from os import PathLike
from pathlib import Path
from typing import Any

from mmengine.config import Config
from mmengine.utils import import_modules_from_strings

from swin_dense.config.shipped import find_config
from swin_dense.config.tree import as_plain
from swin_dense.errors import UserError
from swin_dense.files import write_atomically

# The sections that no constructor checks, and the settings that take effect there though a config may not state them.
_LOOKED_UP = re.compile(
    r'|(\w+_dataloader|tta|auto_scale_lr|model\.(test|train)_cfg(\.(rpn|rpn_proposal|rcnn|\d+))*)\.'
)
_OPTIONAL = {
    *('checkpoint_minutes', 'custom_hooks', 'env_cfg', 'find_unused_parameters', 'load_from', 'max_detections'),
    *('patience', 'precision', 'tensorboard', 'work_dir', 'crop_size', 'stride', 'soft_mask_target'),
}
_OURS = ('swin_dense.det', 'swin_dense.seg')


def read_config(source: str | PathLike[str], cfg_options: Mapping[str, Any] | None = None) -> Config:
    """Read a config file, or a shipped config by name. `cfg_options` maps dotted keys to new values."""
    path = find_config(source)
    try:
        # The task's package takes seconds to import, so that waits until the quick checks have passed.
        settings = as_plain(Config.fromfile(path, import_custom_modules=False).to_dict())
    except UserError:
        raise
    except Exception as error:  # A config is a program, and may fail in any way.
        raise UserError(f'Cannot read the config {path}: {type(error).__name__}: {error}') from error
    config = Config({'experiment_name': path.stem} | settings)
    override(config, cfg_options)
    imports = config.get('custom_imports', {}).get('imports', [])
    for module in [imports] if isinstance(imports, str) else imports:
        try:
            if module not in _OURS:
                import_modules_from_strings(module)
        except ImportError as error:
            raise UserError(f'Cannot import {module}, from custom_imports in {path}. Is it on PYTHONPATH?') from error
    return config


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
        if isinstance(present, list | tuple) and name.isdecimal() and int(name) < len(present):
            present = present[int(name)]
        elif isinstance(present, Config | Mapping) and name in present:
            present = present[name]
        elif _LOOKED_UP.fullmatch(path) and name not in _OPTIONAL and isinstance(present, Config | Mapping):
            raise UserError(f'Cannot set {key}: there is no {name!r}, only {", ".join(sorted(present))}.')
        else:
            return value
        path += f'{name}.'
    if isinstance(value, str) and isinstance(present, int | float | list | tuple):
        raise UserError(f'Cannot set {key} to the text {value!r}. Give a value like its present one, {present!r:.60}.')
    # `scale=96,64` is read as a list, and mmcv takes only tuples.
    return tuple(value) if isinstance(present, tuple) and isinstance(value, list) else value


def write_config(config: Config, path: Path) -> None:
    """Write a config that needs no other file."""
    text = ''.join(f'{name} = {_source(value, 0)}\n' for name, value in as_plain(config.to_dict()).items())
    with write_atomically(path) as file:
        file.write(text.encode())


def _source(value: Any, depth: int) -> str:
    """Python source for a plain value. mmengine expands {{...}} even inside strings, so braces there are escaped."""
    if isinstance(value, dict) and all(str(key).isidentifier() and not iskeyword(key) for key in value):
        brackets, items = ('dict(', ')'), [f'{key}={_source(item, depth + 1)}' for key, item in value.items()]
    elif isinstance(value, dict):
        brackets, items = ('{', '}'), [f'{_source(key, 0)}: {_source(item, depth + 1)}' for key, item in value.items()]
    elif isinstance(value, list | tuple):
        brackets = ('[', ']') if isinstance(value, list) else ('(', ')')
        items = [_source(item, depth + 1) for item in value]
    elif isinstance(value, float) and repr(value) in ('inf', '-inf', 'nan'):
        return f"float('{value}')"
    else:
        return repr(value).replace('{', r'\x7b')
    line = ', '.join(items) + (',' if isinstance(value, tuple) and len(items) == 1 else '')
    if len(line) > 96 - 4 * depth or '\n' in line:
        line = ''.join(f'\n{"    " * (depth + 1)}{item},' for item in items) + f'\n{"    " * depth}'
    return brackets[0] + line + brackets[1]
