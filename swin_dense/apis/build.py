"""Building the model, the data and the evaluation that a config describes."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from mmengine.config import Config
from mmengine.model import revert_sync_batchnorm
from mmengine.registry import DATASETS, MODELS, DefaultScope
from mmengine.runner import checkpoint as mmengine_checkpoints
from torch import nn

from swin_dense.compat.precision import predict_in_float32
from swin_dense.config.stored import refuse_planted_code
from swin_dense.config.tree import as_plain, differences
from swin_dense.data.discover import read_folder
from swin_dense.data.spec import DatasetSpec
from swin_dense.engine.log import logger
from swin_dense.errors import UserError
from swin_dense.fast.twins import set_output_forms, with_twins
from swin_dense.tasks import task_of
from swin_dense.weights.load import load_weights
from swin_dense.weights.read import Checkpoint, read_checkpoint
from swin_dense.weights.sources import Source

_CATALOGUES = {
    'torchvision': mmengine_checkpoints.get_torchvision_models,
    'modelzoo': mmengine_checkpoints.get_torchvision_models,
    'open-mmlab': mmengine_checkpoints.get_external_models,
    'openmmlab': mmengine_checkpoints.get_external_models,
    'mmcls': mmengine_checkpoints.get_mmcls_models,
}
_FINDINGS_SHOWN = 8
_STANDARD_DATA = {
    'coco': ('coco', 'annotations/instances_{train,val}2017.json, train2017/ and val2017/'),
    'ADEChallengeData2016': ('ade20k', 'images/{training,validation}/, annotations/ likewise, and objectInfo150.txt'),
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
        return {'state_dict': read_any_checkpoint(source).state_dict}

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
    with DefaultScope.overwrite_default_scope(config.default_scope), reading_safely():
        try:
            yield
        except (TypeError, KeyError, AssertionError) as error:
            raise UserError(
                f'Cannot build the {part} from the config: {str(error).split(" More details")[0]}'
            ) from error


def build_model(config: Config, synchronised: bool = False, full_outputs: bool = False) -> Any:
    """The model with random weights, and with fast twins for its stock classes unless the config has `fast = False`.

    SyncBN becomes BN unless several GPUs are `synchronised`. `full_outputs` gives predictions their stock form, with
    bitmap masks and `seg_logits`, for code other than ours to read.
    """
    with building(config, 'model'):
        model = MODELS.build(with_twins(config)[0])
    set_output_forms(model, full_outputs)
    predict_in_float32(model)
    return model if synchronised else revert_sync_batchnorm(model)


def build_trained_model(config: Config, checkpoint: Checkpoint, classes: Sequence[str]) -> nn.Module:
    """The model of `config`, sized for `classes`, with every weight from `checkpoint`."""
    refuse_planted_code(checkpoint, config.to_dict())
    task = task_of(config)
    task.fit_weights(config, checkpoint.state_dict)
    task.fit_classes(config, len(classes))
    _check_variant(config, checkpoint)
    model = build_model(config)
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


def data_root(config: Config, root: str | Path | None, options: Mapping[str, Any]) -> Path:
    """Record the data folder and how to read it in `config`, and check at once that it exists."""
    if 'data' not in config:
        raise UserError(
            'This config has no `data = dict(root=...)`. Start from a shipped config (`swin-dense config` lists '
            "them), or run it with mmdet's or mmseg's own tools."
        )
    path = Path(root or config.data.root).expanduser()
    if not path.is_dir():
        name, content = _STANDARD_DATA.get(path.name, (None, None))
        remedy = f'Put {content} there, run `swin-dense download {name}`, or name' if name else 'Name'
        raise UserError(f'There is no data folder {path}. {remedy} your own folder with --data DIR.')
    config.data.update(options, root=str(path.absolute()))
    return path


def read_data(config: Config, splits: tuple[str, ...]) -> DatasetSpec:
    """Read and check the config's data folder."""
    options = as_plain(config.data)
    root, semantic = options.pop('root'), task_of(config).kind(config) == 'semantic'
    if (options.setdefault('task', 'semantic' if semantic else 'detection') == 'semantic') != semantic:
        raise UserError(f'The config {config.experiment_name} cannot learn the task {options["task"]}.')
    spec = read_folder(root, splits=splits, **options)
    spec.raise_on_errors()
    for finding in spec.findings[:_FINDINGS_SHOWN]:
        logger.info(f'{finding.level}: {finding.file}: {finding.message}')
    if len(spec.findings) > _FINDINGS_SHOWN:
        logger.info(f'`swin-dense check-data` shows {len(spec.findings) - _FINDINGS_SHOWN} more findings.')
    sizes = ', '.join(f'{len(spec.splits[split])} {split}' for split in splits)
    logger.info(f'Data: {root}: {spec.task}, {len(spec.classes)} classes, {sizes} images')
    return spec


def build_dataset(config: Config, dataset: Mapping[str, Any], spec: DatasetSpec, split: str) -> Any:
    with building(config, f'{split} data'):
        return DATASETS.build(as_plain(dataset) | {'spec': spec, 'split': split})
