"""mmengine's Runner around a model that is already built and initialised."""

from pathlib import Path
from typing import Any
from uuid import uuid4

from mmengine.config import Config
from mmengine.dist import barrier, is_distributed
from mmengine.logging import MMLogger
from mmengine.runner import Runner
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from swin_dense.config.tree import as_plain
from swin_dense.engine.evaluation import Evaluation, EvaluationJob, EvaluationLoop
from swin_dense.engine.log import quieten_mmengine
from swin_dense.engine.loop import TrainingJob, TrainingLoop
from swin_dense.engine.param_groups import optimiser_settings
from swin_dense.engine.task import Scores
from swin_dense.errors import UserError

# Our loops do the work of these.
_REPLACED_HOOKS = ('runtime_info', 'timer', 'sampler_seed', 'logger', 'checkpoint')


class SwinRunner(Runner):
    model: nn.Module
    _log_dir: str

    def __init__(self, config: Config, model: nn.Module, work_dir: Path) -> None:
        super().__init__(
            model,
            str(work_dir),
            cfg=config,
            default_hooks=dict.fromkeys(_REPLACED_HOOKS),
            custom_hooks=config.get('custom_hooks'),
            launcher='pytorch' if is_distributed() else 'none',
            env_cfg=config.get('env_cfg', {}),
            default_scope=config.default_scope,
            randomness=config.get('randomness', {'seed': 0}),
            experiment_name=uuid4().hex,  # mmengine shares loggers and scopes between runners of one name
        )

    def fit(self, training: TrainingJob, validation: EvaluationJob) -> Scores:
        """Train, and return the scores of the last validation."""
        if self.distributed:
            unused = self.cfg.get('find_unused_parameters', False)
            self.model = DistributedDataParallel(self.model, broadcast_buffers=False, find_unused_parameters=unused)
        self.optim_wrapper = optimiser_settings(self.cfg)
        self.param_schedulers = as_plain(self.cfg.param_scheduler)
        self._resume = training.resume_from is not None
        self._train_loop = loop = TrainingLoop(self, training)
        self._val_loop = EvaluationLoop(self, validation, 'val')
        self.train()
        assert loop.scores is not None
        return loop.scores

    def evaluate(self, job: EvaluationJob) -> Evaluation:
        self._test_loop = EvaluationLoop(self, job, 'test')
        return self.test()

    def build_logger(self, *arguments: Any, **options: Any) -> MMLogger:
        """mmengine speaks only to warn, and its folder for each start is not needed."""
        barrier()
        if self.rank == 0 and not any(Path(self._log_dir).iterdir()):
            Path(self._log_dir).rmdir()
        self._log_dir = self.work_dir
        return quieten_mmengine()

    def build_optim_wrapper(self, optim_wrapper: Any) -> Any:
        try:
            return super().build_optim_wrapper(optim_wrapper)
        except (TypeError, ValueError, KeyError) as error:
            raise UserError(f'Cannot build the optimiser {optim_wrapper["optimizer"]}: {error}') from error

    def build_visualizer(self, visualizer: Any = None) -> Any:
        return super().build_visualizer({'type': 'Visualizer'})

    def wrap_model(self, model_wrapper_cfg: Any, model: nn.Module) -> nn.Module:
        return model

    def load_or_resume(self) -> None:
        """Done by the loop and its caller, with loaders that refuse a misfit."""

    def _init_model_weights(self) -> None:
        """Done by the caller, and only where training starts afresh."""

    def dump_config(self) -> None:
        """Done by the caller, under a fixed name."""

    def _log_env(self, env_cfg: dict) -> None:
        """Hundreds of lines, and a second spent on asking compilers for their versions."""
