"""The size at which a config shows images to its model."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from mmengine.config import Config

from swin_dense.config.parts import prediction_steps
from swin_dense.config.tree import sections
from swin_dense.data.spec import DatasetSpec
from swin_dense.data.statistics import finest_detail
from swin_dense.errors import UserError, logger

_SIZES = ('scale', 'scales', 'crop_size', 'size', 'img_scale', 'border', 'random_size_range', 'stride')
_VANISHING = {'semantic': 1.5, 'boxes': 8, 'instances': 8}  # pixels


def set_image_size(config: Config, size: int) -> None:
    """Make `size` the long side of a training input. Every other size keeps its proportion to that."""
    steps = [step for part in sections(config.train_dataloader.dataset) for step in reversed(part.get('pipeline', []))]
    present = next(filter(None, (max(_numbers(list(_sizes_in(step))), default=0) for step in steps)), None)
    if not present or size < 32:
        raise UserError('--image-size needs at least 32 pixels, and a step that resizes or crops in training.')

    def scaled(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return type(value)(map(scaled, value))
        # Necks without padding need the multiples of 32 to stay so.
        unit = 32 if isinstance(value, int) and value % 32 == size % 32 == 0 and present != size else 1
        return (
            unit * max(round(abs(value) * size / present / unit), 1) * int(np.sign(value))
            if type(value) is int
            else value
        )

    places = ['train_dataloader', 'val_dataloader', 'test_dataloader', 'tta', 'tta_pipeline', 'custom_hooks']
    parts = [*map(config.get, places), config.model.get('data_preprocessor'), config.model.get('test_cfg')]
    for section in sections(parts):
        section.update({key: scaled(section[key]) for key in _SIZES if key in section})
    config.update({'tile': scaled(config.tile)} if config.get('tile') else {})


def _sizes_in(step: Any) -> Iterator[Any]:
    return (section[key] for section in sections(step) for key in _SIZES if key in section)


def _numbers(value: Any) -> Iterator[int]:
    if type(value) is int:
        yield value
    for item in value if isinstance(value, list | tuple) else ():
        yield from _numbers(item)


def warn_if_vanishing(config: Config, spec: DatasetSpec) -> None:
    """Say so if the config shrinks the images until their finest detail is gone."""
    if not config.get('test_dataloader'):
        return
    scale = next((step['scale'] for step in prediction_steps(config) if isinstance(step.get('scale'), tuple)), None)
    sides = np.sort([(sample.width, sample.height) for sample in spec.splits['train']])
    if scale is None or config.get('tile') or (factor := float(np.median((sorted(scale) / sides).min(1)))) >= 1:
        return
    native = finest_detail(spec) * float(np.median(sides[:, 1]))
    if native * factor < _VANISHING[spec.task]:
        things = 'the thinnest class' if spec.task == 'semantic' else 'small objects'
        logger.warning(
            f'This config shrinks the images {1 / factor:.1f} times, and {things} from {native:.0f} pixels to '
            f'{native * factor:.1f}, too few to learn from. Raise --image-size, or leave the config out to have the '
            'size chosen from the data.'
        )
