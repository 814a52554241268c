"""Line charts, drawn by matplotlib. Titles and legends are HTML, so that names stay text in any script."""

import base64
import io
from collections.abc import Mapping, Sequence
from html import escape

import matplotlib.style
import numpy as np
from matplotlib.figure import Figure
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


@matplotlib.style.context(_STYLE)
def line_chart(title: str, series: Mapping[str, Points], x_label: str, *, unit_square: bool = False) -> str:
    """A figure with one line per series, or nothing if there are no finite values. `unit_square` fixes both axes."""
    lines = {name: line for name, points in series.items() if len(line := _finite_and_thinned(points))}
    if not lines:
        return ''
    figure, legend = Figure((4.4, 2.6)), ''
    axes = figure.add_axes((0.13, 0.16, 0.83, 0.78), xlabel=x_label)
    for index, (name, line) in enumerate(lines.items()):
        paint = COLOURS[index % len(COLOURS)]
        axes.plot(*line.T, color=paint, marker='o' if len(line) <= 20 else '', clip_on=False, gid=f'series{index}')
        legend += f'<span><i style="background:{paint}"></i>{escape(name)}</span>'
    axes.locator_params('x', nbins=5, integer=not unit_square)
    axes.update_datalim([(0, 0)])
    high = 1 if unit_square else None
    axes.set(xlim=(0, high), ylim=(min(0, axes.dataLim.ymin), high))
    caption = f'<figcaption>{escape(title)}</figcaption>'
    return f'<figure>{caption}{_image(figure, title)}<div class="legend">{legend}</div></figure>'


def small_curve(caption: str, values: Sequence[float]) -> str:
    """A thumbnail of values between 0 and 1, with the area under them filled. Axes would take ten times as long."""
    figure = Figure((1, 0.7), facecolor='#f3f5f8')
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
