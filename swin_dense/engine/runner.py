"""mmengine's Runner, with the parts that every run gets, and with our safe readers and writers."""

from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any
from uuid import uuid4

import torch
from mmengine.config import Config
from mmengine.dist import is_distributed, is_main_process
from mmengine.evaluator import Evaluator
from mmengine.hooks import EMAHook, Hook
from mmengine.logging import MMLogger
from mmengine.model import convert_sync_batchnorm, is_model_wrapper
from mmengine.model.efficient_conv_bn_eval import turn_on_efficient_conv_bn_eval_for_single_model
from mmengine.registry import HOOKS, METRICS, MODEL_WRAPPERS
from mmengine.runner import Runner
from torch import nn
from torch.utils.data import DataLoader

from swin_dense.compat.failures import blaming
from swin_dense.config.data import PARTS, metrics_of
from swin_dense.config.parts import scoped
from swin_dense.config.tree import as_plain, sections
from swin_dense.engine import checkpoints, optimiser, progress
from swin_dense.engine.devices import agree_on_kernels, autocast
from swin_dense.engine.loading import stop_workers
from swin_dense.engine.log import quieten_mmengine
from swin_dense.engine.loop import StepLoop, plain_worker_errors
from swin_dense.engine.metric import Metric
from swin_dense.engine.param_groups import check_custom_keys, optimiser_settings
from swin_dense.engine.report import History, Metrics, ReportHook
from swin_dense.engine.resume import restore, training_state
from swin_dense.errors import UserError, logger
from swin_dense.ops.tf32 import true_float32
from swin_dense.weights.load import load_weights
from swin_dense.weights.read import Checkpoint, as_checkpoint

_RUNNER_KEYS = ('default_hooks', 'custom_hooks', 'env_cfg', 'log_processor', 'visualizer', 'randomness')
# These read predictions in our compact form too, if at all.
_EASY_READERS = (
    *('DetectionMetric', 'SemanticMetric', 'CocoMetric', 'IoUMetric', 'IterTimerHook', 'LoggerHook'),
    *('DetVisualizationHook', 'SegVisualizationHook'),
)


def _recompute(module: nn.Module) -> None:
    """mmengine takes the reentrant form, under which a backbone silently gets no gradients."""
    module.forward = partial(torch.utils.checkpoint.checkpoint, module.forward, use_reentrant=False)


_MODULE_KEYS = {
    'activation_checkpointing': _recompute,
    'efficient_conv_bn_eval': turn_on_efficient_conv_bn_eval_for_single_model,
}


@dataclass
class Job:
    """What is built or read before the runner is, because the config that runs depends on it."""

    model: nn.Module
    loaders: dict[str, DataLoader]  # for 'train' and perhaps 'val', or for 'test'
    precision: str
    shown: dict[str, object]  # in the report
    checkpoint: Checkpoint | None = None  # to resume from, or to test
    meta: dict[str, Any] = field(default_factory=dict)  # of the checkpoints to write
    training: dict[str, Any] = field(default_factory=dict)  # the part of their training state that never changes
    split: dict[str, list[str]] = field(default_factory=dict)  # each split's images


def needs_full_outputs(config: Config, stage: str) -> bool:
    """Whether others' code reads the predictions of 'val' or 'test', so that they must have their stock form."""
    readers, methods = metrics_of(config, stage), (f'after_{stage}_iter', '_after_iter')
    for hook in filter(None, [*(config.get('default_hooks') or {}).values(), *(config.get('custom_hooks') or [])]):
        kind = scoped(HOOKS).get(hook['type']) or Hook
        readers += [hook] * any(getattr(kind, name) is not getattr(Hook, name) for name in methods)
    return any(reader.get('draw') or reader['type'] not in _EASY_READERS for reader in readers)


