"""The report's sections on a model's errors: the threshold, the AP lost, the confusion and the doubtful labels."""

from collections.abc import Sequence
from html import escape

import numpy as np

from swin_dense.report.charts import COLOURS, bar_chart, legend, line_chart, small_curves
from swin_dense.report.content import CAUSES, Analysis, Confusion, Example
from swin_dense.report.parts import class_table, example, gallery, table

_ROOMY_MATRIX = 26  # classes that fit the page's width in large cells
_LARGEST_MATRIX = 150
_BACKGROUND = '(background)'


def threshold_section(analysis: Analysis, weakest_first: Sequence[str]) -> str:
    def chart(title: str, series: dict[str, np.ndarray]) -> str:
        lines = {name: list(zip(analysis.thresholds, values, strict=True)) for name, values in series.items()}
        return line_chart(title, lines, 'score threshold', unit_square=True, mark=analysis.threshold)

    def curves_of(row: int) -> dict[str, np.ndarray]:
        return {key: values[row] for key, values in analysis.curves.items()}

    rows = {name: row for row, name in enumerate(analysis.class_names) if name in analysis.ap_lost_by_class}
    charts = chart('All objects together', curves_of(-1))
    note = (
        f'<p>Boxes at IoU 0.5, from 0 to 1. The dashed line is at <b>{analysis.threshold:g}</b>, where no other '
        'threshold gives a better F1. The classes, the confusion and the pictures are shown at this threshold.</p>'
    )
    if len(rows) < 2:
        return f'{note}<div class="charts">{charts}</div>'
    if len(rows) <= len(COLOURS):
        charts += chart('F1 of each class', {name: analysis.curves['F1'][row] for name, row in rows.items()})
    found = [name for name in weakest_first if name in rows and analysis.curves['F1'][rows[name], 0]]
    small = (small_curves(name, list(curves_of(rows[name]).values()), analysis.threshold) for name in found)
    each = f'<h3>Each class</h3>{legend(list(analysis.curves))}{gallery(small, len(rows))}'
    return f'{note}<div class="charts">{charts}</div>{each}'


def lost_section(analysis: Analysis, weakest_first: Sequence[str]) -> str:
    if not analysis.ap_lost:
        return ''
    note = (
        '<p>By how much box AP at IoU 0.5 would rise, from 0 to 100, if one kind of error were put right. Detections '
        'of any score count. The kinds hide each other, so they do not add up to all that is lost.</p>'
    )
    chart = bar_chart('Mean of the classes', {CAUSES[kind][0]: 100 * lost for kind, lost in analysis.ap_lost.items()})
    meanings = ''.join(f'<dt>{name}</dt><dd>{meaning}</dd>' for name, meaning in CAUSES.values())
    rows = {
        name: {CAUSES[kind][0]: lost for kind, lost in analysis.ap_lost_by_class[name].items()}
        for name in weakest_first
        if name in analysis.ap_lost_by_class
    }
    return f'{note}<div class="charts">{chart}<dl>{meanings}</dl></div>{class_table(rows, scale="AP")}'


def suspects_section(examples: Sequence[Example]) -> str:
    note = (
        '<p>The surest detections that the labels contradict. Either the label or the model is wrong, and the better '
        'the model, the likelier it is the label. errors.json lists more.</p>'
    )
    return f'{note}<div class="suspects">{"".join(map(example, examples))}</div>' if examples else ''


def confusion_section(confusion: Confusion) -> str:
    names, counts = [*confusion.class_names, _BACKGROUND], np.asarray(confusion.counts, np.int64)
    classes, unit = len(confusion.class_names), 'objects' if confusion.has_background else 'pixels'
    shares = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    weight = (counts.sum(axis=0) + counts.sum(axis=1))[:classes]
    shown = np.sort(np.argsort(-weight, kind='stable')[: min(np.count_nonzero(weight), _LARGEST_MATRIX)])
    columns = [*shown, *range(classes, len(counts))]

    def cell(row: int, column: int) -> str:
        share, count = shares[row, column], counts[row, column]
        if not (count if confusion.has_background else share >= 0.005):
            return '<td></td>'
        paint = f'rgba({"23,105,210" if row == column else "209,48,48"},{share**0.6:.2f})'
        hint = escape(f'{names[row]} predicted as {names[column]}: {share:.1%}, {count:,} {unit}')
        text = count if confusion.has_background else f'{share * 100:.0f}'
        return f'<td style="background:{paint}{";color:#fff" * int(share > 0.5)}" title="{hint}">{text}</td>'

    rows = [(names[row], [cell(row, column) for column in columns]) for row in columns if counts[row].any()]
    if not rows:
        return ''
    note = "Each row is a true class, and shows what percentage of its pixels went to each column's class."
    if confusion.has_background:
        note = (
            "Each row is a true class, and shows how many of its objects were detected as each column's class. The "
            f'{_BACKGROUND} column has the objects with no detection, and its row the detections with no object.'
        )
    if len(shown) < classes:
        note += f' Left out: {classes - len(shown):,} of {classes:,} classes, with the fewest {unit} or none.'
    matrix = table(['', *(names[column] for column in columns)], rows)
    kind = 'matrix dense' if len(columns) > _ROOMY_MATRIX else 'matrix'
    return f'<p>{note}</p><div class="{kind}">{matrix}</div>{_largest(names, counts[:classes, :classes], shares, unit)}'


def _largest(names: Sequence[str], counts: np.ndarray, shares: np.ndarray, unit: str) -> str:
    mistakes = np.argwhere(counts - np.diag(counts.diagonal()))
    rows = [
        (f'{names[i]} → {names[j]}', [f'<td>{counts[i, j]:,}</td><td>{shares[i, j]:.1%}</td>'])
        for i, j in mistakes[np.argsort(-counts[tuple(mistakes.T)], kind='stable')[:10]]
    ]
    largest = table(['True class → predicted class', unit.capitalize(), 'Share of the true class'], rows)
    return largest and f'<h3>Largest confusions between classes</h3>{largest}'
