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
    # In fine-tuning, the fate of the model's classes, and whether the file has names to match them with.
    kept_classes: list[str] = field(default_factory=list)
    new_classes: list[str] = field(default_factory=list)
    named_classes: bool = True

    def __str__(self) -> str:
        total = len(self.loaded) + len(self.reset)
        parts = [f'Loaded {len(self.loaded)} of {total} weights from {self.source} ({self.layout} layout)']
        for label, keys in (('resized', self.resized), ('left as initialised', self.reset), ('not used', self.dropped)):
            if keys:
                parts.append(f'{label}: {", ".join(_layers(keys))}')
        return '\n'.join(['; '.join(parts), *self._classes()])

    def _classes(self) -> list[str]:
        fates = {'keep their weights': self.kept_classes, 'start afresh': self.new_classes}
        lines = [f'Classes that {fate}: {name_some(names, 20)}' for fate, names in fates.items() if names]
        if lines and not self.named_classes:
            outcome = 'they are taken to be the same, in the same order' if self.kept_classes else 'none can be matched'
            lines.insert(0, f'The file names no classes, so {outcome}.')
        return lines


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
