"""What an evaluation leaves in the log and the work directory."""

import heapq
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from swin_dense.data.images import read_image
from swin_dense.engine.evaluation import Evaluation
from swin_dense.engine.log import logger, number, table
from swin_dense.engine.task import Scores
from swin_dense.files import write_atomically
from swin_dense.report.content import Example, Report
from swin_dense.report.html import write_report

_WORST_IMAGES = 6


@dataclass
class History:
    """The points of a run's curves. Each has its 'step'."""

    training: list[dict[str, Any]] = field(default_factory=list)
    evaluations: list[dict[str, Any]] = field(default_factory=list)

    def evaluations_since_best(self) -> int:
        means = [sum(value or 0 for key, value in point.items() if key != 'step') for point in self.evaluations]
        return len(means) - 1 - means.index(max(means))


def write_json(path: Path, content: Any, indent: int | None = 1) -> None:
    with write_atomically(path) as file:
        file.write(json.dumps(content, indent=indent).encode())


def headline(scores: Scores) -> str:
    return ', '.join(f'{name} {number(scores.metrics[name])}' for name in scores.headline)


def log_details(scores: Scores) -> None:
    rest = [f'{name} {number(value)}' for name, value in scores.metrics.items() if name not in scores.headline]
    logger.info('\n'.join('  ' + ', '.join(rest[start : start + 6]) for start in range(0, len(rest), 6)))
    # Counts are whole numbers. A class with any score, even 0, has its part in the means.
    present = {name: row for name, row in scores.per_class.items() if float in map(type, row.values())}
    logger.info(table(present))
    if absent := len(scores.per_class) - len(present):
        logger.info(f'  {absent} more classes do not occur in these images.')


def write_outputs(work_dir: Path, evaluation: Evaluation, history: History, settings: Mapping[str, object]) -> None:
    scores = evaluation.scores
    write_json(work_dir / 'metrics.json', scores.metrics)
    write_json(work_dir / 'per_class.json', scores.per_class)
    report = Report(
        title=str(settings['config']),
        settings=settings,
        metrics=scores.metrics,
        training=history.training,
        evaluations=history.evaluations,
        per_class=scores.per_class,
        precision_recall=scores.precision_recall,
        confusion=scores.confusion,
        worst=_worst_images(evaluation),
    )
    write_report(work_dir / 'report.html', report)


def _worst_images(evaluation: Evaluation) -> list[Example]:
    metric = evaluation.metric
    judged = ((*metric.errors(*pair), *pair) for pair in zip(evaluation.samples, evaluation.records, strict=True))
    examples = []
    for _, words, sample, record in heapq.nlargest(_WORST_IMAGES, judged, key=lambda entry: entry[0]):
        image = read_image(sample.path)
        examples.append(Example(f'{sample.path.name}: {words}', *metric.draw(sample, record, image)))
    return examples
