"""The report of a run as one HTML page that needs no script and no other file."""

import base64
import io
from collections.abc import Mapping, Sequence
from html import escape
from os import PathLike
from pathlib import Path

import numpy as np
from PIL import Image

from swin_dense.files import write_output
from swin_dense.report.charts import COLOURS, Points, line_chart, small_curve
from swin_dense.report.content import Advice, Confusion, Example, Report
from swin_dense.report.scores import as_text, percentage
from swin_dense.report.style import STYLE

_HEADLINES = {
    'bbox_mAP': 'Box AP',
    'bbox_mAP_50': 'Box AP at IoU 0.5',
    'segm_mAP': 'Mask AP',
    'segm_mAP_50': 'Mask AP at IoU 0.5',
    'mIoU': 'Mean IoU',
    'mDice': 'Mean Dice',
    'mAcc': 'Mean class accuracy',
    'aAcc': 'Pixel accuracy',
}
_PICTURE_SIDE = 1100
_ROOMY_MATRIX = 26  # classes that fit the page's width in large cells
_LARGEST_MATRIX = 200


def write_report(path: str | PathLike[str], report: Report) -> None:
    sections = {
        'Scores': _scores(report.metrics),
        'Training': _history(report),
        'Classes': _per_class(report.per_class),
        'Precision and recall': _precision_recall(report.precision_recall),
        'Confusion': _confusion(report.confusion) if report.confusion else '',
        'Worst images': ''.join(map(_example, report.worst)),
        'Settings': _table([], [(key, [f'<td>{escape(str(value))}</td>']) for key, value in report.settings.items()]),
    }
    shown = [(name.split()[0].lower(), name, body) for name, body in sections.items() if body]
    links = ''.join(f'<a href="#{anchor}">{name}</a>' for anchor, name, _ in shown)
    content = '\n'.join(
        f'<section class="{key}"><h2 id="{key}">{name}</h2>{body}</section>' for key, name, body in shown
    )
    page = (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f'<title>{escape(report.title)}</title><style>{STYLE}</style></head>\n'
        f'<body><h1>{escape(report.title)}</h1><nav>{links}</nav>\n{_advice(report.advice)}{content}\n</body></html>\n'
    )
    with write_output(Path(path)) as file:
        file.write(page.encode(errors='replace'))


def _advice(advice: Advice | None) -> str:
    if not advice:
        return ''
    findings, remedies = (
        ''.join(f'<li>{escape(line)}</li>' for line in lines) for lines in (advice.findings, advice.remedies)
    )
    return f'<aside><h3>{escape(advice.summary)}</h3><ul>{findings}</ul><h3>What to try</h3><ul>{remedies}</ul></aside>'


def _number(name: str, value: float | None) -> str:
    text = as_text(name, value)
    return '<span class="absent" title="not available">n/a</span>' if text == 'n/a' else text


def _table(header: Sequence[str], rows: Sequence[tuple[str, Sequence[str]]]) -> str:
    """`rows` pairs each row's name with its cells, which are HTML already."""
    head = ''.join(f'<th><span>{escape(name)}</span></th>' for name in header)
    body = ''.join(f'<tr><th><span>{escape(name)}</span></th>{"".join(cells)}</tr>\n' for name, cells in rows)
    return body and f'<div class="scroll"><table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table></div>'


def _scores(metrics: Mapping[str, float | None]) -> str:
    def cards(kind: str, names: Mapping[str, str]) -> str:
        body = ''.join(
            f'<div title="{escape(key)}"><small>{escape(name)}</small><b>{_number(key, metrics[key])}</b></div>'
            for key, name in names.items()
        )
        return body and f'<div class="{kind}">{body}</div>'

    main = cards('cards main', {key: name for key, name in _HEADLINES.items() if key in metrics})
    return main + cards('cards', {key: key for key in metrics if key not in _HEADLINES})


def _series(history: Sequence[Mapping]) -> dict[str, Points]:
    keys = dict.fromkeys(key for row in history for key in row if key != 'step')
    return {
        key: [(row['step'], percentage(key, row[key]) or row[key]) for row in history if key in row] for key in keys
    }


def _history(report: Report) -> str:
    training, scores = _series(report.training), _series(report.evaluations)
    charts = {
        'Loss': {key: line for key, line in training.items() if key == 'loss'},
        'Validation scores': {name: scores[key] for key, name in _HEADLINES.items() if key in scores} or scores,
        'Loss terms': {key: line for key, line in training.items() if 'loss' in key and key != 'loss'},
        'Learning rate': {key: line for key, line in training.items() if key == 'lr'},
    }
    body = ''.join(line_chart(title, series, 'step') for title, series in charts.items())
    return body and f'<div class="charts">{body}</div>'


