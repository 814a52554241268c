"""Checks on a config's own data sets, for the mistakes that mmdet and mmseg pass over or find only after an epoch."""

import hashlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec
from mmengine.config import Config
from mmengine.registry import DATASETS

from swin_dense.config.parts import lineage, scoped
from swin_dense.config.tree import sections
from swin_dense.data.spec import quoted
from swin_dense.errors import UserError, logger

_MASKS_CHECKED = 4


class _Categories(msgspec.Struct):
    categories: list[dict[str, Any]]


def _annotated(config: Config, stage: str) -> Iterator[tuple[dict[str, Any], Path]]:
    for part in sections(config.get(f'{stage}_dataloader')):
        if (path := Path(part.get('data_root') or '', part.get('ann_file') or '')).is_file():
            yield part, path


def annotation_digest(config: Config, stage: str) -> str:
    return hashlib.sha256(b''.join(path.read_bytes() for _, path in _annotated(config, stage))).hexdigest()[:16]


def name_classes_as_numbered(config: Config, stage: str) -> None:
    """`CocoDataset` numbers the classes in the file's order, whatever their order in `metainfo`."""
    for part, path in _annotated(config, stage):
        bases: list[Any] = list(lineage(part, scoped(DATASETS)).values())
        readers = [base for base in bases if 'load_data_list' in vars(base)]
        if not readers or readers[0].__name__ != 'CocoDataset':
            continue
        try:
            listed = [item.get('name') for item in msgspec.json.decode(path.read_bytes(), type=_Categories).categories]
        except msgspec.DecodeError:  # Python's reader takes more, and mmdet reports what that does not.
            continue
        stated = (part.get('metainfo') or {}).get('classes')
        names = [stated] if isinstance(stated, str) else stated or bases[0].METAINFO['classes']
        numbered = tuple(name for name in listed if name in names)
        if not numbered or (stated and set(names) - set(numbered)):
            raise UserError(
                f'{stage}_dataloader takes the classes {quoted(sorted(set(names) - set(numbered)), 4)}, but {path} has '
                f"{quoted(listed)}. State those in the data set's metainfo=dict(classes=...), or use --data DIR."
            )
        if numbered != tuple(stated or names):
            logger.info(f'The {stage} classes are numbered as in {path.name}: {quoted(numbered)}.')
            part['metainfo'] = {**(part.get('metainfo') or {}), 'classes': numbered}


def check_own_data(datasets: Mapping[str, Any]) -> None:
    """The stages must agree on the classes, and label maps must keep to them."""
    classes = [list(dataset.metainfo.get('classes') or ()) for dataset in datasets.values()]
    if not classes[0]:
        raise UserError("The config's own data set names no classes. State them in its metainfo=dict(classes=...).")
    if classes[0] != classes[-1]:
        raise UserError(
            f'The training data has the classes {quoted(classes[0])}, and the validation data {quoted(classes[-1])}. '
            'Give both the same metainfo, and their files the same order of classes.'
        )
    train = datasets['train']
    if train.get_data_info(0).get('reduce_zero_label') is None:
        return
    for index in range(0, len(train), -(-len(train) // _MASKS_CHECKED)):
        sample = train[index]['data_samples']
        labels = set(sample.gt_sem_seg.data.unique().tolist() if 'gt_sem_seg' in sample else ())
        if (top := max(labels - {255, getattr(train, 'ignore_index', 255)}, default=0)) >= len(classes[0]):
            raise UserError(
                f'{train.get_data_info(index).get("seg_map_path")} has the label {top}, but there are '
                f'{len(classes[0])} classes, numbered from 0. Check metainfo and reduce_zero_label, or use --data DIR.'
            )
