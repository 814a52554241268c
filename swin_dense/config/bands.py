"""Fitting a config to the bands of its images: the `ReadImage` steps, the model's input and the augmentation."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from mmengine.config import Config

from swin_dense.config.shipped import shipped_configs
from swin_dense.config.tree import sections
from swin_dense.data.bands import Reader, fit_reader, spread
from swin_dense.data.images import read_header
from swin_dense.data.spec import DatasetSpec
from swin_dense.errors import UserError, logger
from swin_dense.weights.read import Checkpoint

# These change a pixel's value, on which a class may depend, or cut it to 8 bits.
_FOR_8_BITS = """
    AdjustGamma Albu AutoAugment AutoContrast Brightness CLAHE CachedMixUp Color ColorTransform Contrast Corrupt
    Equalize InstaBoost Invert MixUp PasteJitter PhotoMetricDistortion Posterize RGB2Gray RandAugment RandomGrayscale
    Rerange Sharpness Solarize SolarizeAdd YOLOXHSVRandomAug
""".split()  # noqa: SIM905
# These paint on a canvas of three channels, or with a colour of three values.
_FOR_3_CHANNELS = """
    CachedMosaic CutOut Expand Mosaic Normalize RandomCenterCropPad RandomCutOut ShearX ShearY TranslateX TranslateY
""".split()  # noqa: SIM905
_NORMALISATION = ('mean', 'std', 'bgr_to_rgb', 'rgb_to_bgr')


def reader_of(config: Any) -> Reader:
    """How a config, or any part of one that holds a pipeline, reads images."""
    return Reader.of(next(_reading_steps(config), {}))


def fit_bands(config: Config, spec: DatasetSpec, read: Callable[[str], Checkpoint]) -> None:
    """Set `config` up for the images of a new run. `read` opens its `load_from`, if that is needed."""
    reader = reader_of(config)
    if not reader.force_rgb:
        fitted = fit_reader([sample.path for sample in spec.splits['train']])
        start = read(config.load_from) if fitted.scaling and config.get('load_from') else None
        reader = _choose_reader(reader, fitted, start)
    for path in (path for samples in spec.splits.values() for path in spread([sample.path for sample in samples])):
        reader.check(path, *read_header(path)[3:5])
    if reader.scaling:
        logger.info(f'Images: {reader}')
    _set_reader(config, reader)
    _check_augmentation(config, reader)


def follow_checkpoint(config: Config, checkpoint: Checkpoint, training: bool = False) -> None:
    """Make `config` read images as they were read when the checkpoint was trained."""
    stored = checkpoint.meta.get('config')
    if not isinstance(stored, Mapping) or not any(_reading_steps(stored)):
        return
    reader, stated = _trained_reader(checkpoint), reader_of(config)
    if reader.scaling and not any(_reading_steps(config)):
        raise UserError(f'{checkpoint.source} takes {reader.kind}, which this config cannot load. Add --data DIR.')
    if stated.scaling != reader.scaling:
        if stated.scaling:
            logger.warning(f"The images are read as for {checkpoint.source} ({reader}), not by the config's scaling.")
        # The normalisation was fitted along with the scaling.
        preprocessor, trained = config.model.data_preprocessor, stored['model']['data_preprocessor']
        for key in _NORMALISATION:
            preprocessor.pop(key, None)
        preprocessor.update({key: trained[key] for key in _NORMALISATION if key in trained})
        _set_channel_order(config, next(_reading_steps(stored)).get('channel_order', 'rgb'))
    _set_reader(config, reader)
    if training:
        _check_augmentation(config, reader)


def _trained_reader(checkpoint: Checkpoint) -> Reader:
    reader = reader_of(checkpoint.meta['config'])
    return reader if reader.scaling or checkpoint.meta.get('format_version') != 1 else Reader(force_rgb=True)


def _choose_reader(stated: Reader, fitted: Reader, start: Checkpoint | None) -> Reader:
    """The config's scaling, or else that of the first weights if it suits the images, or else the fitted one."""
    if stated.scaling:
        if not (fitted.scaling and stated.scaling.suits(fitted.scaling)):
            logger.warning(
                f"The images hold {fitted}. To fit them, remove `scaling` from the config's ReadImage steps."
            )
        return stated
    earlier = reader_of(start.meta.get('config')) if start else Reader()
    if start and earlier.scaling:
        if fitted.scaling and earlier.scaling.suits(fitted.scaling):
            return earlier
        logger.info(f'{start.source} was trained on other values ({earlier}), so its scaling is not kept.')
    return fitted


def _reading_steps(config: Any) -> Iterator[dict[str, Any]]:
    parts = list(config.values()) if isinstance(config, Config) else config
    return (section for section in sections(parts) if section.get('type') == 'ReadImage')


def _set_channel_order(config: Config, order: str) -> None:
    for step in _reading_steps(config):
        if step.get('channel_order', 'rgb') != order:
            step['channel_order'] = order


def _set_reader(config: Config, reader: Reader) -> None:
    for step in _reading_steps(config):
        for key in Reader.__struct_fields__:
            step.pop(key, None)
        step.update(reader.settings)
    backbone, preprocessor = config.model.get('backbone', {}), config.model.get('data_preprocessor') or {}
    if backbone.get('in_channels', 3) != reader.channels:
        backbone['in_channels'] = reader.channels
    if reader.channels == 3:
        return
    # The scaling has put all bands on one scale, and mmdet's preprocessor takes one value or three.
    for key in ('mean', 'std'):
        if values := preprocessor.get(key):
            if len(values) not in (1, 3):
                raise UserError(
                    f'model.data_preprocessor.{key} has {len(values)} values, but all bands are scaled to 0..255. '
                    "Give one value. To state each band's range, set ReadImage's `scaling`."
                )
            preprocessor[key] = [round(sum(values) / len(values), 3)]
    preprocessor.update(dict.fromkeys(preprocessor.keys() & {'bgr_to_rgb', 'rgb_to_bgr'}, False))
    _set_channel_order(config, 'rgb')
    for step in sections(list(config.values())):
        fills = step.get('pad_val')
        if isinstance(fills, dict) and isinstance(colour := fills.get('img'), list | tuple) and len(colour) == 3:
            fills['img'] = round(sum(colour) / 3)


def _check_augmentation(config: Config, reader: Reader) -> None:
    """Refuse the steps that cannot take these images. A shipped config is a recipe for any data, and does without."""
    if not reader.scaling:
        return
    unfit = _FOR_8_BITS + (_FOR_3_CHANNELS if reader.channels != 3 else [])
    unfit += ['RandomAffine'] if reader.channels > 128 else []  # It calls OpenCV by itself.

    def name(step: Any) -> str:
        return str(step.get('type')).rpartition('.')[2]

    if config.get('experiment_name') in shipped_configs():
        for section in [section for section in sections(config.train_dataloader) if 'pipeline' in section]:
            if dropped := [name(step) for step in section['pipeline'] if name(step) in unfit]:
                logger.info(f'Left out, being for 8-bit RGB only: {", ".join(dropped)}')
                section['pipeline'] = [step for step in section['pipeline'] if name(step) not in unfit]
    for key in ('train_dataloader', 'custom_hooks', 'val_dataloader', 'test_dataloader'):
        if found := [name(step) for step in sections(config.get(key)) if name(step) in unfit]:
            raise UserError(
                f'{found[0]} in {key} is for 8-bit RGB, and these images hold {reader.kind}. Remove that step.'
            )
