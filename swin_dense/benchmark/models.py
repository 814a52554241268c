"""Whole models beside stock mmdet and mmseg: inference, a training step, data loading and memory."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine.config import Config
from mmengine.dataset import Compose, pseudo_collate
from mmengine.optim import build_optim_wrapper
from PIL import Image
from pycocotools import mask as coco_mask

from swin_dense.apis.build import build_dataset, build_model, building, read_data
from swin_dense.apis.load import load
from swin_dense.benchmark.contest import OURS, Settings, Work, contest
from swin_dense.benchmark.stock import save_random_weights, stock_config
from swin_dense.config import read_config
from swin_dense.data.images import read_image
from swin_dense.engine.dataset import seed_everything
from swin_dense.engine.devices import autocast
from swin_dense.engine.log import quieten_mmengine
from swin_dense.engine.plan import Plan
from swin_dense.engine.step import Stepper, batch_seed, optimiser_settings
from swin_dense.result import Result
from swin_dense.settings import as_plain
from swin_dense.tasks import task_of
from swin_dense.weights.load import load_weights

_SIDES = (OURS, 'stock')
_LOADED_IMAGES = 40  # in each round


def inference(settings: Settings) -> Iterator[dict]:
    sizes: Sequence[tuple[int, int] | None] = settings.sizes or (None,)
    for name in settings.models or ['cascade_swin_t_coco', 'upernet_swin_t_ade20k', 'htcpp_swin_b_coco']:
        for size in sizes:
            work = {side: partial(_inference, side, name, size, _weights(name, settings), settings) for side in _SIDES}
            if settings.onnx:
                work['onnxruntime'] = partial(_onnx_inference, name, _exported(name, size, settings), settings)
            fitted = f', fitted into {size[0]}x{size[1]}' if size else ''
            yield contest(f'{name}: from file to result{fitted}', work, settings.rounds, _same_results)


def training(settings: Settings) -> Iterator[dict]:
    for name in settings.models or ['cascade_swin_t_coco', 'upernet_swin_t_ade20k']:
        work = {side: partial(_training, side, name, _weights(name, settings), settings) for side in _SIDES}
        yield contest(f'{name}: a training step on {settings.batch or 2} images', work, settings.rounds, _same_loss)


def loading(settings: Settings) -> Iterator[dict]:
    work = {side: partial(_loading, side, settings) for side in _SIDES}
    yield contest(f"COCO's training pipeline with masks, {_LOADED_IMAGES} images in one worker", work, settings.rounds)


def memory(settings: Settings) -> Iterator[dict]:
    """Ours alone: stock needs 14 GB for one copy of the logits."""
    photograph = settings.scratch / 'large.jpg'
    height, width = (settings.sizes or [(4000, 6000)])[0]
    source = read_data(_config('cascade_swin_t_coco', settings), ('val',)).splits['val'][0].path
    Image.fromarray(read_image(source)).resize((width, height)).save(photograph)
    for name in settings.models or ['cascade_swin_t_coco', 'upernet_swin_t_ade20k']:
        work = {OURS: partial(_large_image, name, photograph, _weights(name, settings), settings)}
        yield contest(f'{name}: load, predict and draw at {height}x{width}', work, 1, warm_up=False)


def _config(name: str, settings: Settings) -> Config:
    config = read_config(name)
    config.data.root = str(settings.ade if config.default_scope == 'mmseg' else settings.coco)
    return config


def _weights(name: str, settings: Settings) -> Path:
    path = settings.scratch / f'{Path(name).stem}.pth'
    if not path.exists():
        save_random_weights(read_config(name), path)
    return path


def _build(side: str, config: Config, weights: Path, device: str) -> tuple[Config, Any]:
    quieten_mmengine()
    config = config if side == OURS else stock_config(config)
    model = build_model(config)
    if side == OURS:
        load_weights(model, weights, 'exact')
    else:
        model.load_state_dict(torch.load(weights, weights_only=True))
    return config, model.to(device)


def _fitted_into(size: tuple[int, int] | None) -> dict[str, Any]:
    return {'test_dataloader.dataset.pipeline.1.scale': size[::-1]} if size else {}


def _inference(side: str, name: str, size: tuple[int, int] | None, weights: Path, settings: Settings) -> Work:
    config = _config(name, settings)
    options = _fitted_into(size)
    config.merge_from_dict(options)
    task, samples, batch = task_of(config), read_data(config, ('val',)).splits['val'], settings.batch or 1
    predict: Callable[[list[str]], list]
    if side == OURS and batch == 1:
        predict = load(weights, name, settings.device, options)
    else:
        config, model = _build(side, config, weights, settings.device)
        with building(config, 'test pipeline'):
            pipeline = Compose(as_plain(config.test_dataloader.dataset.pipeline))

        @torch.no_grad()
        def predict(paths: list[str]) -> list:
            outputs = model.eval().test_step(pseudo_collate([pipeline({'img_path': path}) for path in paths]))
            return [task.to_result(output, []) for output in outputs] if side == OURS else outputs

    def run(paths: list[str]) -> list:
        with autocast(torch.device(settings.device), settings.precision):
            return predict(paths)

    def digest(outputs: list) -> Result:
        return outputs[0] if side == OURS else task.to_result(outputs[0], task.default_classes(config))

    # A batch repeats one image, because mmseg tests only images of one size together.
    return Work(run, lambda number: [str(samples[number % len(samples)].path)] * batch, digest)


def _exported(name: str, size: tuple[int, int] | None, settings: Settings) -> Path:
    """Exported here, so that the contender's peak memory is that of running the file."""
    from swin_dense.apis.export import export  # needs the export extra

    path = settings.scratch / 'model.onnx'
    export(_weights(name, settings), path, name, _fitted_into(size), say=lambda line: None)
    return path


