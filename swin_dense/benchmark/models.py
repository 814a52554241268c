"""Whole models beside stock mmdet and mmseg: a training step, data loading and memory."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
from mmengine.dataset import pseudo_collate
from mmengine.optim import build_optim_wrapper
from PIL import Image

from swin_dense.apis.build import build_dataset
from swin_dense.apis.load import load
from swin_dense.benchmark.sides import SIDES, build_side, data_config, stock_optimiser, weights_file
from swin_dense.benchmark.stock import stock_config
from swin_dense.benchmark.timing import OURS, Settings, Work, time_in_turn
from swin_dense.config.data import read_data
from swin_dense.data.images import read_image
from swin_dense.engine.dataset import seed_everything
from swin_dense.engine.loading import Samples
from swin_dense.engine.loop import is_large_batch
from swin_dense.engine.param_groups import optimiser_settings

_LOADED_IMAGES = 40  # in each round


def training(settings: Settings) -> Iterator[dict]:
    for name in settings.models or ['cascade_swin_t_coco', 'upernet_swin_t_ade20k']:
        work = {side: partial(_training, side, name, weights_file(name, settings), settings) for side in SIDES}
        yield time_in_turn(
            f'{name}: a training step on {settings.batch or 2} images', work, settings.rounds, _same_loss
        )


def loading(settings: Settings) -> Iterator[dict]:
    work = {side: partial(_loading, side, settings) for side in SIDES}
    yield time_in_turn(
        f"COCO's training pipeline with masks, {_LOADED_IMAGES} images in one worker", work, settings.rounds
    )


def memory(settings: Settings) -> Iterator[dict]:
    """Ours alone: stock needs 14 GB for one copy of the logits."""
    photograph = settings.scratch / 'large.jpg'
    height, width = (settings.sizes or [(4000, 6000)])[0]
    source = read_data(data_config('cascade_swin_t_coco', settings), ('val',)).splits['val'][0].path
    Image.fromarray(read_image(source)).resize((width, height)).save(photograph)
    for name in settings.models or ['cascade_swin_t_coco', 'upernet_swin_t_ade20k']:
        work = {OURS: partial(_large_image, name, photograph, weights_file(name, settings), settings)}
        yield time_in_turn(f'{name}: load, predict and draw at {height}x{width}', work, 1, warm_up=False)


def _training(side: str, name: str, weights: Path, settings: Settings) -> Work:
    config, size = data_config(name, settings), settings.batch or 2
    config.model.backbone.drop_path_rate = 0  # The two sides draw it differently, and would not agree in their loss.
    spec = read_data(config, ('train',))
    config, model = build_side(side, config, weights, settings.device)
    dataset = Samples(build_dataset(config, 'train', spec))
    config.optim_wrapper.optimizer.lr *= 1e-3  # as in warm-up: at the full rate, a random model drifts at once
    model.train()

    def prepare(number: int) -> dict:
        chosen = np.flatnonzero(dataset.groups() == np.bincount(dataset.groups()).argmax())
        indices = np.random.default_rng(number + 1).choice(chosen, size).tolist()
        batch = pseudo_collate([dataset[index, index + number + 1] for index in indices])
        seed_everything(0)
        return batch

    if side == OURS:
        optimiser = build_optim_wrapper(model, optimiser_settings(config, settings.precision))
        optimiser.saves_memory = settings.device == 'cpu' and is_large_batch(prepare(0))  # as the training loop does
    else:
        optimiser = build_optim_wrapper(model, stock_optimiser(config, settings.precision))
    return Work(lambda batch: model.train_step(batch, optimiser), prepare, lambda terms: terms['loss'].item())


def _same_loss(ours: list[float], stock: list[float]) -> str:
    return f'loss within {max(abs(a / b - 1) for a, b in zip(ours, stock, strict=True)):.0e}'


def _loading(side: str, settings: Settings) -> Work:
    import cv2

    torch.set_num_threads(1)
    cv2.setNumThreads(0)
    config = data_config('cascade_swin_t_coco', settings)
    spec, config = read_data(config, ('train',)), config if side == OURS else stock_config(config)
    dataset = Samples(build_dataset(config, 'train', spec))

    def run(keys: range) -> list:
        return [dataset[key % len(dataset), key]['data_samples'].gt_instances for key in keys]

    def digest(images: list) -> list[np.ndarray]:
        return [np.concatenate([instances.masks.areas for instances in images]).astype(float)]

    return Work(run, lambda number: range((number + 1) * _LOADED_IMAGES, (number + 2) * _LOADED_IMAGES), digest)


def _large_image(name: str, photograph: Path, weights: Path, settings: Settings) -> Work:
    return Work(lambda _: load(weights, name, settings.device)(photograph).save(settings.scratch / 'drawn.jpg', 0))
