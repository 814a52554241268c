"""What an evaluation leaves in the log and the work directory."""

import heapq
import json
import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import lru_cache
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
from mmengine.dist import is_main_process
from mmengine.hooks import Hook
from mmengine.registry import HOOKS

from swin_dense.config.bands import reader_of
from swin_dense.data.bands import Reader
from swin_dense.engine.advice import advice_for
from swin_dense.engine.log import duration
from swin_dense.engine.metric import Metric
from swin_dense.engine.work_dir import ERRORS
from swin_dense.errors import UserError, logger
from swin_dense.files import OutputFolder, write_output
from swin_dense.report.content import Advice, Example, Report
from swin_dense.report.html import write_report
from swin_dense.report.scores import in_words, table, weakest_first

Metrics = dict[str, float | None]
Read = Callable[[Path], np.ndarray | None]

AT_THRESHOLD = ('score_threshold', 'precision', 'recall', 'F1')
_WORST_IMAGES, _SUSPECTS = 6, 9
_LONGEST_TABLE, _SHORTENED_TABLE = 150, 30  # classes in the log
_SILENCES = 20.0, 300.0  # seconds between lines of progress: at first, and at most
# The first of these that an evaluator gives are the ones to quote. Their mean picks the best checkpoint.
_HEADLINES = (('bbox_mAP', 'segm_mAP'), ('mIoU',), ('mDice',), ('mFscore',), ('mAP',), ('PQ',))


@dataclass
class History:
    """The points of a run's curves. Each has its 'step'."""

    training: list[dict[str, Any]] = field(default_factory=list)
    evaluations: list[dict[str, Any]] = field(default_factory=list)
    validations: list[dict[str, Any]] = field(default_factory=list)  # all 'metrics', for schedulers that watch them

    def evaluations_since_best(self) -> int:
        means = [sum(value or 0 for key, value in point.items() if key != 'step') for point in self.evaluations]
        return len(means) - 1 - means.index(max(means))


def write_json(path: Path, content: Any, indent: int | None = 1) -> None:
    with write_output(path) as file:
        file.write(json.dumps(content, indent=indent).encode())


def plain_metrics(metrics: Mapping[str, Any], ours: Metric) -> Metrics:
    """An evaluator's figures, as metrics.json has them. CocoMetric gives none at all where nothing was detected."""
    plain: Metrics = {}
    given: Mapping[str, Any] = metrics or ours.scores.metrics
    for name, value in given.items():
        value = value.item() if getattr(value, 'ndim', None) == 0 else value
        if value is None or isinstance(value, Real):
            absent = value is None or math.isnan(value) or (name.startswith('coco/') and value == -1)
            plain[name.removeprefix('coco/')] = None if absent else value  # type: ignore[assignment]
    # These have one name whatever the evaluator is, and whatever prefix it has.
    return plain | {name: value for name, value in ours.scores.metrics.items() if name in AT_THRESHOLD}


def headline(metrics: Metrics, ours: Metric) -> Metrics:
    for source in (metrics, ours.scores.metrics):
        for names in _HEADLINES:
            if found := {name: value for name, value in source.items() if name.rpartition('/')[2] in names}:
                return found
    return dict(list(metrics.items())[:1])


@HOOKS.register_module()
class ReportHook(Hook):
    """Writes an evaluation's JSON files and report.html, and keeps the runner's `metrics`."""

    priority = 'LOW'

    def __init__(self) -> None:
        self.zooms: dict[str, float] = {}  # by which each image was resized for the model
        self.tested_steps: int | None = None
        self.advice: list[Advice] = []

    def before_run(self, runner: Any) -> None:
        meta = runner.job.checkpoint.meta if runner.job.checkpoint else {}
        self.tested_steps = meta['step'] if isinstance(meta.get('step'), int) else None

    def before_val(self, runner: Any) -> None:
        self.started, self.next_line = time.monotonic(), _SILENCES[0]

    def after_val_iter(self, runner: Any, batch_idx: int, data_batch: Any = None, outputs: Any = None) -> None:
        for output in outputs or ():
            if (zoom := getattr(output, 'scale_factor', None)) is not None:
                self.zooms[str(output.get('img_path'))] = float(np.min(zoom))
        # Only a terminal has a bar. A log file and a notebook need lines.
        seconds, done = time.monotonic() - self.started, (batch_idx + 1) / len(runner.evaluation.dataloader)
        if seconds >= self.next_line and done < 1:
            logger.info(f'evaluating: {done:.0%} of the images, about {duration(seconds / done - seconds)} left')
            self.next_line = seconds + min(seconds, _SILENCES[1])

    before_test, after_test_iter = before_val, after_val_iter

    def after_val_epoch(self, runner: Any, metrics: Any = None) -> None:
        history, runner.metrics = runner.history, plain_metrics(metrics, runner.metric)
        quoted = headline(runner.metrics, runner.metric)
        history.evaluations.append({'step': runner.iter, **quoted})
        if any(getattr(scheduler, 'need_val_args', False) for scheduler in runner.param_schedulers or []):
            watched = {name: float(value) for name, value in metrics.items() if isinstance(value, Real)}
            history.validations.append({'step': runner.iter, 'metrics': watched})
        best = '' if history.evaluations_since_best() else '  (best so far: best.pth)'
        logger.info(f'step {runner.iter}: {in_words(quoted)}{best}')
        self.advice = advice_for(runner, self.zooms, runner.iter)
        self._write(runner, {'step': runner.iter})

    def after_train(self, runner: Any) -> None:
        if runner.val_loop is None:
            self._write(runner, {'step': runner.iter})
        else:
            _log_details(runner.metrics, runner.metric, self.advice)

    def after_test_epoch(self, runner: Any, metrics: Any = None) -> None:
        runner.metrics = plain_metrics(metrics, runner.metric)
        logger.info(in_words(headline(runner.metrics, runner.metric)))
        self.advice = advice_for(runner, self.zooms, self.tested_steps)
        _log_details(runner.metrics, runner.metric, self.advice)
        # In a run's own folder, the new report keeps that run's curves.
        if (curves := Path(runner.work_dir, 'history.json')).exists() and OutputFolder(curves.parent).is_free(
            curves.name
        ):
            runner.history = History(**json.loads(curves.read_bytes()))
        self._write(runner, {})

    def _write(self, runner: Any, settings: dict[str, object]) -> None:
        if not is_main_process():
            return
        folder, history, metric = Path(runner.work_dir), runner.history, runner.metric or Metric()
        if 'step' in settings:
            write_json(folder / 'history.json', asdict(history), indent=None)
        write_json(folder / 'metrics.json', runner.metrics)
        write_json(folder / 'per_class.json', metric.scores.per_class)
        if metric.scores.analysis:
            write_json(folder / ERRORS, _errors(metric), indent=None)
        read = _picture_reader(reader_of(runner.cfg))
        report = Report(
            title=runner.cfg.experiment_name,
            settings=runner.job.shown | settings,
            metrics=runner.metrics,
            training=history.training,
            evaluations=history.evaluations,
            per_class=metric.scores.per_class,
            precision_recall=metric.scores.precision_recall,
            confusion=metric.scores.confusion,
            worst=_worst_images(metric, read),
            analysis=metric.scores.analysis,
            suspects=_suspects(metric, read),
            advice=self.advice,
        )
        write_report(folder / 'report.html', report)


