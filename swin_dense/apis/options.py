"""The options of a training run, and which of them a resumed run inherits."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from numbers import Real
from pathlib import Path
from typing import Any

from swin_dense.config.tree import as_plain, value_at
from swin_dense.errors import UserError
from swin_dense.weights.read import Checkpoint

_LENGTHS = ('epochs', 'iters', 'minutes')
# The keys of a config, and the options that override each.
_OVERRIDDEN = {
    'data.root': ('data',),
    'optim_wrapper.optimizer.lr': ('lr',),
    'randomness.seed': ('seed',),
    'train_cfg.max_epochs': _LENGTHS,
    'train_cfg.max_iters': _LENGTHS,
    'train_dataloader.batch_size': ('batch_size',),
    **{name: (name,) for name in ('precision', 'patience', 'max_detections', 'tensorboard')},
}


@dataclass(frozen=True)
class TrainOptions:
    """The options of `swin-dense train`, and then what the run notes beside them in its checkpoints."""

    data: str | Path | None = None
    data_options: Mapping[str, Any] = field(default_factory=dict)
    epochs: int | None = None
    iters: int | None = None
    minutes: float | None = None
    image_size: int | None = None
    lr: float | None = None
    batch_size: int | None = None
    seed: int | None = None
    precision: str | None = None
    patience: int | None = None
    max_detections: int | None = None
    tensorboard: bool | None = None

    val_interval: int | None = None  # the fewest steps between validations that `minutes` left time for
    recipe: Mapping[str, Any] | None = None  # what was chosen in place of a config
    stated: Mapping[str, Any] | None = None  # the config's own values of the keys that options override

    def __post_init__(self) -> None:
        for name in (*_LENGTHS, 'image_size', 'lr', 'batch_size'):
            value = getattr(self, name)
            if value is not None and not (isinstance(value, Real) and 0 < float(value) < math.inf):
                raise UserError(f'{name} must be more than 0, not {value!r}.')

    def with_length_from(self, cfg_options: dict[str, Any]) -> 'TrainOptions':
        """Take a length out of `cfg_options`, so that the schedule follows it, unless that is changed along with it."""
        options, stated = self, [name for name in _LENGTHS if getattr(self, name)]
        for name in () if any(key.startswith('param_scheduler') for key in cfg_options) else ('epochs', 'iters'):
            if isinstance(cfg_options.get(key := f'train_cfg.max_{name}'), int):
                stated, options = [*stated, key], replace(options, **{name: cfg_options.pop(key)})
        if len(stated) > 1:
            raise UserError(f'Give the run one length, not both {" and ".join(stated)}.')
        return options

    def for_run(self, config: Any, cfg_options: Mapping[str, Any], previous: Checkpoint | None) -> 'TrainOptions':
        """With those of the `previous` run that are left out, unless the config has since been changed there."""
        stated = as_plain({key: cfg_options.get(key, value_at(config, key)) for key in _OVERRIDDEN})
        options = replace(self, stated=stated, data=self.data and Path(self.data).expanduser().absolute())
        if not previous:
            return options
        earlier = dict(previous.content['training']['options'])
        for key, names in _OVERRIDDEN.items():
            before = (earlier.get('stated') or ({} if key in cfg_options else stated)).get(key)
            if stated[key] not in (None, before, value_at(previous.meta['config'], key)):
                earlier.update(dict.fromkeys(names))
        if self.epochs or self.iters or self.minutes:
            # The steps of a run of some minutes were timed when it began.
            timed = self.minutes and earlier.get('minutes') and earlier['iters'] * self.minutes / earlier['minutes']
            earlier.update(dict.fromkeys(_LENGTHS), iters=round(timed) if timed else None)
        missing = [name for name, value in asdict(options).items() if value is None or value == {}]
        return replace(options, **{name: earlier[name] for name in missing if name in earlier})
