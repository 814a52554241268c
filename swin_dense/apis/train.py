"""Training, from a config and a data folder to a work directory."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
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
from swin_dense.compat.failures import explain_model_failures
from swin_dense.config.bands import fit_bands, follow_checkpoint
from swin_dense.config.data import fit_channel_order, fit_evaluation, folders, read_data, use_folder
from swin_dense.config.plan import Batch, plan_batch, plan_length
from swin_dense.config.read import read_config
from swin_dense.config.stored import refuse_planted_code
from swin_dense.config.task import task_of
from swin_dense.config.tree import as_plain
from swin_dense.config.write import write_config
from swin_dense.data.spec import DatasetSpec
from swin_dense.engine import checkpoints
from swin_dense.engine.dataset import seed_everything
from swin_dense.engine.devices import choose_device, choose_precision, explain_memory_errors, process_group
from swin_dense.engine.log import log_file, logging_to
from swin_dense.engine.report import write_json
from swin_dense.engine.resume import check_resumable, warn_if_inexact
from swin_dense.engine.runner import Job, SwinRunner, needs_full_outputs
from swin_dense.engine.work_dir import CONFIG, claim_for_training
from swin_dense.errors import UserError, logger
from swin_dense.files import make_folder
from swin_dense.weights.read import Checkpoint, read_checkpoint


@dataclass(frozen=True)
class TrainOptions:
    """The options of `swin-dense train` that a resumed run inherits where they are left out."""

    data: str | Path | None = None
    data_options: Mapping[str, Any] = field(default_factory=dict)
    epochs: int | None = None
    iters: int | None = None
    batch_size: int | None = None
    seed: int | None = None
    precision: str | None = None
    patience: int | None = None
    max_detections: int | None = None
    tensorboard: bool | None = None

    def inherit(self, earlier: Mapping[str, Any]) -> 'TrainOptions':
        missing = [name for name, value in asdict(self).items() if value is None or value == {}]
        if self.epochs or self.iters:
            missing = [name for name in missing if name not in ('epochs', 'iters')]
        return replace(self, **{name: earlier[name] for name in missing if name in earlier})


def train(
    config: str | Path,
    work_dir: str | Path | None = None,
    *,
    resume: bool = False,
    load_from: str | None = None,
    device: str | None = None,
    cfg_options: Mapping[str, Any] | None = None,
    **options: Any,
) -> dict[str, float | None]:
    """Train, and return the metrics of the last validation. `options` are the fields of `TrainOptions`."""
    cfg_options, chosen = dict(cfg_options or {}), TrainOptions(**options)
    # The schedule follows these two as it follows --epochs and --iters, unless it is changed along with them.
    for name in () if any(key.startswith('param_scheduler') for key in cfg_options) else ('epochs', 'iters'):
        if isinstance(length := cfg_options.get(f'train_cfg.max_{name}'), int) and length > 0:
            if chosen.epochs or chosen.iters:
                raise UserError(f'train_cfg.max_{name} has no effect beside --epochs or --iters. Give one length.')
            chosen = replace(chosen, **{name: cfg_options.pop(f'train_cfg.max_{name}')})
    with logging_to():
        settings = read_config(config, cfg_options)
    stated_folder, resume = settings.pop('work_dir', None), settings.pop('resume', False) or resume
    folder = Path(work_dir or stated_folder or Path('work_dirs', settings.experiment_name))
    for key in ('model', 'train_dataloader', 'train_cfg', 'optim_wrapper'):
        if not settings.get(key):
            raise UserError(f'The config {settings.experiment_name} has no {key}, so it cannot train.')
    previous = _previous_run(folder, resume, settings)
    if previous:
        chosen = chosen.inherit(previous.content['training']['options'])
    if load_from:
        settings.load_from = load_from

    target, level = choose_device(device), settings.get('log_level')
    with process_group(target, settings), logging_to(level=level):
        batch = plan_batch(settings, get_world_size(), chosen.batch_size)
        use_folder(settings, chosen.data, chosen.data_options, ('train', 'val'))
        config_file = claim_for_training(folder, previous)
        with _claim(folder), logging_to(log_file(folder), level), explain_memory_errors(), explain_model_failures():
            if len(set(all_gather_object(previous and previous.content['training']['step']))) > 1:
                raise UserError(f'The processes see different checkpoints in {folder}. Use a folder that all share.')
            if resume and not previous:
                logger.info(f'There is no {folder / checkpoints.LAST} to resume, so this run starts at step 0.')
            _apply_options(settings, chosen, previous)
            job = _prepare(settings, chosen, batch, target, previous)
            del previous  # The runner lets go of it once it is loaded.
            runner = SwinRunner(settings, folder, job)
            if is_main_process():
                write_config(settings, config_file)
                if config_file.name != CONFIG:
                    logger.info(f'{CONFIG} has been edited, so it stays. This run writes {config_file}.')
                if job.meta['held_out']:
                    write_json(folder / 'split.json', job.split)
            metrics = runner.run()
            files = 'best.pth, last.pth, metrics.json' if 'val' in job.loaders else 'last.pth'
            logger.info(f'Done. {folder} holds {files} and report.html.')
            return metrics


def _apply_options(config: Config, options: TrainOptions, previous: Checkpoint | None) -> None:
    for name in ('patience', 'max_detections', 'tensorboard'):
        if getattr(options, name) is not None:
            config[name] = getattr(options, name)
    config.randomness = {'seed': 0} | dict(config.get('randomness') or {})
    if options.seed is not None:
        config.randomness.seed = options.seed
    if config.randomness.seed is None:  # mmengine's way to ask for a new one
        config.randomness.seed = previous.meta['config']['randomness']['seed'] if previous else sync_random_seed()


def _prepare(
    config: Config, options: TrainOptions, batch: Batch, device: torch.device, previous: Checkpoint | None
) -> Job:
    """Fit `config` to the data and the options, and build what it then describes. After this it does not change."""
    stages = ['train', 'val'][: 2 if config.get('val_dataloader') and config.get('val_cfg', {}) is not None else 1]
    spec, datasets = _read_data(config, stages, previous)
    classes, synchronised = list(datasets['train'].metainfo['classes']), batch.processes > 1 and device.type == 'cuda'
    loaders = build_loaders(config, datasets, device, batch.accumulation)
    epoch = len(loaders['train']) // batch.accumulation
    steps = plan_length(config, epoch, options.epochs, options.iters)
    precision = choose_precision(config, device, options.precision)
    check_later_parts(config)

    ids = spec.category_ids if spec else getattr(datasets['train'], 'cat_ids', [])
    meta = checkpoints.describe(config.to_dict(), classes, ids) | {'held_out': spec and spec.held_out}
    training = {
        'images': len(datasets['train']),
        'total_batch': batch.total,
        'labels': {split: spec.label_digest(split) for split in spec.splits} if spec else {},
        'options': as_plain(asdict(replace(options, data=config.data.root if spec else None))),
    }
    if previous:
        check_resumable(previous, meta, training, steps)
    plan, rate = f'{steps} steps of {batch}, {steps / epoch:.3g} epochs', config.optim_wrapper.optimizer.get('lr', 0)
    logger.info(f'Plan: {plan}; learning rate {rate:.3g}; {precision} on {device}')
    with building(config, 'hooks'):
        warn_if_inexact(config)
        full_outputs = needs_full_outputs(config, 'val')

    seed_everything(config.randomness.seed)
    model = build_model(config, synchronised, full_outputs)
    if not previous:
        initialise(model, config, classes)
    data = spec.root if spec else config.train_dataloader.dataset.type
    shown = {'config': config.experiment_name, 'data': data, 'plan': plan, 'device': f'{device}, {precision}'}
    split = {name: [str(sample.path) for sample in samples] for name, samples in spec.splits.items()} if spec else {}
    return Job(model.to(device), loaders, precision, shown, previous, meta, training, split)


def _read_data(
    config: Config, stages: list[str], previous: Checkpoint | None
) -> tuple[DatasetSpec | None, dict[str, Any]]:
    """The data folder, if a stage reads it, and each stage's data set. The model is sized for their classes."""
    task, spec = task_of(config), None
    fit_channel_order(config, previous)
    if splits := tuple(stage for stage in stages if folders(config, stage)):
        spec = read_data(config, splits, previous, resuming=bool(previous))
    if spec and 'train' in splits:
        task.fit_classes(config, len(spec.classes))
        task.fit_training_data(config, spec)
        if previous:
            follow_checkpoint(config, previous, training=True)
        else:
            fit_bands(config, spec, read_any_checkpoint)
    datasets = {'train': build_dataset(config, 'train', spec)}
    classes = list(datasets['train'].metainfo['classes'])
    if 'train' not in splits:
        spec = spec and spec.with_classes(classes)
        if (stated := len(task.default_classes(config))) != len(classes):
            logger.info(f'The model is sized for the {len(classes)} classes of its data set, not for {stated}.')
        if stated != len(classes) or config.get('max_detections'):
            task.fit_classes(config, len(classes))
    if spec:
        fit_evaluation(config, spec)
    return spec, datasets | {stage: build_dataset(config, stage, spec) for stage in stages[1:]}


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