class SwinRunner(Runner):
    model: nn.Module
    _log_dir: str

    def __init__(self, config: Config, work_dir: Path, job: Job) -> None:
        self.job, self.history, self.cleanup = job, History(), ExitStack()
        self.metrics: Metrics = {}  # of the latest evaluation
        self.metric: Any = None  # ours, among the evaluator's
        settings = as_plain({key: config[key] for key in _RUNNER_KEYS if config.get(key) is not None})
        # mmengine's own lines, and its folder for each start, are for the configs that ask for them.
        self.is_verbose = bool(settings.keys() & {'log_processor', 'visualizer'})
        self.is_verbose |= bool(settings.get('default_hooks', {}).get('logger'))
        settings['default_hooks'] = self._default_hooks(config) | settings.get('default_hooks', {})
        for stage, loader in job.loaders.items():
            settings |= {f'{stage}_dataloader': loader, f'{stage}_cfg': as_plain(config.get(f'{stage}_cfg') or {})}
            if stage != 'train':
                settings[f'{stage}_evaluator'] = as_plain(config.get(f'{stage}_evaluator') or [])
        if 'train' in job.loaders:
            settings['optim_wrapper'] = optimiser_settings(config, job.precision)
            settings['param_scheduler'] = config.param_scheduler or None
            settings.setdefault('log_processor', {'by_epoch': config.train_cfg.by_epoch})
        self.cleanup.callback(self._tidy)
        with blaming('the hooks, the log or the visualizer', FileNotFoundError):
            super().__init__(
                job.model,
                str(work_dir),
                # A hook asks every run for the config as text, and formatting that takes seconds.
                cfg=Config(config.to_dict(), format_python_code='visualizer' in settings),
                resume='train' in job.loaders and job.checkpoint is not None,
                launcher='pytorch' if is_distributed() else 'none',
                default_scope=config.default_scope,
                # mmengine shares loggers and scopes between runners of one name.
                experiment_name=f'{config.experiment_name}_{uuid4().hex[:6]}',
                **{'randomness': {'seed': 0}, 'env_cfg': {}} | settings,
            )

    def _default_hooks(self, config: Config) -> dict[str, Any]:
        hooks: dict[str, Any] = dict(checkpoint=None, progress=progress.ProgressHook(), report=ReportHook())
        if self.is_verbose:
            hooks['logger'] = dict(type='LoggerHook', log_metric_by_epoch=False)
        else:
            hooks |= dict(logger=None, timer=None)
        if 'train' in self.job.loaders:
            hooks['state'] = checkpoints.RunStateHook(config.get('checkpoint_minutes', 15), config.get('patience'))
            hooks |= {'curves': progress.CurvesToTensorBoardHook()} if config.get('tensorboard') else {}
        return hooks

    @property
    def network(self) -> Any:
        """The model without its wrapper for several processes."""
        return self.model.module if is_model_wrapper(self.model) else self.model

    @property
    def evaluation(self) -> Any:
        return self.val_loop if 'train' in self.job.loaders else self.test_loop

    def run(self) -> Metrics:
        """Train or test, and return the metrics of the last evaluation."""
        device = next(self.model.parameters()).device
        with self.cleanup, plain_worker_errors(), true_float32(device):
            agree_on_kernels(self.model)
            if 'train' in self.job.loaders:
                self.train()
            else:
                if self.job.precision != 'fp32':  # The loop switches off any autocast from outside it.
                    self.network.test_step = autocast(device, self.job.precision)(self.network.test_step)
                self.test()
        return self.metrics

    @torch.no_grad()
    def score_quietly(self, batches: int | None = None) -> dict[str, Any]:
        """The evaluator's figures on the validation data, or on its first `batches`, with no hook called."""
        loop, model = self.val_loop, self.network.eval()
        for batch in islice(loop.dataloader, batches):
            loop.evaluator.process(model.val_step(batch), batch)
        return loop.evaluator.evaluate(len(loop.dataloader.dataset))

    def _tidy(self) -> None:
        for loader in self.job.loaders.values():
            stop_workers(loader._iterator)
        with suppress(OSError):  # It stays if anything was written there.
            Path(self._log_dir).rmdir()

    def build_train_loop(self, loop: Any) -> Any:
        if isinstance(loop, dict):
            loop = StepLoop(self, self._train_dataloader, **{key: loop[key] for key in loop.keys() - {'by_epoch'}})
        return loop

    def build_val_loop(self, loop: Any) -> Any:
        with blaming('val_cfg or val_evaluator', FileNotFoundError):
            return super().build_val_loop(loop)

    def build_test_loop(self, loop: Any) -> Any:
        with blaming('test_cfg or test_evaluator', FileNotFoundError):
            return super().build_test_loop(loop)

    def build_evaluator(self, evaluator: Any) -> Evaluator:
        """The config's evaluator. Where our metric is not in it, that joins in to fill the report."""
        name, cap = PARTS[self.cfg.default_scope].metric, self.cfg.get('max_detections')
        stated = [part for part in sections(evaluator) if part.get('type') == name]
        ours = stated[0] if stated else {'type': name}
        ours.update({'max_detections': cap} if cap and self.cfg.default_scope == 'mmdet' else {})
        # mmdet's users know the figures under the prefix of its metric.
        watchers = [self.cfg.get(key) for key in ('default_hooks', 'custom_hooks', 'param_scheduler')]
        if any('coco/' in str([part.get('save_best'), part.get('monitor')]) for part in sections(watchers)):
            ours.setdefault('prefix', 'coco')
        built = super().build_evaluator(evaluator)
        if not stated:
            built.metrics = [*built.metrics, METRICS.build(ours)]
        self.metric = next(metric for metric in built.metrics if isinstance(metric, Metric))
        dataset: Any = self.job.loaders['val' if 'val' in self.job.loaders else 'test'].dataset
        self.metric.dataset = dataset
        self.metric.classes, self.metric.silent = list(dataset.metainfo['classes']), bool(evaluator and not stated)
        self.metric.check(built.metrics)
        return built

    def build_optim_wrapper(self, optim_wrapper: Any) -> Any:
        parts = self.train_loop.batches.accumulation
        check_custom_keys(optim_wrapper, self.network)
        if optim_wrapper['type'] is not optimiser.GuardedOptimWrapper:
            logger.info(f'With the {optim_wrapper["type"]}, a step that is not finite is not skipped.')
        optim_wrapper.update({'accumulative_counts': parts} if parts > 1 else {})
        with blaming(f'optim_wrapper with the optimizer {optim_wrapper.get("optimizer")}'):
            return super().build_optim_wrapper(optim_wrapper)

    def build_param_scheduler(self, scheduler: Any) -> Any:
        with blaming('param_scheduler'):
            return super().build_param_scheduler(scheduler)

    def build_logger(self, *arguments: Any, **options: Any) -> MMLogger:
        return quieten_mmengine(self.cfg.get('log_level') or ('INFO' if self.is_verbose else 'WARNING'))

    def build_visualizer(self, visualizer: Any = None) -> Any:
        # A second visualizer of one name would be the first again, and write to the first run's folder.
        return super().build_visualizer((visualizer or {'type': 'Visualizer'}) | {'name': self.experiment_name})

    def build_model(self, model: Any) -> nn.Module:
        """Apply the two keys that mmengine would apply later, and without a clear message."""
        for key, apply in _MODULE_KEYS.items():
            names = self.cfg.pop(key, None) if 'train' in self.job.loaders else None
            for name in [names] if isinstance(names, str) else names or []:
                with blaming(f'{key} for {name!r}', AttributeError, RuntimeError):
                    apply(model.get_submodule(name))
        return model

    def wrap_model(self, model_wrapper_cfg: Any, model: nn.Module) -> nn.Module:
        """mmengine would move the model to a device of its own choice, and wraps it on GPUs only."""
        usual = dict(broadcast_buffers=False, find_unused_parameters=self.cfg.get('find_unused_parameters', False))
        settings = {'type': 'MMDistributedDataParallel'} | usual | as_plain(model_wrapper_cfg or {})
        if not scoped(MODEL_WRAPPERS).get(settings['type']):
            raise UserError(f'model_wrapper_cfg: there is no {settings["type"]}.')
        if not (self.distributed and 'train' in self.job.loaders):
            return model
        if self.cfg.get('sync_bn'):
            if next(model.parameters()).is_cpu:
                raise UserError('sync_bn needs GPUs. Remove it to train on several CPU processes.')
            model = convert_sync_batchnorm(model)
        with blaming('model_wrapper_cfg'):
            return MODEL_WRAPPERS.build(settings, default_args={'module': model})

    def load_or_resume(self) -> None:
        checkpoint, self.job.checkpoint = self.job.checkpoint, None  # which frees its memory
        if checkpoint and self._resume:
            # A hook may exchange the weights, as EMAHook does with the averaged and the live ones.
            self.call_hook('after_load_checkpoint', checkpoint=checkpoint.content)
            content = checkpoint.content
            if 'ema_state_dict' in content and not any(isinstance(hook, EMAHook) for hook in self.hooks):
                logger.warning('The run had an EMAHook. Without it, it goes on from the live weights, not the average.')
                content = {key: value for key, value in content['ema_state_dict'].items() if key != 'steps'}
            load_weights(self.network, as_checkpoint(content, checkpoint.source), 'exact')
            restore(self, checkpoint)
        elif checkpoint:
            self.call_hook(
                'after_load_checkpoint', checkpoint=checkpoint.content | {'state_dict': self.network.state_dict()}
            )

    def save_checkpoint(  # type: ignore[override]
        self, out_dir: str, filename: str, file_client_args: Any = None, *, meta: dict, **options: Any
    ) -> None:
        """Serves mmengine's CheckpointHook too, so that its files are in our format and are written whole."""
        if not is_main_process():
            return
        step = meta['iter']
        content = {'state_dict': dict(self.network.state_dict()), 'meta': self.job.meta | {'step': step}}
        self.call_hook('before_save_checkpoint', checkpoint=content)
        if options.get('save_optimizer', True):
            content['training'] = training_state(self, step, options.get('validation_due', False))
        else:
            content.pop('ema_state_dict', None)
        checkpoints.save(content, Path(out_dir, filename))

    def _init_model_weights(self) -> None:
        """Done before the job is handed over, and only where training starts afresh."""

    def dump_config(self) -> None:
        """Done by the caller, under a fixed name."""

    def _log_env(self, env_cfg: dict) -> None:
        """Hundreds of lines, and a second spent on asking compilers for their versions."""