def _per_class(classes: Mapping[str, Mapping[str, float | None]]) -> str:
    columns = list(dict.fromkeys(column for row in classes.values() for column in row))

    def cell(column: str, value: float | None) -> str:
        score = percentage(column, value)
        bar = '' if score is None else f' class="bar" style="--share:{score:.0f}%"'
        return f'<td{bar}>{_number(column, value)}</td>'

    rows = [(name, [cell(column, row.get(column)) for column in columns]) for name, row in classes.items()]
    return _table(['Class', *columns], rows)


def _precision_recall(curves: Mapping[str, Sequence[float]]) -> str:
    # COCO's evaluation gives -1 throughout for a class without objects.
    areas = {name: 100 * np.mean(curve) for name, curve in curves.items() if len(curve) and np.min(curve) >= 0}
    ranked = {f'{name} ({areas[name]:.1f})': curves[name] for name in sorted(areas, key=lambda name: -areas[name])}
    if not ranked:
        return ''
    note = '<p>Precision against recall at IoU 0.5, both from 0 to 1. In brackets: the AP there, 0 to 100.</p>'
    if len(ranked) > len(COLOURS):
        return f'{note}<div class="curves">{"".join(small_curve(*item) for item in ranked.items())}</div>'
    series = {name: list(zip(np.linspace(0, 1, len(curve)), curve, strict=True)) for name, curve in ranked.items()}
    return f'{note}<div class="charts">{line_chart("Precision", series, "recall", unit_square=True)}</div>'


def _confusion(confusion: Confusion) -> str:
    names, counts = confusion.class_names, np.asarray(confusion.counts, np.int64)
    shares = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    weight = counts.sum(axis=0) + counts.sum(axis=1)
    columns = np.sort(np.argsort(-weight, kind='stable')[: min(np.count_nonzero(weight), _LARGEST_MATRIX)])

    def cell(row: int, column: int) -> str:
        share = shares[row, column]
        if share < 0.005:
            return '<td></td>'
        paint = f'rgba({"23,105,210" if row == column else "209,48,48"},{share**0.6:.2f})'
        hint = escape(f'{names[row]} predicted as {names[column]}: {share:.1%}, {counts[row, column]:,} pixels')
        return f'<td style="background:{paint}{";color:#fff" * int(share > 0.5)}" title="{hint}">{share * 100:.0f}</td>'

    rows = [(names[row], [cell(row, column) for column in columns]) for row in columns if counts[row].any()]
    if not rows:
        return ''
    note = "Each row is a true class, and shows what percentage of its pixels went to each column's class."
    if len(columns) < len(names):
        note += f' Left out: {len(names) - len(columns)} of {len(names)} classes, with the fewest pixels or none.'
    matrix = _table(['', *(names[column] for column in columns)], rows)

    mistakes = counts - np.diag(counts.diagonal())
    worst = [divmod(int(index), len(names)) for index in np.argsort(-mistakes, axis=None, kind='stable')[:10]]
    largest = _table(
        ['True class → predicted class', 'Pixels', 'Share of the true class'],
        [
            (f'{names[i]} → {names[j]}', [f'<td>{counts[i, j]:,}</td><td>{shares[i, j]:.1%}</td>'])
            for i, j in worst
            if mistakes[i, j]
        ],
    )
    kind = 'matrix dense' if len(columns) > _ROOMY_MATRIX else 'matrix'
    return f'<p>{note}</p><div class="{kind}">{matrix}</div>{largest and "<h3>Largest confusions</h3>"}{largest}'


def _example(example: Example) -> str:
    panels = []
    for heading, pixels in (('Ground truth', example.truth), ('Prediction', example.prediction)):
        picture, file = Image.fromarray(pixels), io.BytesIO()
        picture.thumbnail((_PICTURE_SIDE, _PICTURE_SIDE))
        picture.save(file, 'JPEG', quality=85, subsampling=0)
        source = f'data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}'
        panels.append(f'<div><small>{heading}</small><img alt="{heading}" src="{source}"></div>')
    caption = f'<figcaption>{escape(example.caption)}</figcaption>'
    return f'<figure class="example">{caption}<div>{"".join(panels)}</div></figure>'
