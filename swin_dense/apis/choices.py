"""Which classes a config builds, which paths they take on a device, and why."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from mmengine.config import Config

from swin_dense.apis.build import build_model
from swin_dense.fast.layers import Twin
from swin_dense.fast.twins import unknown_parts, with_twins
from swin_dense.swin.model import SwinTransformer


def describe_choices(config: Config, device: torch.device) -> Iterator[str]:
    """The lines that `swin-dense doctor CONFIG` prints."""
    model, parts = build_model(config), with_twins(config)[1]
    classes = [(part.key, ' -> '.join(dict.fromkeys([part.named, part.built])), part.reason) for part in parts]
    yield from _table(('Part', 'Class', 'Reason'), classes)

    like, keys = torch.empty(0, device=device), [part.key for part in parts]
    paths: dict[tuple[str, ...], None] = {}
    module: Any
    for name, module in model.named_modules(prefix='model'):
        if isinstance(module, Twin | SwinTransformer):
            # A cascade repeats one section of the config in a list of modules.
            owner = max((key for key in keys if f'{name}.'.startswith(f'{key}.')), key=len)
            paths |= {(owner, *choice): None for choice in module.choices(like)}
    if paths:
        yield from _table(('Part', 'Operation', f'Path on {device}, in float32', 'Reason'), list(paths))
    if any(isinstance(module, Twin) for module in model.modules()) and (unknown := unknown_parts(model)):
        yield f'\nThe twins hand on contiguous maps and bitmap masks, because {", ".join(unknown)} may rely on them.'


def _table(titles: Sequence[str], rows: Sequence[Sequence[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) + 2 for column in zip(titles, *rows, strict=True)]
    yield ''
    for row in (titles, *rows):
        yield ''.join(map(str.ljust, row, widths)).rstrip()
