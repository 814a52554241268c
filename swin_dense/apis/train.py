"""Training, from a config and a data folder to a work directory."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from mmengine.config import Config
from mmengine.dist import all_gather_object, get_world_size, is_main_process

from swin_dense.apis.build import build_dataset, build_model, data_root, read_data
from swin_dense.apis.initialise import initialise
from swin_dense.config.read import read_config, write_config
from swin_dense.config.stored import refuse_planted_code
from swin_dense.config.tree import as_plain
from swin_dense.engine import checkpoints
from swin_dense.engine.dataset import seed_everything
from swin_dense.engine.devices import choose_device, choose_precision, explain_memory_errors, process_group
from swin_dense.engine.evaluation import EvaluationJob
from swin_dense.engine.log import log_file, logger, logging_to
from swin_dense.engine.loop import TrainingJob
from swin_dense.engine.outputs import write_json
from swin_dense.engine.plan import make_plan
from swin_dense.engine.runner import SwinRunner
from swin_dense.errors import UserError
from swin_dense.files import make_folder
from swin_dense.tasks import task_of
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
    settings, chosen = read_config(config, cfg_options), TrainOptions(**options)
    folder = Path(work_dir or settings.pop('work_dir', None) or Path('work_dirs', settings.experiment_name))
    previous = _previous_run(folder, resume, settings)
    if previous:
        chosen = chosen.inherit(previous.content['training']['options'])
    root = data_root(settings, chosen.data, chosen.data_options)
    chosen = replace(chosen, data=root.absolute())
    for name in ('precision', 'patience', 'max_detections', 'tensorboard'):
        if getattr(chosen, name) is not None:
            settings[name] = getattr(chosen, name)
    if chosen.seed is not None:
        settings.randomness.seed = chosen.seed
    if load_from:
        settings.load_from = load_from

    target = choose_device(device)
    with process_group(target), logging_to(), _claim(folder), logging_to(log_file(folder)), explain_memory_errors():
        if len(set(all_gather_object(previous and previous.content['training']['step']))) > 1:
            raise UserError(f'The processes see different checkpoints in {folder}. Use a folder that all nodes share.')
        if resume and not previous:
            logger.info(f'There is no {folder / checkpoints.LAST} to resume, so this run starts at step 0.')
        runner, training, validation = _prepare(settings, chosen, folder, target, previous)
        del previous  # The loop lets go of it once it is loaded.
        scores = runner.fit(training, validation)
        logger.info(f'Done. {folder} holds best.pth, last.pth, metrics.json and report.html.')
        return scores.metrics


def _prepare(
    config: Config, options: TrainOptions, work_dir: Path, device: torch.device, previous: Checkpoint | None
) -> tuple[SwinRunner, TrainingJob, EvaluationJob]:
    task, processes = task_of(config), get_world_size()
    spec = read_data(config, ('train', 'val'))
    task.fit_classes(config, len(spec.classes))
    task.fit_training_data(config, spec)
    dataset = build_dataset(config, config.train_dataloader.dataset, spec, 'train')
    plan = make_plan(config, len(dataset), processes, options.batch_size, options.epochs, options.iters)
    synchronised = processes > 1 and device.type == 'cuda'
    task.check_batch(config, plan.batch_size, synchronised)
    precision = choose_precision(config.get('precision'), device)
    meta = checkpoints.describe(config.to_dict(), spec.classes, spec.category_ids)
    if previous:
        checkpoints.check_resumable(previous, meta, plan.images)
    logger.info(f'Plan: {plan}; learning rate {config.optim_wrapper.optimizer.lr:.3g}; {precision} on {device}')

    seed_everything(config.randomness.seed)
    model = build_model(config, synchronised)
    if not previous:
        initialise(model, config, spec.classes)
    if is_main_process():
        write_config(config, work_dir / 'config.py')
        if spec.made_split:
            write_json(work_dir / 'split.json', {k: [str(s.path) for s in v] for k, v in spec.splits.items()})

    shown = {'config': config.experiment_name, 'data': spec.root, 'plan': plan, 'device': f'{device}, {precision}'}
    training = TrainingJob(dataset, plan, precision, meta, as_plain(asdict(options)), shown, previous)
    loader = config.val_dataloader
    validation_set = build_dataset(config, loader.dataset, spec, 'val')
    validation = EvaluationJob(task, validation_set, task.metric(config, spec), loader.batch_size, loader.num_workers)
    return SwinRunner(config, model.to(device), work_dir), training, validation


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
