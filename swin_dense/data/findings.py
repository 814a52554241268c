"""Collecting what the user should know about a data folder, each kind of thing once."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from swin_dense.data.spec import Finding, Level, relative_path

LEVELS = ('error', 'warning', 'note')
# Each error needs a remedy of its own, so several of a kind are spelt out. What was cleaned needs only one example.
SPELT_OUT = {'error': 10, 'warning': 1, 'note': 1}


@dataclass
class _Group:
    examples: list[Finding] = field(default_factory=list)
    places: list[str] = field(default_factory=list)


class Findings:
    def __init__(self, root: Path) -> None:
        self.root = root
        self._groups: dict[tuple[Level, object], _Group] = {}

    def report(self, level: Level, file: str | Path, message: str, kind: str | None = None, at: str = '') -> None:
        """Record a finding. Those that share a `kind`, a plural such as 'missing images', are counted together.

        `at` is the place in the file, such as 'line 3', and begins the sentence that `message` ends.
        """
        group = self._groups.setdefault((level, kind or (file, message)), _Group())
        if len(group.examples) < (SPELT_OUT[level] if kind else 1):
            group.examples.append(Finding(level, str(self.root / file), f'{at} {message}'.lstrip()))
        if kind:
            name = file if isinstance(file, str) else relative_path(file, self.root)
            group.places.append(f'{name} {at}'.rstrip())

    def has_errors(self) -> bool:
        return any(level == 'error' for level, _ in self._groups)

    def as_list(self) -> list[Finding]:
        """Everything reported, errors first."""
        findings = []
        for (level, kind), group in self._groups.items():
            places, shown = tuple(group.places), len(group.examples)
            if len(places) <= shown:
                findings += group.examples
            elif level == 'error':
                message = f'{len(places) - shown} more {kind}: {listing(places[shown:])}.'
                findings += [*group.examples, Finding(level, str(self.root), message, places[shown:])]
            else:
                message = f'{group.examples[0].message} In all, {len(places)} {kind}: {listing(places)}.'
                findings.append(replace(group.examples[0], message=message, places=places))
        return by_level(findings)


def by_level(findings: Sequence[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda finding: LEVELS.index(finding.level))


def listing(places: Sequence[str], shown: int = 5) -> str:
    distinct = list(dict.fromkeys(places))
    rest = f' and {len(distinct) - shown} more, which `check-data --json` lists' if len(distinct) > shown else ''
    return ', '.join(distinct[:shown]) + rest
