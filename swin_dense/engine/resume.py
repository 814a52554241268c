"""What last.pth holds beside the weights, whether a run may go on from it, and going on."""

from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from mmengine.hooks import ParamSchedulerHook
from mmengine.registry import DATA_SAMPLERS, DATASETS, HOOKS, MODELS, TRANSFORMS

from swin_dense.config.parts import scoped
from swin_dense.config.tree import as_plain, differences, sections
from swin_dense.engine.checkpoints import BEST
from swin_dense.engine.devices import GUARDED
from swin_dense.engine.report import History, headline, plain_metrics
from swin_dense.errors import UserError, logger
from swin_dense.fast.twins import stock_named
from swin_dense.report.scores import in_words
from swin_dense.weights.load import load_weights
from swin_dense.weights.read import Checkpoint, read_checkpoint

# These remember earlier samples or steps, or draw from a generator of their own.
_STATEFUL = ('Albu', 'BatchSyncRandomResize', 'CachedMixUp', 'CachedMosaic', 'EarlyStoppingHook')
_LIBRARIES = ('mmengine', 'mmcv', 'mmdet', 'mmseg', 'swin_dense')


def training_state(runner: Any, step: int, validation_due: bool) -> dict[str, Any]:
    wrapper, noted = runner.optim_wrapper, runner.message_hub.runtime_info
    return runner.job.training | {
        'step': step,
        'validation_due': validation_due,
        'optimizer': wrapper.optimizer.state_dict()['state'],
        'scaler': wrapper.loss_scaler.state_dict() if hasattr(wrapper, 'loss_scaler') else {},
        'history': asdict(runner.history),
        # What mmengine's CheckpointHook needs to go on pruning and comparing.
        'best_scores': {key: float(value) for key, value in noted.items() if key.startswith('best_score')},
        'kept_checkpoints': list(noted.get('keep_ckpt_ids', [])),
    }


def stored_state(checkpoint: Checkpoint) -> dict[str, Any]:
    """The `training` entry of any format, as the newest has it."""
    training = checkpoint.content['training']
    if checkpoint.meta['format_version'] == 1:
        batch = checkpoint.meta['config']['auto_scale_lr']['base_batch_size']
        training = {'total_batch': batch, 'labels': {}, 'best_scores': {}, 'kept_checkpoints': []} | training
    return training


def check_resumable(checkpoint: Checkpoint, meta: dict[str, Any], training: dict[str, Any], steps: int) -> None:
    """Refuse, by name, each change that would make the rest of the run a different experiment."""
    stored = stored_state(checkpoint)
    changes = list(differences(_identity(checkpoint.meta, stored), _identity(meta, training), ''))
    if training['images'] > stored['images']:
        changes.append(f'the number of training images (was {stored["images"]}, now {training["images"]})')
    if changes:
        raise UserError(
            f'Cannot resume {checkpoint.source} with other settings: {"; ".join(changes[:4])}. Repeat the first '
            f"run's settings, or start a new run from its weights with --load-from and another --work-dir."
        )
    if stored['step'] > steps:
        raise UserError(
            f'{checkpoint.source} has taken {stored["step"]} steps, more than the {steps} asked for. Raise --iters.'
        )


def _identity(meta: dict[str, Any], training: dict[str, Any]) -> dict[str, Any]:
    config = as_plain(meta['config'])
    model, wrapper, loader = stock_named(config['model']), config['optim_wrapper'], config['train_dataloader']
    for section in sections(model):
        for key in ('with_cp', 'attention', 'pretrained', 'init_cfg', 'test_cfg', 'class_shares'):
            section.pop(key, None)
        if section is not model and model.get('train_cfg'):
            section.pop('train_cfg', None)  # A detector hands its own on to its heads.
    for section in sections(loader):
        for key in ('force_rgb', 'data_root', 'data_prefix', 'ann_file'):  # Format 1 implies the first. Data may move.
            section.pop(key, None)
    if wrapper.get('type') in GUARDED:
        wrapper = {key: value for key, value in wrapper.items() if key not in ('type', 'dtype', 'loss_scale')}
    return {
        'the total batch size': training['total_batch'],
        'the seed': config['randomness']['seed'],
        'the classes': meta['dataset_meta']['classes'],
        'model': model,
        # The optimiser's state follows the layout of the Swin that was built.
        'fast': config.get('fast', True) or not model.get('backbone', {}).get('type', '').endswith('SwinTransformer'),
        'optim_wrapper': wrapper,
        'train_dataloader': {key: loader.get(key) for key in ('dataset', 'sampler', 'batch_sampler')},
    }


