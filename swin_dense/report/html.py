"""The report of a run as one HTML page that needs no script and no other file."""

from collections.abc import Mapping, Sequence
from html import escape
from os import PathLike
from pathlib import Path

import numpy as np

from swin_dense.files import write_output
from swin_dense.report.charts import COLOURS, Points, line_chart, small_curve
from swin_dense.report.content import Advice, Report
from swin_dense.report.errors import confusion_section, lost_section, suspects_section, threshold_section
from swin_dense.report.parts import class_table, example, gallery, number, table
from swin_dense.report.scores import percentage, weakest_first
from swin_dense.report.style import STYLE

_HEADLINES = {
    'bbox_mAP': 'Box AP',
    'bbox_mAP_50': 'Box AP at IoU 0.5',
    'segm_mAP': 'Mask AP',
    'segm_mAP_50': 'Mask AP at IoU 0.5',
    'F1': 'Best F1',
    'score_threshold': 'Score threshold',
    'mIoU': 'Mean IoU',
    'mDice': 'Mean Dice',
    'mAcc': 'Mean class accuracy',
    'aAcc': 'Pixel accuracy',
}


def write_report(path: str | PathLike[str], report: Report) -> None:
    order, analysis = weakest_first(report.per_class), report.analysis
    sections = {
        'Scores': _scores(report.metrics),
        'Training': _history(report),
        'Classes': class_table({name: report.per_class[name] for name in order}),
        'Errors': lost_section(analysis, order) if analysis else '',
        'Threshold': threshold_section(analysis, order) if analysis else '',
        'Precision and recall': _precision_recall(report.precision_recall),
        'Confusion': confusion_section(report.confusion) if report.confusion else '',
        'Doubtful labels': suspects_section(report.suspects),
        'Worst images': ''.join(map(example, report.worst)),
        'Settings': table([], [(key, [f'<td>{escape(str(value))}</td>']) for key, value in report.settings.items()]),
    }
    shown = [(name.split()[0].lower(), name, body) for name, body in sections.items() if body]
    links = ''.join(f'<a href="#{anchor}">{name}</a>' for anchor, name, _ in shown)
    content = '\n'.join(
        f'<section class="{key}"><h2 id="{key}">{name}</h2>{body}</section>' for key, name, body in shown
    )
    advice = ''.join(map(_advice, report.advice))
    page = (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f'<title>{escape(report.title)}</title><style>{STYLE}</style></head>\n'
        f'<body><h1>{escape(report.title)}</h1><nav>{links}</nav>\n{advice}{content}\n</body></html>\n'
    )
    with write_output(Path(path)) as file:
        file.write(page.encode(errors='replace'))


def _advice(advice: Advice) -> str:
    findings, remedies = (
        ''.join(f'<li>{escape(line)}</li>' for line in lines) for lines in (advice.findings, advice.remedies)
    )
    remedies = remedies and f'<h3>What to try</h3><ul>{remedies}</ul>'
    return f'<aside><h3>{escape(advice.summary)}</h3><ul>{findings}</ul>{remedies}</aside>'


def _scores(metrics: Mapping[str, float | None]) -> str:
    def cards(kind: str, names: Mapping[str, str]) -> str:
        body = ''.join(
            f'<div title="{escape(key)}"><small>{escape(name)}</small><b>{number(key, metrics[key])}</b></div>'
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


def _precision_recall(curves: Mapping[str, Sequence[float]]) -> str:
    # COCO's evaluation gives -1 throughout for a class without objects.
    areas = {name: 100 * np.mean(curve) for name, curve in curves.items() if len(curve) and np.min(curve) >= 0}
    ranked = {f'{name} ({areas[name]:.1f})': curves[name] for name in sorted(areas, key=lambda name: -areas[name])}
    if not ranked:
        return ''
    note = '<p>Precision against recall at IoU 0.5, both from 0 to 1. In brackets: the AP there, 0 to 100.</p>'
    if len(ranked) > len(COLOURS):
        return note + gallery((small_curve(name, x) for name, x in reversed(ranked.items()) if max(x)), len(ranked))
    series = {name: list(zip(np.linspace(0, 1, len(curve)), curve, strict=True)) for name, curve in ranked.items()}
    return f'{note}<div class="charts">{line_chart("Precision", series, "recall", unit_square=True)}</div>'