def _onnx_inference(name: str, path: Path, settings: Settings) -> Work:
    from swin_dense.export.runtime import OnnxModel

    samples = read_data(_config(name, settings), ('val',)).splits['val']
    model = OnnxModel(path, settings.device, torch.get_num_threads())
    return Work(model, lambda number: samples[number % len(samples)].path, lambda result: result)


def _same_results(ours: list[Result], stock: list[Result]) -> str:
    if ours[0].label_map is not None:
        return (
            f'{np.mean([np.mean(a.label_map == b.label_map) for a, b in zip(ours, stock, strict=True)]):.3%} of pixels'
        )
    found, overlaps = 0, []
    for a, b in zip(ours, stock, strict=True):
        close = (np.abs(a.boxes[:, None] - b.boxes).max(2, initial=0) < 0.05) & (a.labels[:, None] == b.labels)
        found += close.any(0).sum()
        if a.rles and b.rles:
            pairs = [([a.rles[i]], [b.rles[j]]) for i, j in np.argwhere(close)]
            overlaps += [1 if first == second else coco_mask.iou(first, second, [0]).item() for first, second in pairs]
    masks = f', mask IoU {np.mean(overlaps):.4f}' if overlaps else ''
    return f'{found} of {sum(len(result.boxes) for result in stock)} boxes{masks}'


def _training(side: str, name: str, weights: Path, settings: Settings) -> Work:
    config, size = _config(name, settings), settings.batch or 2
    config.model.backbone.drop_path_rate = 0  # The two sides draw it differently, and would not agree in their loss.
    spec = read_data(config, ('train',))
    config, model = _build(side, config, weights, settings.device)
    dataset = build_dataset(config, config.train_dataloader.dataset, spec, 'train')
    config.optim_wrapper.optimizer.lr *= 1e-3  # as in warm-up: at the full rate, a random model drifts at once
    model.train()

    def prepare(number: int) -> dict:
        chosen = np.flatnonzero(dataset.groups() == np.bincount(dataset.groups()).argmax())
        indices = np.random.default_rng(number + 1).choice(chosen, size).tolist()
        batch = pseudo_collate([dataset[index, index + number + 1] for index in indices])
        seed_everything(batch_seed(0, 0, 0))
        return batch

    if side == OURS:
        optimiser = build_optim_wrapper(model, optimiser_settings(config))
        stepper = Stepper(model, optimiser, Plan(len(dataset), size, 1, 1, 1), settings.precision, seed=0)
        return Work(lambda batch: stepper(0, [batch]), prepare, lambda terms: terms['loss'])
    mixed = {'type': 'AmpOptimWrapper', 'dtype': {'bf16': 'bfloat16', 'fp16': 'float16'}.get(settings.precision)}
    optimiser = build_optim_wrapper(model, as_plain(config.optim_wrapper) | (mixed if mixed['dtype'] else {}))
    return Work(lambda batch: model.train_step(batch, optimiser), prepare, lambda terms: terms['loss'].item())


def _same_loss(ours: list[float], stock: list[float]) -> str:
    return f'loss within {max(abs(a / b - 1) for a, b in zip(ours, stock, strict=True)):.0e}'


def _loading(side: str, settings: Settings) -> Work:
    import cv2

    torch.set_num_threads(1)
    cv2.setNumThreads(0)
    config = _config('cascade_swin_t_coco', settings)
    spec, config = read_data(config, ('train',)), config if side == OURS else stock_config(config)
    dataset = build_dataset(config, config.train_dataloader.dataset, spec, 'train')

    def run(keys: range) -> list:
        return [dataset[key % len(dataset), key]['data_samples'].gt_instances for key in keys]

    def digest(images: list) -> list[np.ndarray]:
        return [np.concatenate([instances.masks.areas for instances in images]).astype(float)]

    return Work(run, lambda number: range((number + 1) * _LOADED_IMAGES, (number + 2) * _LOADED_IMAGES), digest)


def _large_image(name: str, photograph: Path, weights: Path, settings: Settings) -> Work:
    return Work(lambda _: load(weights, name, settings.device)(photograph).save(settings.scratch / 'drawn.jpg', 0))
