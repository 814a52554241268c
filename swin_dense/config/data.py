"""Fitting a config's data sets, loading steps and evaluators to a data folder."""

import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from mmengine.config import Config, ConfigDict

from swin_dense.config.parts import prediction_steps
from swin_dense.config.task import task_of
from swin_dense.config.tree import as_plain, sections
from swin_dense.data.discover import read_folder
from swin_dense.data.spec import DatasetSpec, ignore_index, relative_path
from swin_dense.errors import UserError, logger
from swin_dense.weights.read import Checkpoint


class Parts(NamedTuple):
    """The types that we register for a task."""

    dataset: str
    labels: str
    metric: str
    tta: str


PARTS = {
    'mmdet': Parts('DetectionFolder', 'LoadObjects', 'DetectionMetric', 'DetectionTTA'),
    'mmseg': Parts('SemanticFolder', 'LoadLabelMap', 'SemanticMetric', 'SemanticTTA'),
}
STAGES = ('train', 'val', 'test')

_FINDINGS_SHOWN = 8
_STANDARD_DATA = {
    'data/coco': ('coco', 'annotations/instances_{train,val}2017.json, train2017/ and val2017/'),
    'data/ade/ADEChallengeData2016': (
        'ade20k',
        'images/{training,validation}/, annotations/ likewise, and objectInfo150.txt',
    ),
}
_DATASET_KEYS = ('pipeline', 'filter_cfg', 'indices', 'serialize_data', 'max_refetch')  # the others describe files
_IMAGE_STEPS = ('LoadImageFromFile', 'LoadImageFromNDArray')
_FILE_KEYS = {'ann_file', 'data_prefix', 'data_root', 'metainfo'}
_LABEL_STEPS = ('LoadAnnotations', 'LoadPanopticAnnotations', *(parts.labels for parts in PARTS.values()))
# These need the files of their own data set.
_BOUND_METRICS = (
    *('CityScapesMetric', 'CityscapesMetric', 'CocoOccludedSeparatedMetric', 'CocoPanopticMetric'),
    *('CrowdHumanMetric', 'LVISMetric', 'OpenImagesMetric'),
)
# With no other settings, these give the figures that ours give.
_PLAIN_METRICS: dict[str, dict[str, Any]] = {
    'CocoMetric': dict(format_only=False, backend_args=None, classwise=False, use_mp_eval=False),
    'IoUMetric': dict(iou_metrics=['mIoU'], format_only=False),
}


def use_folder(
    config: Config,
    root: str | Path | None,
    options: Mapping[str, Any],
    stages: tuple[str, ...],
    overrides: Iterable[str] = (),
) -> None:
    """Make `config` read the folder `root`, if there is one. Check at once that what the `stages` read exists.

    `overrides` are the keys of --cfg-options.
    """
    task_of(config)
    if root:
        for key in [key for key in overrides if not _FILE_KEYS.isdisjoint(key.split('.'))]:
            raise UserError(f'{key} has no effect, because --data takes the place of the data set. Give only one.')
        for part in [part for part in sections(config.get(f'{stages[0]}_dataloader')) if 'metainfo' in part][:1]:
            logger.warning(f"--data takes the place of the config's {part['type']}, and its classes those of metainfo.")
        config.data = {**(config.get('data') or {}), 'root': str(root)}
        for stage in STAGES:
            if loader := config.get(f'{stage}_dataloader'):
                loader.dataset = _in_folder(loader.dataset, PARTS[config.default_scope].dataset)
    if not any(folders(config, stage) for stage in stages):
        if options:
            raise UserError(f'--{min(options).replace("_", "-")} applies to a folder, so it needs --data DIR.')
        if (unused := config.get('data') or {}) and not any(folders(config, stage) for stage in STAGES):
            if unused.get('root') not in _STANDARD_DATA:
                logger.warning('data.root is not used, as the config names its own data sets. --data replaces them.')
            config.pop('data')
        return
    path = Path((config.get('data') or {}).get('root', 'data')).expanduser()
    if not path.is_dir():
        name, content = _STANDARD_DATA.get(path.as_posix(), (None, None))
        remedy = f'Put {content} there, run `swin-dense download {name}`, or name' if name else 'Name'
        raise UserError(f'There is no data folder {path}. {remedy} your own folder with --data DIR.')
    config.data = {**(config.get('data') or {}), **options, 'root': str(path.absolute())}
    for stage in STAGES:
        if folders(config, stage):
            _replace_loading(config, stage, PARTS[config.default_scope])
            if stage != 'train' and config.get(f'{stage}_evaluator'):
                config[f'{stage}_evaluator'] = _for_folder(config[f'{stage}_evaluator'], config, replaced=bool(root))


