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
from swin_dense.apis.export_scoring import ExportedNetwork, stand_ins
from swin_dense.apis.load import is_exported
from swin_dense.apis.tiling import check_tiling
from swin_dense.config.bands import reader_of
from swin_dense.config.data import PARTS, fit_evaluation, folders, read_data, use_folder
from swin_dense.config.keys import check_keys
from swin_dense.config.read import override, read_config
from swin_dense.config.stored import evaluation_settings, score_threshold
from swin_dense.config.task import task_of
from swin_dense.config.tta import use_tta
from swin_dense.data.bands import Reader
from swin_dense.data.formats.coco import read_image_list
from swin_dense.data.spec import DatasetSpec
from swin_dense.engine.devices import check_precision, choose_device, explain_memory_errors, process_group
from swin_dense.engine.log import log_file, logging_to
from swin_dense.engine.predictions import write_predictions, write_submission
from swin_dense.engine.report import ReportHook
from swin_dense.engine.runner import Job, SwinRunner, needs_full_outputs
from swin_dense.engine.work_dir import claim_for_pictures, claim_for_testing, picture_name
from swin_dense.errors import UserError, check_detection_cap, logger
from swin_dense.files import OutputFolder
from swin_dense.inference.model import score_in_tiles
from swin_dense.inference.result import JPEG_QUALITY
from swin_dense.weights.read import Checkpoint, read_checkpoint
from swin_dense.weights.zoo import MODELS as ZOO


def evaluate(
    config: str | Path | None = None,
    checkpoint: str | Path | None = None,
    work_dir: str | Path | None = None,
    *,
    data: str | Path | None = None,
    data_options: Mapping[str, Any] | None = None,
    tta: bool = False,
    tile: int | None = None,
    show_dir: str | Path | None = None,
    test_dev: bool = False,
    max_detections: int | None = None,
    device: str | None = None,
    precision: str | None = None,
    runtime: str | None = None,
    cfg_options: Mapping[str, Any] | None = None,
) -> dict[str, float | None]:
    """Return the metrics, and write them, the predictions and a report to `work_dir`.

    A checkpoint that is given alone is scored with its own config. A `tile` of 0 scores whole images. With `test_dev`,
    only a submission is written.
    """
    config, checkpoint = (config, checkpoint) if checkpoint else (None, config)
    if not checkpoint or str(checkpoint).endswith('.py'):
        raise UserError('Name the checkpoint to score, such as best.pth. A config goes before it, and may be left out.')
    check_tiling(tile or None)
    exported = weights = None
    with logging_to():
        if is_exported(checkpoint, runtime):
            exported = ExportedNetwork(checkpoint, device, precision, runtime, config, tta=tta, cfg_options=cfg_options)
            settings, weights = stand_ins(exported.model.description, checkpoint, data, data_options or {})
            device, precision = 'cpu', 'fp32'  # of what is left to PyTorch
        else:
            settings, weights = _read_settings(config, checkpoint, data, data_options or {}, cfg_options or {})
    settings.update({key: x for key, x in {'max_detections': max_detections, 'tile': tile}.items() if x is not None})
    detects = settings.default_scope == 'mmdet'
    check_detection_cap(max_detections, detects)
    run = settings.get('work_dir') or Path('work_dirs', settings.experiment_name)
    folder, target, level = Path(work_dir or Path(run, 'test')), choose_device(device), settings.get('log_level')
    precision = check_precision(precision or settings.get('precision') or 'fp32')
    with process_group(target, settings), logging_to(level=level), ExitStack() as stack, explain_memory_errors():
        claim_for_testing(folder, test_dev, detects)
        stack.enter_context(logging_to(log_file(folder), level))
        weights = weights or read_checkpoint(checkpoint)
        if not exported:
            check_task(settings, weights)
        spec = _read_folder(settings, weights, test_dev)
        model, loaders = (
            exported.prepare(settings, spec) if exported else _prepare(settings, weights, spec, tta, target)
        )
        source = spec.root if spec else settings.test_dataloader.dataset.type
        shown = {'config': settings.experiment_name, 'checkpoint': checkpoint, 'data': source, 'tta': tta}
        shown |= {'tile': settings.get('tile') or 'whole images', 'precision': precision}
        shown |= exported.shown if exported else {}
        runner = SwinRunner(settings, folder, Job(model, loaders, precision, shown, weights))
        if show_dir:
            pictures = claim_for_pictures(Path(show_dir), spec.splits['val'] if spec else [])
            runner.register_hook(_ShowHook(pictures, reader_of(settings), score_threshold(weights)))
        return _submit(runner) if test_dev else _score(runner, score_threshold(weights), show_dir)


