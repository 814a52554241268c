"""What a load did, or why it cannot be done, in words."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field


@dataclass
class Report:
    """The fate of each weight, by key. `loaded` includes `resized`; `reset` weights keep the module's own values."""

    source: str
    layout: str
    loaded: list[str] = field(default_factory=list)
    resized: list[str] = field(default_factory=list)
    reset: list[str] = field(default_factory=list)
    dropped: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        total = len(self.loaded) + len(self.reset)
        parts = [f'Loaded {len(self.loaded)} of {total} weights from {self.source} ({self.layout} layout)']
        for label, keys in (('resized', self.resized), ('left as initialised', self.reset), ('not used', self.dropped)):
            if keys:
                parts.append(f'{label}: {", ".join(_layers(keys))}')
        return '; '.join(parts)


def name_some(keys: list[str], limit: int = 4) -> str:
    """The first few keys, and how many more there are."""
    rest = f' and {len(keys) - limit} more' if len(keys) > limit else ''
    return ', '.join(keys[:limit]) + rest


def _layers(keys: Iterable[str]) -> list[str]:
    """Layer names, with those that differ only in their indices written once, with *."""
    groups: dict[str, set[str]] = {}
    for key in keys:
        layer = re.sub(r'\.(weight|bias)$', '', key)
        groups.setdefault(re.sub(r'(?<=\.)\d+(?=\.|$)', '*', layer), set()).add(layer)
    return [pattern if len(layers) > 1 else layers.pop() for pattern, layers in groups.items()]