def use_single_images(config: Config) -> None:
    """Leave `config` with a test pipeline that starts from an image and needs no labels."""
    steps = as_plain(prediction_steps(config))
    config.test_dataloader = {'dataset': {'pipeline': steps}}
    _replace_loading(config, 'test', PARTS[config.default_scope])
    dataset = config.test_dataloader.dataset
    dataset.pipeline = [step for step in dataset.pipeline if step['type'] not in _LABEL_STEPS]
    if (first := dataset.pipeline[0]['type']) != 'ReadImage':
        raise UserError(f'The test pipeline starts with {first}. To predict, it must start with LoadImageFromFile.')


def folders(config: Config, stage: str) -> list[dict[str, Any]]:
    """The data sets of a stage that read the data folder."""
    name = PARTS[config.default_scope].dataset
    return [part for part in sections(config.get(f'{stage}_dataloader')) if part.get('type') == name]


def read_data(
    config: Config,
    splits: tuple[str, ...],
    trained: Checkpoint | None = None,
    resuming: bool = False,
    spec: DatasetSpec | None = None,
) -> DatasetSpec:
    """Read and check the config's data folder, with the split that was made for the `trained` model, if any.

    `spec` is the folder if it has been read already.
    """
    options = as_plain(config.data)
    root, semantic = options.pop('root'), task_of(config).kind(config) == 'semantic'
    if (options.setdefault('task', 'semantic' if semantic else 'detection') == 'semantic') != semantic:
        raise UserError(f'The config {config.experiment_name} cannot learn the task {options["task"]}.')
    # Removing an image that stopped a run is enough to let it go on.
    held_out = _held_out(trained) if trained else None
    spec = spec or read_folder(root, splits=splits, held_out=held_out, skip_missing=resuming, **options)
    spec.raise_on_errors()
    for finding in spec.findings[:_FINDINGS_SHOWN]:
        logger.info(f'{finding.level}: {finding.file}: {finding.message}')
    if len(spec.findings) > _FINDINGS_SHOWN:
        logger.info(f'`swin-dense check-data` shows {len(spec.findings) - _FINDINGS_SHOWN} more findings.')
    sizes = ', '.join(f'{len(spec.splits[split])} {split}' for split in splits)
    logger.info(f'Data: {root}: {spec.task}, {len(spec.classes)} classes, {sizes} images')
    return spec


def _held_out(trained: Checkpoint) -> list[str] | None:
    """Format 1 kept a made split beside the checkpoint, as absolute paths."""
    listing = Path(trained.source).with_name('split.json')
    if trained.meta.get('format_version') != 1 or not listing.is_file():
        return trained.meta.get('held_out')
    root = Path(trained.meta['config']['data']['root']).resolve()
    return [relative_path(Path(path), root) for path in json.loads(listing.read_bytes())['val']]


def fit_channel_order(config: Config, trained: Checkpoint | None = None) -> None:
    """`bgr_to_rgb=True` says that the model is handed BGR, so that is what `ReadImage` must yield."""
    # A run that wrote format 1 handed over RGB all the same, and its model has learnt the swapped colours.
    learnt_swapped = trained and trained.meta.get('format_version') == 1
    stored = [part.get('bgr_to_rgb') for part in sections(trained.meta.get('config') if trained else None)]
    if (config.model.get('data_preprocessor') or {}).get('bgr_to_rgb') and not (learnt_swapped and any(stored)):
        for step in sections(list(config.values())):
            if step.get('type') == 'ReadImage':
                step.setdefault('channel_order', 'bgr')


def fit_evaluation(config: Config, spec: DatasetSpec) -> None:
    """Score what the model predicts and the folder labels, and load the labels for others' metrics and hooks."""
    with_masks = task_of(config).kind(config) == spec.task == 'instances'
    parts = PARTS[config.default_scope]
    for stage in filter(lambda stage: folders(config, stage), ('val', 'test')):
        metrics = metrics_of(config, stage)
        for metric in metrics:
            if 'segm' in (kinds := metric.get('metric', ())) and not with_masks:
                metric['metric'] = [kind for kind in ([] if kinds == 'segm' else kinds) if kind != 'segm'] or ['bbox']
            if metric['type'] == 'IoUMetric' and len(spec.classes) > 255:
                metric['ignore_index'] = ignore_index(len(spec.classes))
        drawn = (config.get('default_hooks', {}).get('visualization') or {}).get('draw')
        if drawn or any(metric['type'] not in (parts.metric, 'CocoMetric') for metric in metrics):
            for pipeline in [dataset['pipeline'] for dataset in folders(config, stage)]:
                if parts.labels not in [step['type'] for step in pipeline]:
                    options = {} if spec.task == 'semantic' else {'with_mask': with_masks}
                    pipeline.insert(-1, ConfigDict(type=parts.labels, **options))


