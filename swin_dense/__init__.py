"""Detection and segmentation with the Swin Transformer.

The public names load on first use, so that importing the package costs nothing.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from swin_dense.apis.calls import evaluate, export, train
    from swin_dense.apis.load import load
    from swin_dense.errors import UserError
    from swin_dense.inference.result import Result
    from swin_dense.swin.classifier import SwinClassifier
    from swin_dense.weights.load import load_weights

__version__ = '0.2.1'
__all__ = ['Result', 'SwinClassifier', 'UserError', 'evaluate', 'export', 'load', 'load_weights', 'train']

_HOMES = {
    'Result': 'inference.result',
    'SwinClassifier': 'swin.classifier',
    'UserError': 'errors',
    'evaluate': 'apis.calls',
    'export': 'apis.calls',
    'load': 'apis.load',
    'load_weights': 'weights.load',
    'train': 'apis.calls',
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f'module {__name__!r} has no attribute {name!r}')
    return getattr(import_module(f'{__name__}.{_HOMES[name]}'), name)


def __dir__() -> list[str]:
    return [*__all__, *(name for name in globals() if name.startswith('__'))]
