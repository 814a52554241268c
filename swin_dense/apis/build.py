"""Building the model, the data and the evaluation that a config describes."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from mmengine.config import Config
from mmengine.dataset import Compose
from mmengine.model import revert_sync_batchnorm
from mmengine.registry import DATASETS, LOOPS, METRICS, MODELS, DefaultScope
from mmengine.runner import checkpoint as mmengine_checkpoints
from torch import nn
from torch.utils.data import DataLoader

from swin_dense.compat.accelerators import repair_data_elements, spare_the_host
from swin_dense.compat.failures import blaming, explain_model_failures
from swin_dense.compat.precision import predict_in_float32
from swin_dense.config.bands import follow_checkpoint
from swin_dense.config.data import PARTS, fit_channel_order, metrics_of
from swin_dense.config.own_data import name_classes_as_numbered
from swin_dense.config.parts import scoped
from swin_dense.config.stored import refuse_planted_code
from swin_dense.config.task import task_of
from swin_dense.config.tree import as_plain, differences, sections
from swin_dense.data.spec import DatasetSpec
from swin_dense.engine.loading import build_loader
from swin_dense.errors import UserError
from swin_dense.fast.twins import set_output_forms, with_twins
from swin_dense.weights.load import load_weights
from swin_dense.weights.read import Checkpoint, read_checkpoint
from swin_dense.weights.sources import Source

repair_data_elements()

_CATALOGUES = {
    'torchvision': mmengine_checkpoints.get_torchvision_models,
    'modelzoo': mmengine_checkpoints.get_torchvision_models,
    'open-mmlab': mmengine_checkpoints.get_external_models,
    'openmmlab': mmengine_checkpoints.get_external_models,
    'mmcls': mmengine_checkpoints.get_mmcls_models,
}


def read_any_checkpoint(source: Source, prefix: str | None = None) -> Checkpoint:
    """Read a checkpoint, also by a name in mmengine's catalogues. Keep only the weights under `prefix`."""
    scheme, _, name = str(source).partition('://')
    if name and scheme in _CATALOGUES:
        address = _CATALOGUES[scheme]().get(mmengine_checkpoints.get_deprecated_model_names().get(name, name))
        if not address:
            raise UserError(f'mmengine knows no weights named {source}. Give a path or a URL.')
        source = address
    checkpoint = read_checkpoint(source)
    if not prefix:
        return checkpoint
    start = prefix.rstrip('.') + '.'
    weights = {key.removeprefix(start): value for key, value in checkpoint.state_dict.items() if key.startswith(start)}
    if not weights:
        raise UserError(f'{source} has no weights under the prefix {prefix!r}. Correct or remove that prefix.')
    return replace(checkpoint, state_dict=weights)


@contextmanager
def reading_safely() -> Iterator[None]:
    """Send mmengine's checkpoint loading through our reader. Its own unpickles a download without restriction."""

    def load_from_swin_dense(source: str, _device: Any) -> dict[str, Any]:
        return read_any_checkpoint(source).state_dict

    loader = mmengine_checkpoints.CheckpointLoader
    schemes, loader._schemes = loader._schemes, {'': load_from_swin_dense}
    try:
        yield
    finally:
        loader._schemes = schemes


@contextmanager
def building(config: Config, part: str) -> Iterator[None]:
    """Look types up in the config's own library, and blame a wrong name or argument on the config."""
    task_of(config)
    scope = DefaultScope.overwrite_default_scope(config.default_scope)
    with scope, reading_safely(), blaming(f'the {part} from the config'), explain_model_failures():
        yield


def build_model(config: Config, synchronised: bool = False, full_outputs: bool = False) -> Any:
    """The model with random weights, and with fast twins for its stock classes unless the config has `fast = False`.

    SyncBN becomes BN unless several GPUs are `synchronised`. `full_outputs` gives predictions their stock form, with
    bitmap masks and `seg_logits`, for code other than ours to read.
    """
    with building(config, 'model'):
        settings = with_twins(config)[0]
        for part in sections(settings):
            if part.get('type') == 'MMSyncBN':  # mmcv's own needs compiled operators, and has the same weights
                part['type'] = 'SyncBN'
        model = MODELS.build(settings)
    set_output_forms(model, full_outputs)
    predict_in_float32(model)
    spare_the_host(model)
    return model if synchronised else revert_sync_batchnorm(model)