def _read_settings(
    config: str | Path | None,
    checkpoint: str | Path,
    data: str | Path | None,
    data_options: Mapping[str, Any],
    cfg_options: Mapping[str, Any],
) -> tuple[Config, Checkpoint | None]:
    """The config, set to read its data, and the checkpoint if that had to be read for it."""
    weights = None
    if config or checkpoint in ZOO:
        settings = read_config(config or ZOO[str(checkpoint)].config, cfg_options)
    else:
        settings = Config(evaluation_settings(weights := read_checkpoint(checkpoint)))
        settings.test_dataloader.dataset.type = PARTS[settings.default_scope].dataset
        settings.test_dataloader.update(batch_size=1, num_workers=2 * torch.cuda.is_available())
        override(settings, cfg_options)
        check_keys(settings)
        if not (data := data or settings.data.get('root')):
            raise UserError(f"{checkpoint} was not trained on a folder. Add --data DIR, or give the run's config.py.")
    if not settings.get('test_dataloader'):
        raise UserError(f'The config {settings.experiment_name} has no test_dataloader, so it cannot test.')
    use_folder(settings, data, data_options, ('test',), cfg_options)
    return settings, weights


def _score(runner: SwinRunner, stored_threshold: float, show_dir: str | Path | None) -> dict[str, float | None]:
    metrics = runner.run()
    if is_main_process():
        files = ', '.join(['metrics.json', *write_predictions(Path(runner.work_dir), runner.metric)])
        if (best := metrics.get('score_threshold', stored_threshold)) != stored_threshold:
            logger.info(
                f'This checkpoint predicts at {stored_threshold:g}. For this F1, add --score-threshold {best:g}.'
            )
        logger.info(
            f'{runner.work_dir} holds {files} and report.html.' + (f' Pictures: {show_dir}' if show_dir else '')
        )
    return metrics


def _submit(runner: SwinRunner) -> dict[str, float | None]:
    runner.hooks[:] = [hook for hook in runner.hooks if not isinstance(hook, ReportHook)]
    runner.run()
    if is_main_process():
        write_submission(Path(runner.work_dir), runner.metric)
    return {}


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
    classes = spec.classes if spec else checkpoint.classes or task_of(config).default_classes(config)
    with building(config, 'hooks'):
        full_outputs = needs_full_outputs(config, 'test') or bool(tta and config.get('tta_model'))
    model = build_trained_model(config, checkpoint, classes, full_outputs).to(device)
    if spec:
        fit_evaluation(config, spec)
    if config.get('tile'):
        if tta:
            raise UserError('--tta does not work in tiles. Leave it out, or add --tile 0 for whole images.')
        score_in_tiles(model, config, 'test', classes)
    if tta:
        with building(config, 'tta_model'):
            model = MODELS.build(use_tta(config) | {'module': model})
    dataset = build_dataset(config, 'test', spec)
    names = [name.strip() for name in dataset.metainfo['classes']]
    if not spec and (len(names) != len(classes) or checkpoint.classes not in (None, names)):
        raise UserError(
            f"{checkpoint.source} has other classes than the config's own data set, or has them in another order. "
            'Name the data with --data DIR, which matches them by name.'
        )
    return model, build_loaders(config, {'test': dataset}, device)


class _ShowHook(Hook):
    def __init__(self, folder: OutputFolder, reader: Reader, threshold: float) -> None:
        self.folder, self.reader, self.threshold = folder, reader, threshold

    def after_test_iter(self, runner: Any, batch_idx: int, data_batch: Any = None, outputs: Any = None) -> None:
        for (index, _), output in zip(runner.metric.results[-len(outputs) :], outputs, strict=True):
            sample, result = runner.metric.sample(index), task_of(runner.cfg).to_result(output, runner.metric.classes)
            picture = replace(result, image=self.reader.picture(sample.path)).draw(self.threshold)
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
