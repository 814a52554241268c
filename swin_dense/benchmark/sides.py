"""Our side and the stock side of a benchmark of whole models: building them, and comparing their results."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine.config import Config
from mmengine.dataset import Compose, pseudo_collate
from pycocotools import mask as coco_mask

from swin_dense.apis.build import build_model, building
from swin_dense.benchmark.stock import save_random_weights, stock_config
from swin_dense.benchmark.timing import OURS, Settings
from swin_dense.config.data import PARTS, use_folder
from swin_dense.config.read import read_config
from swin_dense.config.tree import as_plain
from swin_dense.engine.log import quieten_mmengine
from swin_dense.inference.result import Result
from swin_dense.weights.load import load_weights

SIDES = (OURS, 'stock')


def data_config(name: str, settings: Settings) -> Config:
    config = read_config(name)
    use_folder(config, settings.ade if config.default_scope == 'mmseg' else settings.coco, {}, ('train', 'test'))
    dataset, labels = config.test_dataloader.dataset, PARTS[config.default_scope].labels
    dataset.pipeline = [step for step in dataset.pipeline if step.type != labels]
    return config


def weights_file(name: str, settings: Settings) -> Path:
    path = settings.scratch / f'{Path(name).stem}.pth'
    if not path.exists():
        save_random_weights(read_config(name), path)
    return path


def build_side(side: str, config: Config, weights: Path, device: str) -> tuple[Config, Any]:
    quieten_mmengine()
    config = config if side == OURS else stock_config(config)
    model = build_model(config)
    if side == OURS:
        load_weights(model, weights, 'exact')
    else:
        model.load_state_dict(torch.load(weights, weights_only=True))
    return config, model.to(device)


def batch_reader(config: Config) -> Callable[[list[str]], dict]:
    """From image files to what `test_step` takes."""
    with building(config, 'test pipeline'):
        pipeline = Compose(as_plain(config.test_dataloader.dataset.pipeline))
    return lambda paths: pseudo_collate([pipeline({'img_path': path}) for path in paths])


def stock_optimiser(config: Config, precision: str) -> dict[str, Any]:
    dtype = {'bf16': 'bfloat16', 'fp16': 'float16'}.get(precision)
    return as_plain(config.optim_wrapper) | ({'type': 'AmpOptimWrapper', 'dtype': dtype} if dtype else {})


def same_results(ours: list[Result], stock: list[Result]) -> str:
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
