"""Scoring a checkpoint on the validation split of a data folder."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from mmengine.config import Config
from mmengine.dist import is_main_process
from mmengine.hooks import Hook
from mmengine.registry import MODELS
from PIL import Image

from swin_dense.apis.build import build_dataset, build_loaders, build_trained_model, building, check_task
from swin_dense.config.bands import reader_of
from swin_dense.config.data import PARTS, fit_evaluation, folders, read_data, use_folder
from swin_dense.config.read import read_config
from swin_dense.config.task import task_of
from swin_dense.config.tta import use_tta
from swin_dense.data.bands import Reader
from swin_dense.data.formats.coco import read_image_list
from swin_dense.data.spec import DatasetSpec
from swin_dense.engine.devices import check_precision, choose_device, explain_memory_errors, process_group
from swin_dense.engine.log import log_file, logging_to
from swin_dense.engine.metric import Metric
from swin_dense.engine.report import ReportHook, write_json
from swin_dense.engine.runner import Job, SwinRunner, needs_full_outputs
from swin_dense.engine.work_dir import SUBMISSION, claim_for_pictures, claim_for_testing, picture_name
from swin_dense.errors import UserError, logger
from swin_dense.files import OutputFolder
from swin_dense.inference.model import score_in_tiles
from swin_dense.inference.result import JPEG_QUALITY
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
    precision: str | None = None,
    cfg_options: Mapping[str, Any] | None = None,
) -> dict[str, float | None]:
    """Return the metrics, and write them and a report to `work_dir`. With `test_dev`, write a submission instead."""
    with logging_to():
        settings = read_config(config, cfg_options)
        if not settings.get('test_dataloader'):
            raise UserError(f'The config {settings.experiment_name} has no test_dataloader, so it cannot test.')
        use_folder(settings, data, data_options or {}, ('test',), cfg_options or {})
    if max_detections:
        settings.max_detections = max_detections
    run = settings.get('work_dir') or Path('work_dirs', settings.experiment_name)
    folder, target, level = Path(work_dir or Path(run, 'test')), choose_device(device), settings.get('log_level')
    precision = check_precision(precision or settings.get('precision') or 'fp32')
    with process_group(target, settings), logging_to(level=level), ExitStack() as stack, explain_memory_errors():
        claim_for_testing(folder, test_dev)
        stack.enter_context(logging_to(log_file(folder), level))
        weights = read_checkpoint(checkpoint)
        check_task(settings, weights)
        spec = _read_folder(settings, weights, test_dev)
        model, loaders = _prepare(settings, weights, spec, tta, target)
        source = spec.root if spec else settings.test_dataloader.dataset.type
        shown = {'config': settings.experiment_name, 'checkpoint': checkpoint, 'data': source, 'tta': tta}
        runner = SwinRunner(settings, folder, Job(model, loaders, precision, shown, weights))
        if show_dir:
            pictures = claim_for_pictures(Path(show_dir), spec.splits['val'] if spec else [])
            runner.register_hook(_ShowHook(pictures, reader_of(settings)))
        if spec and test_dev:
            runner.hooks[:] = [hook for hook in runner.hooks if not isinstance(hook, ReportHook)]
            runner.run()
            _write_submission(folder, spec, runner.metric)
            return {}
        metrics = runner.run()
        logger.info(f'{folder} holds metrics.json and report.html.' + (f' Pictures: {show_dir}' if show_dir else ''))
        return metrics


def _read_folder(config: Config, checkpoint: Checkpoint, test_dev: bool) -> DatasetSpec | None:
    """The data folder in the checkpoint's classes, if the config tests on one."""
    if test_dev:
        config.test_evaluator = {'type': PARTS[config.default_scope].metric}
        spec = _read_test_dev(config, Path(config.get('data', {}).get('root', 'data/coco')))
    elif folders(config, 'test'):
        spec = read_data(config, ('val',), checkpoint)
    else:
        return None
    if checkpoint.classes:
        return spec.with_classes(checkpoint.classes)
    logger.info(f"{checkpoint.source} names no classes, so they are taken to be the data's, in the data's order.")
    return spec


def _prepare(
    config: Config, checkpoint: Checkpoint, spec: DatasetSpec | None, tta: bool, device: torch.device
) -> tuple[Any, dict[str, Any]]:
    """The trained model and the loader."""
    classes = spec.classes if spec else list(build_dataset(config, 'test', None).metainfo['classes'])
    if not spec and checkpoint.classes not in (None, [name.strip() for name in classes]):
        raise UserError(
            f"{checkpoint.source} has other classes than the config's own data set, or has them in another order. "
            'Name the data with --data DIR, which matches them by name.'
        )
    with building(config, 'hooks'):
        full_outputs = needs_full_outputs(config, 'test') or bool(tta and config.get('tta_model'))
    model = build_trained_model(config, checkpoint, classes, full_outputs).to(device)
    if spec:
        fit_evaluation(config, spec)
    if config.get('tile'):
        if tta:
            raise UserError('--tta does not work in tiles. Leave it out, or add --cfg-options tile=0 for whole images.')
        score_in_tiles(model, config, 'test', classes)
    if tta:
        with building(config, 'tta_model'):
            model = MODELS.build(use_tta(config) | {'module': model})
    return model, build_loaders(config, {'test': build_dataset(config, 'test', spec)}, device)


class _ShowHook(Hook):
    def __init__(self, folder: OutputFolder, reader: Reader) -> None:
        self.folder, self.reader = folder, reader

    def after_test_iter(self, runner: Any, batch_idx: int, data_batch: Any = None, outputs: Any = None) -> None:
        for (index, _), output in zip(runner.metric.results[-len(outputs) :], outputs, strict=True):
            sample, result = runner.metric.sample(index), task_of(runner.cfg).to_result(output, runner.metric.classes)
            picture = replace(result, image=self.reader.picture(sample.path)).draw()
            with self.folder.write(picture_name(sample)) as file:
                Image.fromarray(picture).save(file, 'JPEG', quality=JPEG_QUALITY)


def _read_test_dev(config: Config, root: Path) -> DatasetSpec:
    listing = root / 'annotations' / 'image_info_test-dev2017.json'
    if task_of(config).kind(config) == 'semantic' or not (listing.is_file() and folders(config, 'test')):
        raise UserError(
            f'--test-dev needs a detector, --data, {listing} and {root / "test2017"}. See `swin-dense download -h`.'
        )
    spec = read_image_list(listing, root / 'test2017')
    spec.raise_on_errors()
    return spec


def _write_submission(work_dir: Path, spec: DatasetSpec, metric: Metric) -> None:
    """COCO's server takes boxes and masks in separate files, and would read a mask's area from its box."""
    if not is_main_process():
        return
    pairs = zip(metric.samples, metric.records, strict=True)
    entries = [entry for sample, result in pairs for entry in result.to_coco(sample.id, spec.category_ids)]
    files = {'bbox': 'segmentation'} | ({'segm': 'bbox'} if metric.records[0].rles is not None else {})
    for name, dropped in files.items():
        path = work_dir / SUBMISSION.format(name)
        write_json(path, [{key: entry[key] for key in entry if key != dropped} for entry in entries], indent=None)
        logger.info(f'Wrote {path}')
