"""The model and the pipeline of test-time augmentation."""

from typing import Any

from mmengine.config import Config

from swin_dense.config.data import PARTS
from swin_dense.config.tree import as_plain, sections
from swin_dense.errors import UserError

_DEFAULT_FACTORS = (0.8, 1.0, 1.2)


def use_tta(config: Config) -> dict[str, Any]:
    """Make the test data yield several views of each image, and return the settings of the model that merges them.

    mmengine's `tta_pipeline` and `tta_model` win over `tta`. A config with neither is tested at three sizes and a flip.
    """
    for dataset in [part for part in sections(config.test_dataloader.dataset) if 'pipeline' in part]:
        dataset['pipeline'] = config.get('tta_pipeline') or _views(as_plain(dataset['pipeline']), config.get('tta'))
    return as_plain(config.get('tta_model') or {'type': PARTS[config.default_scope].tta})


def _views(pipeline: list[dict[str, Any]], settings: Any) -> list[dict[str, Any]]:
    position = next((index for index, step in enumerate(pipeline) if step['type'] == 'Resize'), None)
    if position is None:
        raise UserError('--tta needs a Resize in the test pipeline, or a tta_pipeline in the config.')
    resize, (*after, pack), settings = pipeline[position], pipeline[position + 1 :], settings or {}
    if 'scales' not in settings and 'scale' not in resize:
        raise UserError('--tta needs the sizes to test at. Set tta = dict(scales=[(1333, 800), ...]) in the config.')
    scales = settings.get('scales') or [[round(side * by) for side in resize['scale']] for by in _DEFAULT_FACTORS]
    if 'meta_keys' in pack:
        pack['meta_keys'] = tuple(dict.fromkeys([*pack['meta_keys'], 'flip', 'flip_direction']))
    views = [
        [resize | {'scale': tuple(scale)} for scale in scales],
        [dict(type='RandomFlip', prob=chance) for chance in ((0.0, 1.0) if settings.get('flip', True) else (0.0,))],
        *([step] for step in [*after, pack]),
    ]
    return [*pipeline[:position], dict(type='TestTimeAug', transforms=views)]
