"""Writing last.pth and best.pth, and deciding whether a run may go on from one. docs/training.md has the format."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from swin_dense import __version__
from swin_dense.config.tree import as_plain, differences, sections
from swin_dense.errors import UserError
from swin_dense.fast.twins import stock_name
from swin_dense.files import write_atomically
from swin_dense.weights.read import FORMAT_VERSION, Checkpoint

LAST, BEST = 'last.pth', 'best.pth'


def describe(config: Mapping[str, Any], classes: list[str], category_ids: list[int]) -> dict[str, Any]:
    """A checkpoint's `meta`."""
    stored = as_plain(config)
    # A stored config is never trusted to import anything, so a reader may refuse one that asks to.
    for section in sections(stored):
        section.pop('custom_imports', None)
        section.pop('_scope_', None)
    return {
        'format_version': FORMAT_VERSION,
        'swin_dense': __version__,
        'config': stored,
        'dataset_meta': {'classes': list(classes), 'category_ids': list(category_ids)},
    }


def save(content: dict[str, Any], path: Path) -> None:
    with write_atomically(path) as file:
        try:
            torch.save(_on_cpu(content), file)
        except RuntimeError as error:
            # PyTorch's zip writer replaces the error of a full disk with a complaint about its own position.
            if isinstance(error.__context__, OSError):
                raise error.__context__ from None
            raise


def _on_cpu(value: Any) -> Any:
    """So that a plain `torch.load` works on a machine without the GPU."""
    if isinstance(value, dict):
        return {key: _on_cpu(item) for key, item in value.items()}
    return value.cpu() if isinstance(value, torch.Tensor) else value


def check_resumable(checkpoint: Checkpoint, meta: dict[str, Any], images: int) -> None:
    """Refuse, by name, each change that would make the rest of the run a different experiment."""
    changes = list(differences(_identity(checkpoint.meta), _identity(meta), ''))
    changes += differences(checkpoint.content['training']['images'], images, 'the number of training images')
    if changes:
        raise UserError(
            f'Cannot resume {checkpoint.source} with other settings: {"; ".join(changes[:4])}. Repeat the first '
            f"run's settings, or start a new run from its weights with --load-from and another --work-dir."
        )
    done, steps = checkpoint.content['training']['step'], meta['config']['train_cfg']['max_iters']
    if done > steps:
        raise UserError(f'{checkpoint.source} has taken {done} steps, more than the {steps} asked for. Raise --iters.')


def _identity(meta: dict[str, Any]) -> dict[str, Any]:
    config = as_plain(meta['config'])
    for section in sections(config['model']):
        for key in ('with_cp', 'attention', 'pretrained', 'test_cfg'):
            section.pop(key, None)
        if 'type' in section:
            section['type'] = stock_name(section['type'])  # the same model, only quicker
    return {
        'the total batch size': config['auto_scale_lr']['base_batch_size'],
        'the seed': config['randomness']['seed'],
        'the classes': meta['dataset_meta']['classes'],
        'model': config['model'],
        'optim_wrapper': config['optim_wrapper'],
        'train_dataloader.dataset': config['train_dataloader']['dataset'],
    }
