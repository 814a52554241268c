"""Scores as people read them: from 0 to 100, as papers give them. Files keep each evaluator's own scale."""

import math
import re
from collections.abc import Mapping
from numbers import Integral

# The names under which our metrics, mmdet's and mmseg's give a score from 0 to 1, and one from 0 to 100.
_FRACTION = re.compile(r'(^|[/_])(m?AP|AR|recall@)|_precision$|(^|/)(precision|recall|F1)$')
_PERCENTAGE = re.compile(r'(^|/)([ma]?(IoU|Dice|Acc|Fscore|Precision|Recall)|accuracy|[PSR]Q(_th|_st)?)$')


def percentage(name: str, value: float | None) -> float | None:
    """The score from 0 to 100. None if it is missing, or if its name does not tell its scale."""
    if value is None or not math.isfinite(value):
        return None
    return 100.0 * value if _FRACTION.search(name) else value if _PERCENTAGE.search(name) else None


def as_text(name: str, value: float | None) -> str:
    if value is None or not math.isfinite(value):
        return 'n/a'
    if (score := percentage(name, value)) is not None:
        return f'{score:.1f}'
    if name.endswith('threshold'):
        return f'{value:g}'
    return f'{value:,}' if isinstance(value, Integral) else f'{value:.3f}'


def in_words(scores: Mapping[str, float | None]) -> str:
    return ', '.join(f'{name} {as_text(name, value)}' for name, value in scores.items())


def table(rows: Mapping[str, Mapping[str, float | None]]) -> str:
    columns = list(next(iter(rows.values()), []))
    width = max(map(len, rows), default=0)
    lines = [['', *columns], *([name, *(as_text(key, row[key]) for key in columns)] for name, row in rows.items())]
    widths = [max(map(len, cells)) + 2 for cells in zip(*lines, strict=True)][1:]
    return '\n'.join(f'  {name:<{width}}' + ''.join(map(str.rjust, cells, widths)) for name, *cells in lines)


def weakest_first(rows: Mapping[str, Mapping[str, float | None]]) -> list[str]:
    """The classes by their first score, and last those that have none."""

    def first_score(name: str) -> float:
        scores = (percentage(key, value) for key, value in rows[name].items() if percentage(key, 0) is not None)
        return math.inf if (score := next(scores, None)) is None else score

    return sorted(rows, key=first_score)
