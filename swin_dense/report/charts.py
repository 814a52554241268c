"""Charts, drawn by matplotlib. Titles and legends are HTML, so that names stay text in any script."""

import base64
import io
from collections.abc import Mapping, Sequence
from html import escape
from itertools import cycle

import matplotlib.style
import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Polygon

Points = Sequence[tuple[float, float | None]]

COLOURS = (
    '#1769d2', '#e8710a', '#188a4a', '#d1305c', '#8250df', '#0a9aa8',
    '#a57a00', '#d062c0', '#6b7280', '#7a9a12', '#8a4b2a', '#1b2a6b',
)  # fmt: skip
# matplotlib's defaults first, in place of whatever the user's own settings say.
_STYLE: list = ['default', {
    'svg.fonttype': 'none', 'svg.hashsalt': '', 'font.size': 8, 'axes.grid': True, 'grid.color': '#e3e7ed',
    'axes.edgecolor': '#c5ccd6', 'axes.spines.top': False, 'axes.spines.right': False, 'lines.markersize': 4,
    'axes.labelcolor': '#5b6575', 'xtick.color': '#5b6575', 'ytick.color': '#5b6575', 'axes.formatter.limits': (-3, 7),
}]  # fmt: skip
_MOST_POINTS = 300
_MARK: dict = {'color': '#1c2330', 'linestyle': '--', 'linewidth': 0.8}


@matplotlib.style.context(_STYLE)
def line_chart(
    title: str, series: Mapping[str, Points], x_label: str, *, unit_square: bool = False, mark: float | None = None
) -> str:
    """A figure with one line per series, or nothing if there are no finite values. `unit_square` fixes both axes."""
    lines = {name: line for name, points in series.items() if len(line := _finite_and_thinned(points))}
    if not lines:
        return ''
    figure = Figure((4.4, 2.6))
    axes = figure.add_axes((0.13, 0.16, 0.83, 0.78), xlabel=x_label)
    for index, line in enumerate(lines.values()):
        paint = COLOURS[index % len(COLOURS)]
        axes.plot(*line.T, color=paint, marker='o' if len(line) <= 20 else '', clip_on=False, gid=f'series{index}')
    if mark is not None:
        axes.axvline(mark, **_MARK)
    axes.locator_params('x', nbins=5, integer=not unit_square)
    axes.update_datalim([(0, 0)])
    high = 1 if unit_square else None
    axes.set(xlim=(0, high), ylim=(min(0, axes.dataLim.ymin), high))
    return f'<figure><figcaption>{escape(title)}</figcaption>{_image(figure, title)}{legend(list(lines))}</figure>'


@matplotlib.style.context(_STYLE)
def bar_chart(title: str, values: Mapping[str, float]) -> str:
    """The names are drawn into the picture, so they must be our own words."""
    figure = Figure((4.4, 2))
    axes = figure.add_axes((0.22, 0.02, 0.76, 0.96), xticks=[], xlim=(0, 1.15 * max(values.values()) or 1))
    axes.bar_label(axes.barh(list(values), list(values.values()), color=COLOURS[0]), fmt='%.1f', padding=3)
    axes.invert_yaxis()
    axes.grid(False)
    axes.spines['bottom'].set_visible(False)
    described = ', '.join(f'{name} {value:.1f}' for name, value in values.items())
    return f'<figure><figcaption>{escape(title)}</figcaption>{_image(figure, described)}</figure>'


def legend(names: Sequence[str]) -> str:
    keys = (
        f'<span><i style="background:{paint}"></i>{escape(name)}</span>' for name, paint in zip(names, cycle(COLOURS))
    )
    return f'<div class="legend">{"".join(keys)}</div>'


def small_curves(caption: str, curves: Sequence[np.ndarray], mark: float) -> str:
    """A thumbnail of lines in the unit square."""
    figure = Figure((1.4, 0.9), facecolor='#f3f5f8')
    for values, paint in zip(curves, COLOURS, strict=False):
        figure.add_artist(Line2D(np.linspace(0, 1, len(values)), 0.03 + 0.94 * values, color=paint, linewidth=1))
    figure.add_artist(Line2D([mark, mark], [0, 1], **_MARK))
    return f'<figure>{_image(figure, "")}<figcaption>{escape(caption)}</figcaption></figure>'


def small_curve(caption: str, values: Sequence[float]) -> str:
    """A thumbnail of values between 0 and 1, with the area under them filled. Axes would take ten times as long."""
    figure = Figure((1.4, 0.9), facecolor='#f3f5f8')
    corners = [(0, 0), *zip(np.linspace(0, 1, len(values)), values, strict=True), (1, 0)]
    figure.add_artist(Polygon(corners, facecolor='#b9d3f5', edgecolor=COLOURS[0]))
    return f'<figure>{_image(figure, "")}<figcaption>{escape(caption)}</figcaption></figure>'


def _image(figure: Figure, description: str) -> str:
    file = io.BytesIO()
    figure.savefig(file, format='svg', metadata=dict.fromkeys(('Creator', 'Date', 'Format', 'Type')))
    content = base64.b64encode(file.getvalue()).decode()
    return f'<img alt="{escape(description)}" src="data:image/svg+xml;base64,{content}">'


def _finite_and_thinned(points: Points) -> np.ndarray:
    """Average neighbouring points of a long series, which keeps the page small and the trend visible."""
    line = np.array(points, float).reshape(-1, 2)
    line = line[np.isfinite(line).all(axis=1)]
    if len(line) <= _MOST_POINTS:
        return line
    return np.array([part.mean(axis=0) for part in np.array_split(line, _MOST_POINTS)])
