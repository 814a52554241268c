"""Forms of a layer's weights that are made once and kept: folded, transformed, narrowed or packed.

PyTorch's version counters miss writes through `.data`, which is how weight averaging swaps its weights in. So each use
checks a fingerprint of the values themselves. That takes one reading of them, and preparing them takes several.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

T = TypeVar('T')

# For each weight that is alive: the fingerprint, and the forms that were made from those values.
_KEPT = WeakIdKeyDictionary()


def prepared(form: object, make: Callable[[], T], weight: Tensor, *others: Tensor | None) -> T:
    """`make()`, which depends only on `form` and the tensors, and returns neither `weight` nor a view of it."""
    with torch.autocast('cpu', enabled=False):
        if isinstance(weight, nn.Parameter):
            others = (_row_sums(weight), *others)
        elif weight not in _KEPT:
            return make()
        fingerprint = torch.cat([weight.new_empty(0), *(other for other in others if other is not None)])
        known, forms = _KEPT.get(weight, (None, {}))
        if known is None or not torch.equal(known, fingerprint):
            _KEPT[weight] = fingerprint, (forms := {})
        if form not in forms:
            forms[form] = make()
        return forms[form]


def constant(weight: Tensor) -> Tensor:
    """Declare that a form which is itself a weight never changes, so that its own forms are kept too."""
    _KEPT[weight] = None, {}
    return weight


def forget(module: nn.Module) -> None:
    """Free the forms of a module's weights."""
    for weight in module.parameters():
        _KEPT.pop(weight, None)


def _row_sums(weight: Tensor) -> Tensor:
    """Weighted at random, so that values which only change places are noticed."""
    rows = weight.flatten(1).float()
    return torch.mv(rows, _random_factors(rows.shape[1]))


@lru_cache(maxsize=128)
def _random_factors(count: int) -> Tensor:
    return 1 + torch.rand(count, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device='cpu')
