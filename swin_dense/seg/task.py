"""The `Task` of semantic segmentation."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from mmengine.config import Config
from mmseg.datasets import ADE20KDataset
from mmseg.registry import DATASETS, MODELS, TRANSFORMS
from torch import nn

from swin_dense.config.parts import class_parts, default_names, fit_class_weights, has_default, lineage
from swin_dense.config.tree import sections
from swin_dense.data.spec import DatasetSpec, Kind, ignore_index
from swin_dense.data.statistics import split_statistics
from swin_dense.errors import UserError
from swin_dense.inference.result import Result
from swin_dense.inference.uncertainty import of_logits, sampling_step

# The keys and classes of parts whose classes are not the data's. STDC's detail head tells borders from the rest.
_FIXED_CLASSES = ('backbone', 'train_cfg', 'STDCHead')
# Backbones that fail on other sizes, which their own data sets never have. Test images are padded for them.
_SIZE_DIVISORS = {'PIDNet': 8, 'DDRNet': 8, 'UNet': 16}
_IGNORED_LABEL = ('ignore_index', 'ignore_label', 'seg_pad_val')


def kind(config: Config) -> Kind:
    return 'semantic'


def default_classes(config: Config) -> list[str]:
    count = next(head['num_classes'] for head in _heads(config) if 'num_classes' in head)
    return default_names(config, count, DATASETS, ADE20KDataset.METAINFO['classes'])


def fit_classes(config: Config, count: int) -> None:
    if count < 2:
        raise UserError('Segmentation needs at least two classes. Name the background as a class too.')
    ignored = ignore_index(count)
    for head in _heads(config):
        fit_class_weights(head, head.get('num_classes'), count)
        head['num_classes'] = count
        if has_default(head, MODELS, 'ignore_index'):
            head['ignore_index'] = ignored
        if 'BaseDecodeHead' in lineage(head, MODELS) and (head.get('out_channels'), count) != (1, 2):
            head.pop('out_channels', None)  # One thresholded output tells two classes apart, and no more.
    if preprocessor := config.model.get('data_preprocessor'):
        preprocessor['seg_pad_val'] = ignored
        if not (preprocessor.get('size') or preprocessor.get('size_divisor')):
            preprocessor['size_divisor'] = 32  # Training needs one of the two, and some stock configs have neither.
        for name in lineage(config.model.get('backbone'), MODELS).keys() & _SIZE_DIVISORS:
            preprocessor['test_cfg'] = preprocessor.get('test_cfg') or {'size_divisor': _SIZE_DIVISORS[name]}
    steps = [(step, TRANSFORMS) for step in sections(config.get('train_dataloader'))]
    losses = [(loss, MODELS) for head in _heads(config) for loss in sections(head.get('loss_decode'))]
    for part, registry in steps + losses:
        for name in _IGNORED_LABEL if ignored != 255 or part.get('type') == 'RandomCrop' else ():
            if has_default(part, registry, name):
                part[name] = ignored


def fit_training_data(config: Config, spec: DatasetSpec) -> None:
    """Label maps train every part."""
    pixels = np.array(list(split_statistics(spec, 'train')['pixels_per_class'].values()))
    for loss in sections(config.model):
        if loss.get('type') == 'BalancedLoss' and not loss.get('class_weight'):
            loss['class_shares'] = [float(f'{share:.3g}') for share in pixels / max(pixels.sum(), 1)]


def fit_weights(config: Config, weights: Mapping[str, Any]) -> None:
    if not any('auxiliary_head.' in key for key in weights):
        config.model.pop('auxiliary_head', None)  # It only helps training, so files are often published without it.


def default_category_ids(class_names: Sequence[str]) -> list[int] | None:
    return None


def detection_cap(config: Config) -> int | None:
    return None


def to_result(prediction: Any, class_names: Sequence[str]) -> Result:
    labels = prediction.pred_sem_seg.data[0].cpu().numpy()
    result = Result(
        class_names=class_names, label_map=labels.astype(np.uint8 if len(class_names) <= 255 else np.uint16)
    )
    logits = prediction.seg_logits.data if 'seg_logits' in prediction else prediction.get('coarse_logits')
    if logits is not None:
        step = sampling_step(*logits.shape[1:])
        result.uncertainty = of_logits(logits[:, ::step, ::step].float().cpu().numpy())
    return result


def export_graph(model: nn.Module) -> Any:
    from swin_dense.seg.export import segmenter_graph  # needs the export extra

    return segmenter_graph(model)


def _heads(config: Config) -> list[dict[str, Any]]:
    return list(class_parts(config.model, MODELS, _FIXED_CLASSES))