def metrics_of(config: Config, stage: str) -> list[Any]:
    evaluator = config.get(f'{stage}_evaluator') or []
    evaluator = evaluator.get('metrics', evaluator) if isinstance(evaluator, Mapping) else evaluator
    return [evaluator] if isinstance(evaluator, Mapping) else list(evaluator)


def _in_folder(dataset: Mapping[str, Any], name: str) -> dict[str, Any]:
    """The data set with the folder in place of each source. Wrappers stay."""
    if dataset['type'] == name:
        return dict(dataset)
    if 'dataset' in dataset:
        return {**dataset, 'dataset': _in_folder(dataset['dataset'], name)}
    if 'datasets' in dataset:
        parts = [_in_folder(part, name) for part in dataset['datasets']]
        # Sources that differed only in their files are now one.
        parts = [part for index, part in enumerate(parts) if part not in parts[:index]]
        return parts[0] if len(parts) == 1 and parts[0] not in dataset['datasets'] else {**dataset, 'datasets': parts}
    return {'type': name} | {key: dataset[key] for key in _DATASET_KEYS if dataset.get(key) is not None}


def _pipelines(value: Any) -> Iterator[list]:
    """Every list in `value`, at any depth."""
    if isinstance(value, list):
        yield value
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ():
        yield from _pipelines(item)


def _replace_loading(config: Config, stage: str, parts: Parts) -> None:
    """Read images and labels as the check of the folder understood them."""
    others = {'train': config.get('custom_hooks'), 'test': config.get('tta_pipeline')}
    for pipeline in _pipelines([config[f'{stage}_dataloader'], others.get(stage)]):
        for index, step in enumerate(pipeline):
            name = str(step.get('type')).rpartition('.')[2] if isinstance(step, dict) else None
            if name in _IMAGE_STEPS:
                if step.get('color_type', 'color') not in ('color', 'unchanged'):
                    raise UserError(f'Remove color_type from {name}. Images are read upright, with all their bands.')
                order = 'rgb' if step.get('channel_order') == 'rgb' else 'bgr'
                pipeline[index] = ConfigDict(type='ReadImage', channel_order=order)
                if step.get('to_float32'):
                    pipeline[index].to_float32 = True
            elif name == 'LoadProposals':
                raise UserError('This model needs a file of proposals for its images. Use one with an rpn_head.')
            elif name in _LABEL_STEPS and name != parts.labels:
                pipeline[index] = ConfigDict(type=parts.labels)
                if config.default_scope == 'mmdet':
                    masks = step.get('with_mask', name != 'LoadAnnotations') and stage == 'train'
                    pipeline[index].update(with_mask=masks, with_stuff=step.get('with_seg', False) and stage == 'train')


def _for_folder(evaluator: Any, config: Config, replaced: bool) -> Any:
    """The evaluator without its ties to the data set that the folder has `replaced`."""
    ours = PARTS[config.default_scope].metric
    if isinstance(evaluator, list | tuple):
        metrics = [_for_folder(metric, config, replaced) for metric in evaluator]
        names = [metric['type'] for metric in metrics]
        return [metric for i, metric in enumerate(metrics) if metric['type'] != ours or ours not in names[:i]]
    metric = dict(evaluator)
    if 'metrics' in metric:
        return metric | {'metrics': _for_folder(metric['metrics'], config, replaced)}
    name = metric['type']
    if not replaced or name not in (*_BOUND_METRICS, *_PLAIN_METRICS):
        return metric
    metric.pop('ann_file', None)
    kinds = metric.get('metric', 'bbox')
    kinds = [kinds] if isinstance(kinds, str) else list(kinds)
    plain = _PLAIN_METRICS.get(name, {}) | {'type': name, 'metric': metric.get('metric')}
    if name in _PLAIN_METRICS and not (plain | metric == plain and set(kinds) <= {'bbox', 'segm'}):
        return metric
    return {'type': ours, 'metric': kinds, 'prefix': 'coco'} if name == 'CocoMetric' else {'type': ours}
