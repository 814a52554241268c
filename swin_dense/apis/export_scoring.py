"""An exported file in the place of a config, a checkpoint and a network, so that `test` scores it as it does those."""

import hashlib
import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from mmengine.config import Config

from swin_dense.apis.build import build_dataset, build_loaders
from swin_dense.config.data import PARTS, use_folder
from swin_dense.data.spec import DatasetSpec, relative_path
from swin_dense.errors import UserError
from swin_dense.inference.export.description import Description
from swin_dense.inference.export.runtime import load_exported
from swin_dense.inference.model import step_of
from swin_dense.weights.read import Checkpoint

# The least of a model's settings that tells its task.
_OUTLINES: dict[str, dict] = {'semantic': {}, 'boxes': {}, 'instances': {'roi_head': {'mask_head': {'depth': 0}}}}
_USUAL_CAP = 100


def path_digest(relative: str) -> str:
    """What a file keeps of a validation image's name. Whoever is given the model should not learn the names."""
    return hashlib.sha256(os.fsencode(relative)).hexdigest()[:12]


def stand_ins(
    about: Description, source: str | Path, data: str | Path | None, data_options: Mapping[str, Any]
) -> tuple[Config, Checkpoint]:
    """A config that reads `data` as the model's run did, and a checkpoint with all but the weights."""
    if not data:
        raise UserError(f'{source} does not name its data. Add --data DIR.')
    scope, pack = ('mmseg', 'PackSegInputs') if about.task == 'semantic' else ('mmdet', 'PackDetInputs')
    sides = about.resize and (about.resize.long_side, about.resize.short_side)
    resize = [{'type': 'Resize', 'scale': sides, 'keep_ratio': True}] if sides else []  # for the report's advice
    pipeline = [{'type': 'ReadImage', **about.reader.settings}, *resize, {'type': pack}]
    config = Config(
        {
            'default_scope': scope,
            'experiment_name': Path(source).stem,
            'model': _OUTLINES[about.task],
            'test_dataloader': {'batch_size': 1, 'dataset': {'type': PARTS[scope].dataset, 'pipeline': pipeline}},
            'data': about.data_options,
            'tile': about.tile,
            'max_detections': about.max_detections if (about.max_detections or 0) > _USUAL_CAP else None,
        }
    )
    use_folder(config, data, data_options, ('test',))
    root, digests = Path(config.data.root), set(about.held_out)
    names = (
        relative_path(Path(folder, name), root)
        for folder, _, files in os.walk(root, followlinks=True)
        for name in files
    )
    meta: dict[str, Any] = {'held_out': [name for name in names if path_digest(name) in digests] if digests else None}
    meta |= {} if about.best_threshold is None else {'score_threshold': about.best_threshold}
    return config, Checkpoint(str(source), {}, meta, about.class_names, {})


class ExportedNetwork(torch.nn.Module):
    """The keywords are `test`'s options that need the checkpoint."""

    def __init__(
        self, path: str | Path, device: Any, precision: str | None, runtime: str | None, config: Any, **refused: Any
    ) -> None:
        super().__init__()
        if config:
            raise UserError(f'The settings of {path} are fixed, so it takes no config. Name the file alone.')
        for name in filter(refused.get, refused):
            raise UserError(f'The settings of {path} are fixed, so --{name.replace("_", "-")} needs the checkpoint.')
        self.model = load_exported(Path(path).expanduser(), device, precision, runtime)
        self.shown = {'runtime': self.model.runtime, 'precision': precision or self.model.description.precision}
        self.anchor = torch.nn.Parameter(torch.zeros(0))  # by which the runner tells the device

    def prepare(self, config: Config, spec: DatasetSpec | None) -> tuple[Any, dict[str, Any]]:
        """The network and its loader."""
        predict = partial(self.model, tile=config.tile or 0, max_detections=config.max_detections)
        self.test_step = step_of(predict)
        return self, build_loaders(config, {'test': build_dataset(config, 'test', spec)}, torch.device('cpu'))
