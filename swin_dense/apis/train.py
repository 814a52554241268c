"""Training, from a config and a data folder to a work directory."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import cache
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from mmengine.config import Config
from mmengine.dist import all_gather_object, get_world_size, is_main_process, sync_random_seed

from swin_dense.apis.build import (
    build_dataset,
    build_loaders,
    build_model,
    building,
    check_later_parts,
    read_any_checkpoint,
)
from swin_dense.apis.initialise import initialise
from swin_dense.apis.minutes import steps_in
from swin_dense.apis.options import TrainOptions
from swin_dense.apis.recipe import choose, chosen_config, hardware_of, slow_down_for_trained_layers
from swin_dense.compat.failures import explain_model_failures
from swin_dense.config.bands import fit_bands, follow_checkpoint
from swin_dense.config.data import fit_channel_order, fit_evaluation, folders, read_data, use_folder
from swin_dense.config.mirror import warn_if_mirroring
from swin_dense.config.own_data import annotation_digest, check_own_data
from swin_dense.config.plan import Batch, plan_batch, plan_length
from swin_dense.config.read import read_config
from swin_dense.config.size import set_image_size, warn_if_vanishing
from swin_dense.config.stored import refuse_planted_code
from swin_dense.config.task import task_of
from swin_dense.config.tree import as_plain, value_at
from swin_dense.config.write import write_config
from swin_dense.data.spec import DatasetSpec, quoted
from swin_dense.engine import checkpoints
from swin_dense.engine.dataset import seed_everything
from swin_dense.engine.devices import choose_device, choose_precision, explain_memory_errors, process_group
from swin_dense.engine.log import log_file, logging_to
from swin_dense.engine.report import write_json
from swin_dense.engine.resume import check_resumable, warn_if_inexact
from swin_dense.engine.runner import Job, SwinRunner, needs_full_outputs
from swin_dense.engine.work_dir import CONFIG, claim_for_training
from swin_dense.errors import UserError, check_detection_cap, logger
from swin_dense.files import make_folder
from swin_dense.inference.model import score_in_tiles
from swin_dense.weights.read import Checkpoint, read_checkpoint


def train(
    config: str | Path | None = None,
    work_dir: str | Path | None = None,
    *,
    resume: bool = False,
    load_from: str | None = None,
    device: str | None = None,
    cfg_options: Mapping[str, Any] | None = None,
    started: float | None = None,
    **options: Any,
) -> dict[str, float | None]:
    """Train, and return the metrics of the last validation. `options` are the fields of `TrainOptions`.

    Without a `config`, one is chosen from the `data` and the hardware. `minutes` count from the call, or from the
    `time.monotonic()` at which the user `started` to wait.
    """
    started, cfg_options = started or time.monotonic(), dict(cfg_options or {})
    chosen = TrainOptions(**options).with_length_from(cfg_options)
    if not config:  # The data is read before there is a config to change.
        reading = {key.removeprefix('data.'): cfg_options.pop(key) for key in list(cfg_options) if key[:5] == 'data.'}
        root = reading.pop('root', None)
        chosen = replace(chosen, data=chosen.data or root, data_options={**reading, **chosen.data_options})
    with logging_to():
        stated = read_config(config, cfg_options) if config else Config(_without_config(chosen, work_dir))
    stated_folder, resume = stated.pop('work_dir', None), stated.pop('resume', False) or resume
    if resume and config and Path(config).name == CONFIG and Path(config).with_name(checkpoints.LAST).exists():
        stated_folder = Path(config).parent
    folder = Path(work_dir or stated_folder or Path('work_dirs', stated.experiment_name))
    previous = _previous_run(folder, resume, stated)
    chosen = chosen.for_run(stated, cfg_options, previous)
    if previous and not (config or chosen.recipe):
        raise UserError(f'{previous.source} was trained from a config. Name that, or its config.py, to resume it.')
    load_from = previous.meta['config'].get('load_from') if previous else load_from  # for the record

    target, level = choose_device(device), stated.get('log_level')
    with process_group(target, stated), logging_to(level=level):
        spec, reasons, read = None, list[str](), cache(read_any_checkpoint)
        if not (config or previous):
            chosen, spec, reasons = choose(chosen, hardware_of(target), load_from, read)
        settings = stated if config else chosen_config(chosen, stated.experiment_name, cfg_options)
        if load_from and not (stated.get('load_from') or chosen.lr or 'optim_wrapper.optimizer.lr' in cfg_options):
            reasons += slow_down_for_trained_layers(settings)
        settings.update({'load_from': load_from} if load_from else {})
        batch = _plan_batch(settings, chosen)
        use_folder(settings, chosen.data, chosen.data_options, ('train', 'val'), cfg_options)
        config_file = claim_for_training(folder, previous, settings.default_scope == 'mmdet')
        with _claim(folder), logging_to(log_file(folder), level), explain_memory_errors(), explain_model_failures():
            if len(set(all_gather_object(previous and previous.content['training']['step']))) > 1:
                raise UserError(f'The processes see different checkpoints in {folder}. Use a folder that all share.')
            if resume and not previous:
                logger.info(f'There is no {folder / checkpoints.LAST} to resume, so this run starts at step 0.')
            for reason in reasons:
                logger.info(reason)
            _apply_options(settings, chosen, previous)
            spec, datasets = _read_data(settings, previous, spec, read)
            _check_class_counts(settings, cfg_options, datasets['train'].metainfo['classes'])
            job = _prepare(settings, chosen, batch, target, previous, datasets, read)
            _plan(job, settings, chosen, batch, spec, started)
            del previous, read  # The runner lets go of a checkpoint once it is loaded.
            return _run(settings, job, folder, config_file)


def _run(config: Config, job: Job, folder: Path, config_file: Path) -> dict[str, float | None]:
    runner = SwinRunner(config, folder, job)
    if is_main_process():
        write_config(config, config_file)
        if config_file.name != CONFIG:
            logger.info(f'{CONFIG} has been edited, so it stays. This run writes {config_file}.')
        if job.meta['held_out']:
            write_json(folder / 'split.json', job.split)
    metrics = runner.run()
    files = 'best.pth, last.pth, metrics.json' if 'val' in job.loaders else 'last.pth'
    logger.info(f'Done. {folder} holds {files} and report.html.')
    return metrics


def _without_config(options: TrainOptions, work_dir: str | Path | None) -> dict[str, Any]:
    """All that is known of the config before the data has been read."""
    if not (options.data or work_dir):
        raise UserError('Name your images and labels with --data DIR, or a config.')
    return {'experiment_name': Path(options.data or work_dir or '').expanduser().resolve().name}


def _plan_batch(config: Config, options: TrainOptions) -> Batch:
    for key in ('model', 'train_dataloader', 'train_cfg', 'optim_wrapper'):
        if not config.get(key):
            raise UserError(f'The config {config.experiment_name} has no {key}, so it cannot train.')
    batch = plan_batch(config, get_world_size(), options.batch_size)
    config.optim_wrapper.optimizer.update({'lr': options.lr} if options.lr else {})
    return batch


def _apply_options(config: Config, options: TrainOptions, previous: Checkpoint | None) -> None:
    for name in ('patience', 'max_detections', 'tensorboard'):
        if getattr(options, name) is not None:
            config[name] = getattr(options, name)
    if options.image_size:
        set_image_size(config, options.image_size)
    check_detection_cap(config.get('max_detections'), config.default_scope == 'mmdet')
    config.randomness = {'seed': 0} | dict(config.get('randomness') or {})
    if options.seed is not None:
        config.randomness.seed = options.seed
    if config.randomness.seed is None:  # mmengine's way to ask for a new one
        config.randomness.seed = previous.meta['config']['randomness']['seed'] if previous else sync_random_seed()


def _check_class_counts(config: Config, cfg_options: Mapping[str, Any], classes: list[str]) -> None:
    """Refuse a stated `num_classes` that fitting the model to the data has overwritten."""
    for key, count in cfg_options.items():
        if key.endswith('.num_classes') and value_at(config, key) not in (count, None):
            raise UserError(
                f'{key}={count} cannot be obeyed: the model is sized for the {len(classes)} classes of its data, '
                f'{quoted(classes)}. Leave it out.'
            )


def _prepare(
    config: Config,
    options: TrainOptions,
    batch: Batch,
    device: torch.device,
    previous: Checkpoint | None,
    datasets: Mapping[str, Any],
    read: Callable[[str], Checkpoint],
) -> Job:
    """Build the loaders and the model, with its first weights."""
    classes, synchronised = list(datasets['train'].metainfo['classes']), batch.processes > 1 and device.type == 'cuda'
    loaders = build_loaders(config, datasets, device, batch.accumulation)
    precision = choose_precision(config, device, options.precision)
    check_later_parts(config)
    with building(config, 'hooks'):
        warn_if_inexact(config)
        full_outputs = needs_full_outputs(config, 'val')

    seed_everything(config.randomness.seed)
    model = build_model(config, synchronised, full_outputs)
    if not previous:
        initialise(model, config, classes, read)
    if config.get('tile') and 'val' in datasets:
        score_in_tiles(model, config, 'val', classes)
    return Job(model.to(device), loaders, precision, {'config': config.experiment_name}, previous)


def _plan(
    job: Job, config: Config, options: TrainOptions, batch: Batch, spec: DatasetSpec | None, started: float
) -> None:
    """Give the run its length. After this `config` does not change."""
    epoch, device = len(job.loaders['train']) // batch.accumulation, next(job.model.parameters()).device
    if options.minutes and not options.iters:
        steps, interval = steps_in(options.minutes, started, config, job, batch.accumulation)
        options = replace(options, iters=steps, val_interval=interval)
    steps = plan_length(config, epoch, options.epochs, options.iters)
    if options.minutes:
        config.train_cfg.val_interval = max(config.train_cfg.val_interval, options.val_interval or 1)
    _describe(job, config, options, batch, spec)
    if job.checkpoint:
        check_resumable(job.checkpoint, job.meta, job.training, steps)
    plan, rate = f'{steps} steps of {batch}, {steps / epoch:.3g} epochs', config.optim_wrapper.optimizer.get('lr', 0)
    logger.info(f'Plan: {plan}; learning rate {rate:.3g}; {job.precision} on {device}')
    data = spec.root if spec else config.train_dataloader.dataset.type
    job.shown |= {'data': data, 'plan': plan, 'device': f'{device}, {job.precision}'}


def _describe(job: Job, config: Config, options: TrainOptions, batch: Batch, spec: DatasetSpec | None) -> None:
    """Fill in what the job's checkpoints will say of it."""
    dataset: Any = job.loaders['train'].dataset
    ids = spec.category_ids if spec else getattr(dataset, 'cat_ids', [])
    job.meta = checkpoints.describe(config.to_dict(), dataset.metainfo['classes'], ids)
    job.meta |= {'held_out': spec and spec.held_out, 'recipe': as_plain(options.recipe)}
    splits = spec.splits if spec else {}
    job.split = {name: [str(sample.path) for sample in samples] for name, samples in splits.items()}
    job.training = {
        'images': len(dataset),
        'total_batch': batch.total,
        'labels': {
            stage: spec.label_digest(stage) if spec and stage in splits else annotation_digest(config, stage)
            for stage in job.loaders
        },
        'options': as_plain(asdict(options)),
    }


