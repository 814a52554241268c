"""What a run chooses for itself, from the data, the device and the model that it starts from."""

import os
from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from typing import Any

import torch
from mmengine.config import Config
from mmengine.dist import all_gather_object

from swin_dense.apis.options import TrainOptions
from swin_dense.config.auto import Hardware, choose_recipe
from swin_dense.config.keys import check_keys
from swin_dense.config.read import override
from swin_dense.config.recipe import Recipe, follow_trained_model, recipe_config
from swin_dense.config.tree import value_at
from swin_dense.data.discover import read_folder
from swin_dense.data.spec import DatasetSpec
from swin_dense.engine.devices import free_memory
from swin_dense.errors import UserError
from swin_dense.ops.modes import has_native_bf16
from swin_dense.weights.read import Checkpoint
from swin_dense.weights.sources import DownloadError, resolve

# The choices that a user's options take the place of.
_STATED_BY = {
    'Length': ('minutes', 'iters', 'epochs'),
    'Batch': ('batch_size',),
    'Precision': ('precision',),
    'Detections': ('max_detections',),
}
_TRAINED_SLOWDOWN = 4


def hardware_of(device: torch.device) -> Hardware:
    free = free_memory(device)
    return Hardware(free and min(all_gather_object(free)), os.cpu_count() or 1, has_native_bf16(device))


def choose(
    options: TrainOptions, hardware: Hardware, load_from: str | None, read: Callable[[str], Checkpoint]
) -> tuple[TrainOptions, DatasetSpec, list[str]]:
    """The options with a recipe, the data that was read for it, and its reasons. `read` opens `load_from`."""
    if not options.data:
        raise UserError('Name your images and labels with --data DIR, or a config.')
    spec = read_folder(options.data, **options.data_options)
    spec.raise_on_errors()
    recipe, reasons = choose_recipe(spec, hardware)
    if load_from:
        follow_trained_model(recipe, read(load_from), str(load_from))
        reasons['Model'] = f'{recipe.config}, as in {load_from}.'
        reasons = {choice: reason for choice, reason in reasons.items() if choice not in ('Anchors', 'Logits', 'RoIs')}
    elif recipe.start:
        try:
            resolve(recipe.start)
            reasons['First weights'] = f'the whole trained model {recipe.start}.'
        except DownloadError as error:
            recipe.start = None
            reasons['First weights'] = f"ImageNet's backbone, since the trained model cannot be fetched. {error}"
    stated = {choice for choice, names in _STATED_BY.items() if any(getattr(options, name) for name in names)}
    lines = [f'{choice}: {reason}' for choice, reason in reasons.items() if choice not in stated]
    return replace(options, recipe=all_gather_object(asdict(recipe))[0]), spec, lines


def chosen_config(options: TrainOptions, name: str, cfg_options: Mapping[str, Any]) -> Config:
    config = recipe_config(Recipe(**options.recipe or {}))
    config.experiment_name = name
    override(config, cfg_options)
    check_keys(config)
    for key in config.keys() & {'work_dir', 'resume', 'launcher', 'log_level', 'env_cfg'}:
        raise UserError(f'{key} is read before a config has been chosen. Use the option of its name, or give a config.')
    return config


def slow_down_for_trained_layers(config: Config) -> list[str]:
    """Lower the rates of a recipe with Muon, which are meant for new layers. Return the reason, if it has them."""
    if value_at(config, 'optim_wrapper.optimizer.type') != 'MuonAdamW':
        return []
    config.optim_wrapper.optimizer.lr /= _TRAINED_SLOWDOWN
    return [f'Learning rate: 1/{_TRAINED_SLOWDOWN} of that for new heads, to keep what these know. --lr sets another.']
