"""A PyTorch checkpoint as a function from images to results."""

from collections.abc import Mapping
from os import PathLike
from typing import Any

import torch
from mmengine.config import Config
from mmengine.dataset import Compose, pseudo_collate

from swin_dense.apis.build import build_trained_model, building
from swin_dense.config.bands import reader_of
from swin_dense.config.data import use_single_images
from swin_dense.config.read import override, read_config
from swin_dense.config.stored import prediction_settings
from swin_dense.config.task import task_of
from swin_dense.config.tree import as_plain
from swin_dense.engine.devices import choose_device, explain_memory_errors
from swin_dense.inference.result import Result
from swin_dense.weights.read import Checkpoint, read_checkpoint
from swin_dense.weights.zoo import MODELS


class Model:
    """Call it with a path, a PIL image or an array for a `Result`, or with a list of them for a list."""

    def __init__(self, config: Config, checkpoint: Checkpoint, device: torch.device) -> None:
        self._task = task_of(config)
        self.config = config
        self.class_names = checkpoint.classes or self._task.default_classes(config)
        self.category_ids = checkpoint.meta.get('dataset_meta', {}).get('category_ids') or None
        use_single_images(config)
        self.network: Any = build_trained_model(config, checkpoint, self.class_names).to(device)
        self.task = self._task.kind(config)
        self.reader = reader_of(config)
        with building(config, 'test pipeline'):
            self._pipeline = Compose(as_plain(config.test_dataloader.dataset.pipeline))

    def __call__(self, source: Any) -> Any:
        # One at a time: padding to a common size would make each result depend on the other images.
        return [self._predict(item) for item in source] if isinstance(source, list | tuple) else self._predict(source)

    @torch.no_grad()
    def _predict(self, source: Any) -> Result:
        image = self.reader.read(source)
        with explain_memory_errors('Try --device cpu, or a smaller test size with --tile.'):
            (prediction,) = self.network.test_step(pseudo_collate([self._pipeline({'img': image})]))
        result = self._task.to_result(prediction, self.class_names)
        result.image = self.reader.show(image)
        return result


def load_checkpoint(
    checkpoint: str | PathLike[str],
    config: str | PathLike[str] | None = None,
    device: str | torch.device | None = None,
    cfg_options: Mapping[str, Any] | None = None,
) -> Model:
    target, weights = choose_device(device), read_checkpoint(checkpoint)
    if config is None and checkpoint in MODELS:
        config = MODELS[str(checkpoint)].config
    if config is None:
        settings = Config(prediction_settings(weights))
        override(settings, cfg_options)
    else:
        settings = read_config(config, cfg_options)
    return Model(settings, weights, target)