def restore(runner: Any, checkpoint: Checkpoint) -> None:
    """Put the runner where it was. Hooks have had the checkpoint already."""
    stored, wrapper, loop = stored_state(checkpoint), runner.optim_wrapper, runner.train_loop
    wrapper.optimizer.load_state_dict(wrapper.optimizer.state_dict() | {'state': stored['optimizer']})
    if stored['scaler'] and hasattr(wrapper, 'loss_scaler'):
        wrapper.loss_scaler.load_state_dict(stored['scaler'])
    loop.iter, loop.epoch = stored['step'], stored['step'] // loop.steps_per_epoch
    loop.validation_due, runner.history = stored['validation_due'], History(**stored['history'])
    scores = {key: float(value) for key, value in stored['best_scores'].items() if key.startswith('best_score')}
    runner.message_hub.update_info_dict(scores | {'keep_ckpt_ids': list(map(int, stored['kept_checkpoints']))})
    _replay_schedule(runner)
    logger.info(f'Resumed at step {loop.iter} of {loop.max_iters}.')

    if gone := stored['images'] - runner.job.training['images']:
        logger.warning(f'{gone} of the training images are gone, so the rest come in another order.')
    changed = [
        name for name, digest in runner.job.training['labels'].items() if stored['labels'].get(name, digest) != digest
    ]
    if changed:
        logger.warning(f'The {" and ".join(changed)} labels have changed since the checkpoint was written.')
    if 'val' in changed and runner.history.evaluations and Path(runner.work_dir, BEST).exists():
        _score_best_afresh(runner)


def _replay_schedule(runner: Any) -> None:
    """Replaying the schedule, where restoring it would not, also gives a lengthened run its proper rates."""
    validations = {point['step']: point['metrics'] for point in runner.history.validations}
    for hook in [hook for hook in runner.hooks if isinstance(hook, ParamSchedulerHook)]:
        for step in range(1, runner.iter + 1):
            hook.after_train_iter(runner, step - 1)
            if step % runner.train_loop.steps_per_epoch == 0:
                hook.after_train_epoch(runner)
            hook.after_val_epoch(runner, validations.get(step))


def _score_best_afresh(runner: Any) -> None:
    """Scores on the old labels cannot be compared with those to come."""
    model, best = runner.network, read_checkpoint(Path(runner.work_dir, BEST))
    live = {key: value.clone() for key, value in model.state_dict().items()}
    load_weights(model, best, 'exact')
    metrics = plain_metrics(runner.score_quietly(), runner.metric)
    model.load_state_dict(live)
    runner.history.evaluations = [{'step': best.meta['step'], **headline(metrics, runner.metric)}]
    logger.info(f'{BEST}, scored afresh: {in_words(runner.history.evaluations[0])}')


def warn_if_inexact(config: Any) -> None:
    if names := list(dict.fromkeys(_inexact_parts(config))):
        logger.warning(
            f'A resumed run may differ from an unbroken one, because last.pth does not hold the state of: '
            f'{", ".join(names)}.'
        )


def _inexact_parts(config: Any) -> Iterator[str]:
    if config.train_dataloader.get('in_order') is False:
        yield 'train_dataloader.in_order'
    hooks = [config.get('custom_hooks'), config.get('default_hooks')]
    for section in sections([config.train_dataloader, config.model.get('data_preprocessor'), hooks]):
        name = section.get('type')
        if not isinstance(name, str):
            continue
        found = (scoped(registry).get(name) for registry in (HOOKS, TRANSFORMS, DATASETS, DATA_SAMPLERS, MODELS))
        part = next(filter(None, found), None)
        is_own = part and part.__module__.partition('.')[0] not in _LIBRARIES
        # mmengine hands each hook the checkpoint, in which it can keep its state.
        if name in _STATEFUL or (is_own and 'after_load_checkpoint' not in vars(part)):
            yield name
