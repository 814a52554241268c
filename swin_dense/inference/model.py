"""A PyTorch checkpoint as a function from images to results."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from os import PathLike
from typing import Any

import torch
from mmengine.config import Config
from mmengine.dataset import Compose, pseudo_collate
from mmengine.structures import InstanceData, PixelData

from swin_dense.apis.build import build_trained_model, building
from swin_dense.apis.tiling import predict_tiled
from swin_dense.config.bands import reader_of
from swin_dense.config.data import use_single_images
from swin_dense.config.read import override, read_config
from swin_dense.config.stored import prediction_settings
from swin_dense.config.task import task_of
from swin_dense.config.tree import as_plain
from swin_dense.engine.devices import choose_device, explain_memory_errors
from swin_dense.inference.result import Result
from swin_dense.weights.read import read_checkpoint
from swin_dense.weights.zoo import MODELS


class Model:
    """Call it with a path, a PIL image or an array for a `Result`, or with a list of them for a list.

    A model that was trained on crops of large images predicts in tiles of `tile` pixels a side.
    """

    def __init__(self, config: Config, network: Any, class_names: Sequence[str], category_ids: Any = None) -> None:
        """`config` has the pipeline that `use_single_images` leaves."""
        self._task = task_of(config)
        self.config, self.network, self.class_names, self.category_ids = config, network, class_names, category_ids
        self.task, self.reader, self.tile = self._task.kind(config), reader_of(config), config.get('tile')
        with building(config, 'test pipeline'):
            self._pipeline = Compose(as_plain(config.test_dataloader.dataset.pipeline))

    def __call__(self, source: Any) -> Any:
        # One at a time: padding to a common size would make each result depend on the other images.
        if isinstance(source, list | tuple):
            return list(map(self, source))
        return predict_tiled(self, source, self.tile) if self.tile else self.whole(source)

    @torch.no_grad()
    def whole(self, source: Any) -> Result:
        """Predict an image in one piece."""
        image = self.reader.read(source)
        with explain_memory_errors('Try --device cpu, or a smaller test size with --tile.'):
            batch = pseudo_collate([self._pipeline({'img': image})])
            (prediction,) = type(self.network).test_step(self.network, batch)  # `score_in_tiles` replaces the method
        result = self._task.to_result(prediction, self.class_names)
        result.image = self.reader.show(image)
        return result


def score_in_tiles(network: Any, config: Config, stage: str, class_names: Sequence[str]) -> None:
    """Have the network's `val_step` or `test_step` predict as a loaded model with a `tile` does."""
    config = deepcopy(config)
    config.test_dataloader = config[f'{stage}_dataloader']
    use_single_images(config)
    model = Model(config, network, class_names)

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

    setattr(network, f'{stage}_step', step)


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
    use_single_images(settings)
    names = weights.classes or task_of(settings).default_classes(settings)
    network = build_trained_model(settings, weights, names).to(target)
    return Model(settings, network, names, weights.meta.get('dataset_meta', {}).get('category_ids') or None)