def _log_details(metrics: Metrics, ours: Metric, advice: Sequence[Advice]) -> None:
    quoted = headline(metrics, ours)
    rest = [(name, value) for name, value in metrics.items() if name not in quoted]
    logger.info('\n'.join('  ' + in_words(dict(rest[start : start + 6])) for start in range(0, len(rest), 6)))
    # Counts are whole numbers. A class with any score, even 0, has its part in the means.
    present = {name: row for name, row in ours.scores.per_class.items() if float in map(type, row.values())}
    shown = weakest_first(present)[:_SHORTENED_TABLE] if len(present) > _LONGEST_TABLE else list(present)
    logger.info(table({name: present[name] for name in shown}))
    if len(shown) < len(present):
        logger.info(f'  These are the weakest of {len(present)} classes. per_class.json has them all.')
    if absent := len(ours.scores.per_class) - len(present):
        logger.info(f'  {absent} more classes do not occur in these images.')
    for part in advice:
        logger.warning(str(part))


def _errors(metric: Metric) -> dict[str, Any]:
    """The content of errors.json. docs/outputs.md describes it."""
    analysis, confusion, names = metric.scores.analysis, metric.scores.confusion, [*metric.classes, None]
    assert analysis and confusion
    rows = {key: np.where(np.isnan(x), np.array(None), x.round(4)).tolist() for key, x in analysis.curves.items()}
    *by_class, overall = (dict(zip(rows, values, strict=True)) for values in zip(*rows.values(), strict=True))
    return {
        'score_threshold': analysis.threshold,
        'thresholds': analysis.thresholds.tolist(),
        'curves': overall,
        'curves_by_class': dict(zip(metric.classes, by_class, strict=True)),
        'ap_lost': analysis.ap_lost,
        'ap_lost_by_class': analysis.ap_lost_by_class,
        'confusion': [
            {'true': names[i], 'predicted': names[j], 'count': int(confusion.counts[i, j])}
            for i, j in np.argwhere(confusion.counts)
        ],
        'doubtful_labels': [
            {'file': str(metric.samples[item.image].path), 'kind': item.kind, 'predicted': names[item.label]}
            | {'labelled': None if item.labelled is None else names[item.labelled]}
            | {'score': round(item.score, 4), 'box': [round(value, 1) for value in item.box]}
            for item in analysis.suspects
        ],
    }


def _picture_reader(reader: Reader) -> Read:
    @lru_cache(maxsize=1)  # A few large images may hold all the errors.
    def read(path: Path) -> np.ndarray | None:
        try:
            return reader.picture(path)
        except UserError as error:  # Another data set's reader may take what ours does not.
            logger.warning(f'Left out of the report: {error}')
            return None

    return read


def _worst_images(metric: Metric, read: Read) -> list[Example]:
    judged = zip(
        map(metric.errors, metric.image_rows() if metric.records else ()), metric.samples, metric.records, strict=True
    )
    return [
        Example(f'{sample.path.name}: {words}', *metric.draw(sample, record, image))
        for (_, words), sample, record in heapq.nlargest(_WORST_IMAGES, judged, key=lambda entry: entry[0][0])
        if (image := read(sample.path)) is not None
    ]


def _suspects(metric: Metric, read: Read) -> list[Example]:
    suspects = metric.scores.analysis.suspects[:_SUSPECTS] if metric.scores.analysis else ()
    pictures = ((suspect, read(metric.samples[suspect.image].path)) for suspect in suspects)
    return [metric.draw_suspect(suspect, image) for suspect, image in pictures if image is not None]
