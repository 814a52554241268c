"""Line charts as inline SVG. The page's style sheet gives them their look."""

from collections.abc import Mapping, Sequence
from html import escape

import numpy as np
from matplotlib.ticker import MaxNLocator

Points = Sequence[tuple[float, float | None]]

COLOURS = (
    '#1769d2', '#e8710a', '#188a4a', '#d1305c', '#8250df', '#0a9aa8',
    '#a57a00', '#d062c0', '#6b7280', '#7a9a12', '#8a4b2a', '#1b2a6b',
)  # fmt: skip
_WIDTH, _HEIGHT = 440, 260
_LEFT, _RIGHT, _TOP, _BOTTOM = 56, 420, 10, 218
_MOST_POINTS = 300


def line_chart(title: str, series: Mapping[str, Points], x_label: str, *, unit_square: bool = False) -> str:
    """A figure with one line per series, or nothing if there are no finite values. `unit_square` fixes both axes."""
    lines = {name: line for name, points in series.items() if len(line := _finite_and_thinned(points))}
    if not lines:
        return ''
    everything = np.vstack(list(lines.values()))
    high = (1, 1) if unit_square else everything.max(axis=0)
    low = min(0, everything[:, 1].min())
    x_high = high[0] or 1
    x_ticks = MaxNLocator(5, steps=[1, 2, 5, 10], integer=not unit_square).tick_values(0, x_high)
    y_ticks = np.asarray(MaxNLocator(5, steps=[1, 2, 5, 10]).tick_values(low, high[1] if high[1] > low else low + 1))

    def place(x: float, y: float) -> tuple[float, float]:
        up = (y - y_ticks[0]) / (y_ticks[-1] - y_ticks[0])
        return round(_LEFT + x / x_high * (_RIGHT - _LEFT), 1), round(_BOTTOM - up * (_BOTTOM - _TOP), 1)

    parts = [f'<text x="{(_LEFT + _RIGHT) / 2}" y="{_HEIGHT - 6}" text-anchor="middle">{escape(x_label)}</text>']
    for tick in y_ticks:
        y = place(0, tick)[1]
        parts.append(f'<path class="grid" d="M{_LEFT} {y}H{_RIGHT}"/>')
        parts.append(f'<text x="{_LEFT - 6}" y="{y + 4}" text-anchor="end">{tick:.4g}</text>')
    for tick in (tick for tick in x_ticks if tick <= x_high * 1.001):
        parts.append(f'<text x="{place(tick, 0)[0]}" y="{_BOTTOM + 17}" text-anchor="middle">{tick:,.8g}</text>')
    legend = []
    for index, (name, line) in enumerate(lines.items()):
        paint, spots = COLOURS[index % len(COLOURS)], [place(x, y) for x, y in line]
        path = ' '.join(f'{x},{y}' for x, y in spots)
        parts.append(f'<polyline stroke="{paint}" points="{path}"><title>{escape(name)}</title></polyline>')
        if len(spots) <= 20:
            parts += [f'<circle cx="{x}" cy="{y}" r="3" fill="{paint}"/>' for x, y in spots]
        legend.append(f'<span><i style="background:{paint}"></i>{escape(name)}</span>')
    return (
        f'<figure><figcaption>{escape(title)}</figcaption>'
        f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{escape(title)}">{"".join(parts)}</svg>'
        f'<div class="legend">{"".join(legend)}</div></figure>'
    )


def small_curve(caption: str, values: Sequence[float]) -> str:
    """A thumbnail of values between 0 and 1, with the area under them filled."""
    spots = zip(np.linspace(0, 100, len(values)), 70 - 70 * np.asarray(values), strict=True)
    path = ' '.join(f'{x:.0f},{y:.0f}' for x, y in spots)
    return (
        f'<figure><svg viewBox="0 0 100 70" role="img"><polygon points="0,70 {path} 100,70"/></svg>'
        f'<figcaption>{escape(caption)}</figcaption></figure>'
    )


def _finite_and_thinned(points: Points) -> np.ndarray:
    """Average neighbouring points of a long series, which keeps the page small and the trend visible."""
    line = np.array(points, float).reshape(-1, 2)
    line = line[np.isfinite(line).all(axis=1)]
    if len(line) <= _MOST_POINTS:
        return line
    return np.array([part.mean(axis=0) for part in np.array_split(line, _MOST_POINTS)])