def _read_data(
    config: Config, previous: Checkpoint | None, spec: DatasetSpec | None, read: Callable[[str], Checkpoint]
) -> tuple[DatasetSpec | None, dict[str, Any]]:
    """The data folder, if a stage reads it, and each stage's data set. The model is sized for their classes."""
    stages = ['train', 'val'][: 2 if config.get('val_dataloader') and config.get('val_cfg', {}) is not None else 1]
    task = task_of(config)
    fit_channel_order(config, previous)
    if splits := tuple(stage for stage in stages if folders(config, stage)):
        spec = read_data(config, splits, previous, bool(previous), spec)
    if spec and 'train' in splits:
        task.fit_classes(config, len(spec.classes))
        task.fit_training_data(config, spec)
        warn_if_vanishing(config, spec)
        warn_if_mirroring(config, spec.classes)
        if previous:
            follow_checkpoint(config, previous, training=True)
        else:
            fit_bands(config, spec, read)
    datasets = {'train': build_dataset(config, 'train', spec)}
    classes = list(datasets['train'].metainfo.get('classes') or ())
    if classes and 'train' not in splits:
        spec = spec and spec.with_classes(classes)
        if (stated := len(task.default_classes(config))) != len(classes):
            logger.info(f'The model is sized for the {len(classes)} classes of its data set, not for {stated}.')
        if stated != len(classes) or config.get('max_detections'):
            task.fit_classes(config, len(classes))
    if spec:
        fit_evaluation(config, spec)
    datasets |= {stage: build_dataset(config, stage, spec) for stage in stages[1:]}
    if len(splits) < len(stages):
        check_own_data(datasets)
    return spec, datasets


def _previous_run(work_dir: Path, resume: bool, config: Config) -> Checkpoint | None:
    last = work_dir / checkpoints.LAST
    if resume and last.exists():
        checkpoint = read_checkpoint(last)
        refuse_planted_code(checkpoint, config.to_dict())
        if 'training' not in checkpoint.content:
            raise UserError(f'{last} holds no training state. Start from its weights with --load-from.')
        return checkpoint
    if last.exists() or (work_dir / checkpoints.BEST).exists():
        remedy = 'Add --resume to go on with it, or choose' if last.exists() else f'It has no {last.name}, so choose'
        raise UserError(f'{work_dir} already holds a run. {remedy} another --work-dir.')
    return None


@contextmanager
def _claim(work_dir: Path) -> Iterator[None]:
    """Keep a second run out of the folder, and clear away what a killed one left half-written."""
    make_folder(work_dir)
    if not is_main_process():
        yield
        return
    lock = FileLock(work_dir / '.lock', timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise UserError(f'Another run is training in {work_dir}. Choose another --work-dir.') from None
    try:
        for name in (checkpoints.LAST, checkpoints.BEST):
            for partial in work_dir.glob(f'{name}.*.partial'):
                partial.unlink()
        yield
    finally:
        lock.release()
