"""Walking through a config as plain data."""

from collections.abc import Iterator, Mapping
from os import PathLike, fspath
from typing import Any

from swin_dense.errors import UserError


def sections(value: Any) -> Iterator[dict[str, Any]]:
    """Every dict in `value`, at any depth."""
    if isinstance(value, dict):
        yield value
        value = list(value.values())
    if isinstance(value, list | tuple):
        for item in value:
            yield from sections(item)


def as_plain(value: Any, key: str = 'config') -> Any:
    """A copy in built-in types, which `torch.load(weights_only=True)` reads and `repr` writes."""
    if isinstance(value, Mapping):
        return {name: as_plain(item, f'{key}.{name}') for name, item in value.items()}
    if isinstance(value, list | tuple | range):
        items = [as_plain(item, f'{key}.{index}') for index, item in enumerate(value)]
        return tuple(items) if isinstance(value, tuple) else items
    if isinstance(value, PathLike):
        return fspath(value)
    for kind in (bool, int, float, str):
        if isinstance(value, kind):
            return kind(value)
    if value is not None:
        raise UserError(
            f'{key} is a {type(value).__name__}. Use numbers, text, lists and dicts, and name types as text.'
        )
    return None


def differences(old: Any, new: Any, key: str) -> Iterator[str]:
    """One phrase for each setting in which two configs differ."""
    if isinstance(old, Mapping) and isinstance(new, Mapping):
        for name in dict.fromkeys([*old, *new]):
            yield from differences(old.get(name), new.get(name), f'{key}.{name}' if key else name)
    elif isinstance(old, list | tuple) and isinstance(new, list | tuple) and len(old) == len(new):
        for index, pair in enumerate(zip(old, new, strict=True)):
            yield from differences(*pair, f'{key}.{index}')
    elif old != new:
        yield f'{key} (was {old!r:.60}, now {new!r:.60})'


def value_at(tree: Any, key: str) -> Any:
    """What a dotted `key` names, or None."""
    for name in key.split('.'):
        tree = (tree[int(name)] if isinstance(tree, list | tuple) else tree.get(name)) if tree else None
    return tree
