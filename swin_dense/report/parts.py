"""The pieces of HTML that the report's sections share."""

import base64
import io
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from itertools import islice

from PIL import Image

from swin_dense.report.content import Example
from swin_dense.report.scores import as_text, percentage

_MOST_CURVES = 36
_PICTURE_SIDE = 1100


def number(name: str, value: float | None) -> str:
    text = as_text(name, value)
    return '<span class="absent" title="not available">n/a</span>' if text == 'n/a' else text


def table(header: Sequence[str], rows: Sequence[tuple[str, Sequence[str]]]) -> str:
    """`rows` pairs each row's name with its cells, which are HTML already."""
    head = ''.join(f'<th><span>{escape(name)}</span></th>' for name in header)
    body = ''.join(f'<tr><th><span>{escape(name)}</span></th>{"".join(cells)}</tr>\n' for name, cells in rows)
    return body and f'<div class="scroll"><table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table></div>'


def class_table(classes: Mapping[str, Mapping[str, float | None]], scale: str | None = None) -> str:
    """Scores have a bar behind them. `scale` names a score that all columns are like."""
    columns = list(dict.fromkeys(column for row in classes.values() for column in row))

    def cell(name: str, value: float | None) -> str:
        score = percentage(name, value)
        bar = '' if score is None else f' class="bar" style="--share:{score:.0f}%"'
        return f'<td{bar}>{number(name, value)}</td>'

    rows = [(name, [cell(scale or key, row.get(key)) for key in columns]) for name, row in classes.items()]
    return table(['Class', *columns], rows)


def gallery(curves: Iterable[str], classes: int) -> str:
    """`curves` has the weakest class first, and none of a class that was never found, whose curve is empty."""
    shown = list(islice(curves, _MOST_CURVES))
    note = f'<p>{len(shown)} of {classes:,} classes: the weakest of those that were found at all.</p>'
    return f'{note * (classes > len(shown))}<div class="curves">{"".join(shown)}</div>'


def example(example: Example) -> str:
    panels = []
    for heading, pixels in (('Ground truth', example.truth), ('Prediction', example.prediction)):
        picture, file = Image.fromarray(pixels), io.BytesIO()
        picture.thumbnail((_PICTURE_SIDE, _PICTURE_SIDE))
        picture.save(file, 'JPEG', quality=85, subsampling=0)
        source = f'data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}'
        panels.append(f'<div><small>{heading}</small><img alt="{heading}" src="{source}"></div>')
    caption = f'<figcaption>{escape(example.caption)}</figcaption>'
    return f'<figure class="example">{caption}<div>{"".join(panels)}</div></figure>'
