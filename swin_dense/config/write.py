"""Writing a config as one Python file."""

from keyword import iskeyword
from pathlib import Path
from typing import Any

from mmengine.config import Config

from swin_dense.config.tree import as_plain
from swin_dense.files import write_output


def write_config(config: Config, path: Path) -> None:
    """Write a config that needs no other file."""
    with write_output(path) as file:
        file.write(config_text(config).encode())


def config_text(config: Config) -> str:
    return ''.join(f'{name} = {_source(value, 0)}\n' for name, value in as_plain(config.to_dict()).items())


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