def build_trained_model(
    config: Config, checkpoint: Checkpoint, classes: Sequence[str], full_outputs: bool = False
) -> nn.Module:
    """The model of `config`, sized for `classes`, with every weight from `checkpoint`."""
    refuse_planted_code(checkpoint, config.to_dict())
    task = task_of(config)
    task.fit_weights(config, checkpoint.state_dict)
    task.fit_classes(config, len(classes))
    _check_variant(config, checkpoint)
    fit_channel_order(config, checkpoint)
    if isinstance(stored := checkpoint.meta.get('config'), Mapping) and stored.get('tile'):
        config.setdefault('tile', stored['tile'])
    follow_checkpoint(config, checkpoint)
    model = build_model(config, full_outputs=full_outputs)
    load_weights(model, checkpoint, 'exact')
    if not torch.nn.utils.get_total_norm(model.parameters()).isfinite():
        raise UserError(f'{checkpoint.source} holds weights that are not finite: the run that wrote it had diverged.')
    return model.eval()


def check_task(config: Config, checkpoint: Checkpoint) -> None:
    segments = any('decode_head.' in key for key in checkpoint.state_dict)
    if segments != (task_of(config).kind(config) == 'semantic'):
        raise UserError(
            f'{checkpoint.source} {"holds a" if segments else "holds no"} segmenter, unlike the config '
            f'{config.experiment_name}. Use the config.py of its run.'
        )


def _check_variant(config: Config, checkpoint: Checkpoint) -> None:
    """Some ablations have the default model's weights but other arithmetic, so loading alone would not notice."""
    stored = checkpoint.meta.get('config')
    if isinstance(stored, Mapping) and 'model' in stored:
        defaults = {'shift': True, 'position': 'relative', 'sliding': False}
        old, new = (
            {key: model.get('backbone', {}).get(key, value) for key, value in defaults.items()}
            for model in (stored['model'], config.model)
        )
        for change in differences(old, new, 'model.backbone'):
            raise UserError(f'{checkpoint.source} was trained with another {change}. Use the config.py of its run.')


def build_dataset(config: Config, stage: str, spec: DatasetSpec | None) -> Any:
    """The data set of 'train', 'val' or 'test'. Wherever it names the data folder, it reads `spec`."""
    with building(config, f'{stage} data'):
        name_classes_as_numbered(config, stage)
    settings, split = as_plain(config[f'{stage}_dataloader'].dataset), 'train' if stage == 'train' else 'val'
    for part in sections(settings):
        if part.get('type') == PARTS[config.default_scope].dataset:
            part.update(spec=spec, split=split)
    try:
        with building(config, f'{stage} data'):
            dataset = DATASETS.build(settings)
            getattr(dataset, 'full_init', list)()
    except FileNotFoundError as error:
        raise UserError(
            f"The config's own {stage} data is missing: {error.filename or error}. Put it there, or name your own "
            'folder with --data DIR.'
        ) from error
    if not len(dataset):
        raise UserError(f"The config's own {stage} data has no images. Check its paths, or use --data DIR.")
    return dataset


def build_loaders(
    config: Config, datasets: Mapping[str, Any], device: torch.device, accumulation: int = 1
) -> dict[str, DataLoader]:
    loaders = {}
    for stage, dataset in datasets.items():
        key, parts = f'{stage}_dataloader', accumulation if stage == 'train' else None
        with building(config, key):
            loaders[stage] = build_loader(config[key], dataset, config.get('randomness', {}).get('seed'), device, parts)
        if not len(loaders[stage]):
            raise UserError(f'{key}.drop_last leaves no batch of the {len(dataset)} images. Use a smaller batch.')
    return loaders


def check_later_parts(config: Config) -> None:
    """Refuse before training what only `test` and `predict` would stumble over."""
    registries = {'test_evaluator': METRICS, 'test_cfg': LOOPS, 'tta_model': MODELS}
    for key, registry in registries.items():
        with building(config, key):
            for part in metrics_of(config, 'test') if key == 'test_evaluator' else [config.get(key) or {}]:
                if 'type' in part and not scoped(registry).get(part['type']):
                    raise UserError(f'{key}: there is no {part["type"]}.')
    pipelines = [part['pipeline'] for part in sections(config.get('test_dataloader')) if 'pipeline' in part]
    for pipeline in filter(None, [*pipelines, config.get('tta_pipeline')]):
        with building(config, 'test pipeline'):
            Compose(as_plain(pipeline))
