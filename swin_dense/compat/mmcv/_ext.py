"""Installed as `mmcv._ext`, the module that holds mmcv's compiled operators where it has them."""

from collections.abc import Callable
from typing import Any, NoReturn

from swin_dense.compat import operators, plain_operators
from swin_dense.compat.engine import repair_operator_search
from swin_dense.errors import UserError

repair_operator_search()  # for programs that import mmdet or mmseg, and nothing of ours


def __getattr__(name: str) -> Callable[..., Any]:
    """Answer to every operator name, because `mmcv.ops` checks for all of them when it is imported."""
    if name.startswith('__'):
        raise AttributeError(name)
    if operator := getattr(operators, name, None) or getattr(plain_operators, name, None):
        return operator

    def missing(*args: Any, **kwargs: Any) -> NoReturn:
        raise UserError(f'The mmcv operator {name!r} needs a compiled mmcv: swin_dense has no version of it.')

    return missing
