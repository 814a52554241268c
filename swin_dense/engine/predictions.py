"""What `test` writes of each image: a row of a table, and a detector's results in COCO's form."""

from pathlib import Path
from typing import Any

from swin_dense.data.spec import relative_path
from swin_dense.engine.metric import Metric
from swin_dense.engine.report import write_json
from swin_dense.engine.work_dir import PER_IMAGE, RESULTS, SUBMISSION
from swin_dense.errors import logger
from swin_dense.inference.result import Result
from swin_dense.report.sheet import write_sheet


def write_predictions(work_dir: Path, metric: Metric) -> list[str]:
    """Return the names of the files."""
    if not metric.records:
        return []
    spec = getattr(metric.dataset, 'spec', None)
    rows = [
        {'file': relative_path(sample.path, spec.root) if spec else str(sample.path), 'image_id': sample.own_id} | row
        for sample, row in zip(metric.samples, metric.image_rows(), strict=True)
    ]
    write_sheet(work_dir / PER_IMAGE, rows)
    if not isinstance(metric.records[0], Result):
        return [PER_IMAGE]
    write_json(work_dir / RESULTS, _coco_results(metric), indent=None)
    return [PER_IMAGE, RESULTS]


def write_submission(work_dir: Path, metric: Metric) -> None:
    """COCO's server takes boxes and masks in separate files, and would read a mask's area from its box."""
    entries = _coco_results(metric)
    files = {'bbox': 'segmentation'} | ({'segm': 'bbox'} if metric.records[0].rles is not None else {})
    for name, dropped in files.items():
        path = work_dir / SUBMISSION.format(name)
        write_json(path, [{key: entry[key] for key in entry if key != dropped} for entry in entries], indent=None)
        logger.info(f'Wrote {path}')


def _coco_results(metric: Metric) -> list[dict[str, Any]]:
    ids, pairs = _category_ids(metric.dataset), zip(metric.samples, metric.records, strict=True)
    return [entry for sample, result in pairs for entry in result.to_coco(sample.own_id, ids)]


def _category_ids(dataset: Any) -> list[Any] | None:
    """As the annotations have them, for a folder or for one of mmdet's data sets, inside any wrappers."""
    if spec := getattr(dataset, 'spec', None):
        return [spec.text_ids.get(name, key) for name, key in zip(spec.classes, spec.category_ids, strict=False)]
    inner = getattr(dataset, 'datasets', None) or [getattr(dataset, 'dataset', None)]
    return getattr(dataset, 'cat_ids', None) if inner[0] is None else _category_ids(inner[0])
