"""A PyTorch checkpoint as a function from images to results."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from copy import deepcopy
from os import PathLike
from typing import Any

import numpy as np
import torch
from mmengine.config import Config
from mmengine.dataset import Compose, pseudo_collate
from mmengine.structures import InstanceData, PixelData

from swin_dense.apis.build import build_model, build_trained_model, building
from swin_dense.config.bands import reader_of
from swin_dense.config.data import use_single_images
from swin_dense.config.read import override, read_config
from swin_dense.config.stored import prediction_settings, score_threshold
from swin_dense.config.task import task_of
from swin_dense.config.tree import as_plain
from swin_dense.engine.devices import autocast, check_precision, choose_device, explain_memory_errors
from swin_dense.errors import UserError
from swin_dense.inference.base import BaseModel
from swin_dense.inference.result import Result
from swin_dense.weights.read import read_checkpoint
from swin_dense.weights.zoo import MODELS

_GPU_BATCH = 8


class Model(BaseModel):
    """A `precision` of None leaves autocast as the caller has set it."""

    def __init__(
        self,
        config: Config,
        network: Any,
        class_names: Sequence[str],
        category_ids: Any = None,
        precision: str | None = None,
    ) -> None:
        """`config` has the pipeline that `use_single_images` leaves."""
        self._task = task_of(config)
        self.config, self.network, self.class_names, self.category_ids = config, network, class_names, category_ids
        self.task, self.reader, self.tile = self._task.kind(config), reader_of(config), config.get('tile')
        self.precision, self.detection_cap = precision, self._task.detection_cap(config)
        self.batch_size = 1 if self.device.type == 'cpu' else _GPU_BATCH
        self._raised: Model | None = None
        with building(config, 'test pipeline'):
            self._pipeline = Compose(as_plain(config.test_dataloader.dataset.pipeline))

    @property
    def device(self) -> torch.device:
        return next(self.network.parameters()).device

    @torch.no_grad()
    def infer(self, images: Sequence[np.ndarray]) -> list[Result]:
        precision = autocast(self.device, self.precision) if self.precision else nullcontext()
        with explain_memory_errors('Try --device cpu, or a smaller test size with --tile.'), precision:
            batch = pseudo_collate([self._pipeline({'img': image}) for image in images])
            predictions = type(self.network).test_step(self.network, batch)  # `score_in_tiles` replaces the method
        return [self._task.to_result(prediction, self.class_names) for prediction in predictions]

    def with_cap(self, cap: int) -> 'Model':
        """Built anew around the same weights, since the cap also sets how many candidates the earlier stages keep."""
        if not (self._raised and self._raised.detection_cap == cap):
            config = deepcopy(self.config)
            config.max_detections = cap
            self._task.fit_classes(config, len(self.class_names))
            if (most := self._task.detection_cap(config)) != cap:
                raise UserError(f"--max-detections is {cap}, but this model's queries give at most {most} objects.")
            with torch.random.fork_rng(devices=[]):
                network = build_model(config)
            network.load_state_dict(self.network.state_dict(), assign=True)
            self._raised = Model(config, network.to(self.device).eval(), self.class_names, precision=self.precision)
        return self._raised


def score_in_tiles(network: Any, config: Config, stage: str, class_names: Sequence[str]) -> None:
    """Have the network's `val_step` or `test_step` predict as a loaded model with a `tile` does."""
    config = deepcopy(config)
    config.test_dataloader = config[f'{stage}_dataloader']
    use_single_images(config)
    setattr(network, f'{stage}_step', step_of(Model(config, network, class_names)))


def step_of(model: Callable[[str], Result]) -> Callable[[dict[str, Any]], list]:
    """A `test_step` that hands each image's file to a loaded model."""

    def step(batch: dict[str, Any]) -> list:
        for sample in batch['data_samples']:
            result = model(sample.img_path)
            if result.label_map is not None:
                sample.pred_sem_seg = PixelData(data=torch.from_numpy(result.label_map.astype('int32'))[None])
                continue
            found = {'bboxes': result.boxes, 'scores': result.scores, 'labels': result.labels}
            masks = {} if result.rles is None else {'masks': result.rles}
            sample.pred_instances = InstanceData(**{key: torch.from_numpy(x) for key, x in found.items()}, **masks)
        return batch['data_samples']

    return step


def load_checkpoint(
    checkpoint: str | PathLike[str],
    config: str | PathLike[str] | None = None,
    device: str | torch.device | None = None,
    cfg_options: Mapping[str, Any] | None = None,
    precision: str | None = None,
) -> Model:
    # A config's own `precision` is that of its training.
    precision = check_precision(precision or (cfg_options or {}).get('precision') or 'fp32')
    target, weights = choose_device(device), read_checkpoint(checkpoint)
    if config is None and checkpoint in MODELS:
        config = MODELS[str(checkpoint)].config
    if config is None:
        settings = Config(prediction_settings(weights))
        override(settings, cfg_options)
    else:
        settings = read_config(config, cfg_options)
    use_single_images(settings)
    names = weights.classes or task_of(settings).default_classes(settings)
    network = build_trained_model(settings, weights, names).to(target)
    ids = weights.meta.get('dataset_meta', {}).get('category_ids') or task_of(settings).default_category_ids(names)
    model = Model(settings, network, names, ids, precision)
    model.score_threshold = score_threshold(weights)
    return model
