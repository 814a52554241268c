"""Scoring a checkpoint on the validation split of a data folder."""

import json
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from mmengine.config import Config
from mmengine.dist import is_main_process

from swin_dense.apis.build import build_dataset, build_trained_model, check_task, data_root, read_data
from swin_dense.config.read import read_config
from swin_dense.config.tree import as_plain
from swin_dense.data.formats.coco import read_image_list
from swin_dense.data.images import read_image
from swin_dense.data.spec import DatasetSpec, Sample
from swin_dense.engine.devices import choose_device, choose_precision, explain_memory_errors, process_group
from swin_dense.engine.evaluation import EvaluationJob, EvaluationLoop
from swin_dense.engine.log import log_file, logger, logging_to
from swin_dense.engine.outputs import History, headline, log_details, write_json, write_outputs
from swin_dense.engine.runner import SwinRunner
from swin_dense.errors import UserError
from swin_dense.files import make_folder
from swin_dense.inference.result import Result
from swin_dense.tasks import task_of
from swin_dense.weights.read import Checkpoint, read_checkpoint


def evaluate(
    config: str | Path,
    checkpoint: str | Path,
    work_dir: str | Path | None = None,
    *,
    data: str | Path | None = None,
    data_options: Mapping[str, Any] | None = None,
    tta: bool = False,
    show_dir: str | Path | None = None,
    test_dev: bool = False,
    max_detections: int | None = None,
    device: str | None = None,
    precision: str = 'fp32',
    cfg_options: Mapping[str, Any] | None = None,
) -> dict[str, float | None]:
    """Return the metrics, and write them and a report to `work_dir`. With `test_dev`, write a submission instead."""
    settings = read_config(config, cfg_options)
    root = data_root(settings, data, data_options or {})
    if max_detections:
        settings.max_detections = max_detections
    settings.pop('custom_hooks', None)  # They belong to training, and a checkpoint already holds what they made.
    folder, target = Path(work_dir or Path('work_dirs', settings.experiment_name, 'test')), choose_device(device)
    make_folder(folder)
    with process_group(target), logging_to(), logging_to(log_file(folder)), explain_memory_errors():
        task, weights = task_of(settings), read_checkpoint(checkpoint)
        check_task(settings, weights)
        spec = _in_classes_of(weights, _read_test_dev(settings, root) if test_dev else read_data(settings, ('val',)))
        model = build_trained_model(settings, weights, spec.classes).to(target)
        loader = settings.test_dataloader
        dataset = build_dataset(settings, _with_views(settings) if tta else loader.dataset, spec, 'val')
        show = partial(_show, Path(show_dir)) if show_dir else None
        metric, precision = task.metric(settings, spec), choose_precision(precision, target)
        job = EvaluationJob(task, dataset, metric, loader.batch_size, loader.num_workers, precision, show)
        runner = SwinRunner(settings, task.with_tta(model) if tta else model, folder)
        if test_dev:
            _write_submission(folder, spec, EvaluationLoop(runner, job, 'test').predict())
            return {}

        evaluation = runner.evaluate(job)
        logger.info(headline(evaluation.scores))
        log_details(evaluation.scores)
        if is_main_process():
            shown = {'config': settings.experiment_name, 'checkpoint': checkpoint, 'data': root, 'tta': tta}
            # In a run's own folder, the new report keeps that run's curves.
            curves = folder / 'history.json'
            history = History(**json.loads(curves.read_bytes())) if curves.exists() else History()
            write_outputs(folder, evaluation, history, shown)
        logger.info(f'{folder} holds metrics.json and report.html.' + (f' Pictures: {show_dir}' if show_dir else ''))
        return evaluation.scores.metrics


def _in_classes_of(checkpoint: Checkpoint, spec: DatasetSpec) -> DatasetSpec:
    if checkpoint.classes:
        return spec.with_classes(checkpoint.classes)
    logger.info(f"{checkpoint.source} names no classes, so they are taken to be the data's, in the data's order.")
    return spec


def _with_views(config: Config) -> dict[str, Any]:
    """The test data set, yielding each image at every scale of `config.tta`, plain and flipped."""
    dataset = as_plain(config.test_dataloader.dataset)
    *before, pack = (step for step in dataset['pipeline'] if step['type'] != 'Resize')
    views = [
        [dict(type='Resize', scale=tuple(scale), keep_ratio=True) for scale in config.tta.scales],
        [dict(type='RandomFlip', prob=chance) for chance in ((0.0, 1.0) if config.tta.flip else (0.0,))],
        [pack],
    ]
    return dataset | {'pipeline': [*before, dict(type='TestTimeAug', transforms=views)]}


def _show(folder: Path, sample: Sample, result: Result) -> None:
    # The id keeps apart images of one name from different folders.
    replace(result, image=read_image(sample.path)).save(folder / f'{sample.path.stem}_{sample.id}.jpg')


def _read_test_dev(config: Config, root: Path) -> DatasetSpec:
    listing = root / 'annotations' / 'image_info_test-dev2017.json'
    if task_of(config).kind(config) == 'semantic' or not listing.is_file():
        raise UserError(
            f'--test-dev needs a detector, {listing} and {root / "test2017"}. See `swin-dense download -h`.'
        )
    spec = read_image_list(listing, root / 'test2017')
    spec.raise_on_errors()
    return spec


def _write_submission(work_dir: Path, spec: DatasetSpec, results: list[Result]) -> None:
    """COCO's server takes boxes and masks in separate files, and would read a mask's area from its box."""
    pairs = zip(spec.splits['val'], results, strict=True)
    entries = [entry for sample, result in pairs for entry in result.to_coco(sample.id, spec.category_ids)]
    files = {'bbox': 'segmentation'} | ({'segm': 'bbox'} if results[0].rles is not None else {})
    for name, dropped in files.items():
        path = work_dir / f'detections_test-dev2017_{name}_results.json'
        if is_main_process():
            write_json(path, [{key: entry[key] for key in entry if key != dropped} for entry in entries], indent=None)
        logger.info(f'Wrote {path}')
