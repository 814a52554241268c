"""What an evaluation leaves in the log and the work directory."""

import heapq
import json
import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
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
from swin_dense.engine.metric import Metric
from swin_dense.errors import UserError, logger
from swin_dense.files import OutputFolder, write_output
from swin_dense.report.content import Advice, Example, Report
from swin_dense.report.html import write_report
from swin_dense.report.scores import in_words, table

Metrics = dict[str, float | None]

AT_THRESHOLD = ('score_threshold', 'precision', 'recall', 'F1')
_WORST_IMAGES = 6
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
    """Writes metrics.json, per_class.json, history.json and report.html, and keeps the runner's `metrics`."""

    priority = 'LOW'

    def __init__(self) -> None:
        self.zooms: dict[str, float] = {}  # by which each image was resized for the model
        self.tested_steps: int | None = None
        self.advice: Advice | None = None

    def before_run(self, runner: Any) -> None:
        meta = runner.job.checkpoint.meta if runner.job.checkpoint else {}
        self.tested_steps = meta['step'] if isinstance(meta.get('step'), int) else None

    def after_val_iter(self, runner: Any, batch_idx: int, data_batch: Any = None, outputs: Any = None) -> None:
        for output in outputs or ():
            if (zoom := getattr(output, 'scale_factor', None)) is not None:
                self.zooms[str(output.get('img_path'))] = float(np.min(zoom))

    after_test_iter = after_val_iter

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
        report = Report(
            title=runner.cfg.experiment_name,
            settings=runner.job.shown | settings,
            metrics=runner.metrics,
            training=history.training,
            evaluations=history.evaluations,
            per_class=metric.scores.per_class,
            precision_recall=metric.scores.precision_recall,
            confusion=metric.scores.confusion,
            worst=_worst_images(metric, reader_of(runner.cfg)),
            advice=self.advice,
        )
        write_report(folder / 'report.html', report)


def _log_details(metrics: Metrics, ours: Metric, advice: Advice | None) -> None:
    quoted = headline(metrics, ours)
    rest = [(name, value) for name, value in metrics.items() if name not in quoted]
    logger.info('\n'.join('  ' + in_words(dict(rest[start : start + 6])) for start in range(0, len(rest), 6)))
    # Counts are whole numbers. A class with any score, even 0, has its part in the means.
    present = {name: row for name, row in ours.scores.per_class.items() if float in map(type, row.values())}
    logger.info(table(present))
    if absent := len(ours.scores.per_class) - len(present):
        logger.info(f'  {absent} more classes do not occur in these images.')
    if advice:
        logger.warning(str(advice))


def _worst_images(metric: Metric, reader: Reader) -> list[Example]:
    judged = ((*metric.errors(*pair), *pair) for pair in zip(metric.samples, metric.records, strict=True))
    examples = []
    for _, words, sample, record in heapq.nlargest(_WORST_IMAGES, judged, key=lambda entry: entry[0]):
        try:
            image = reader.picture(sample.path)
        except UserError as error:  # Another data set's reader may take what ours does not.
            logger.warning(f'Left out of the report: {error}')
            continue
        examples.append(Example(f'{sample.path.name}: {words}', *metric.draw(sample, record, image)))
    return examples
