"""A handful of choices, and the config that they stand for."""

import math
from dataclasses import dataclass
from typing import Any

from mmengine.config import Config

from swin_dense.config.read import read_config
from swin_dense.config.shipped import shipped_configs
from swin_dense.errors import UserError
from swin_dense.weights.read import Checkpoint
from swin_dense.weights.zoo import MODELS

_LITE = {'mmdet': 'cascade_swin_t_lite', 'mmseg': 'upernet_swin_t_lite'}
_JITTER = (0.8, 1.25)


@dataclass
class Recipe:
    """A checkpoint holds these, so that a run resumes with the same ones on any machine."""

    config: str  # the shipped one to change
    start: str | None = None  # a trained model to start from; None for ImageNet's backbone
    scale: tuple[int, int] | None = None  # the long and the short side to fit images into; None keeps their pixels
    crop: int | None = None
    tile: int | None = None
    flip: bool = True  # left to right
    anchors: list[int] | None = None  # for mmdet's proposal network
    rois: int | None = None  # in each training image, for the lean heads
    fine: bool = False  # logits at half the image's size
    frozen_stages: int = -1
    max_detections: int | None = None
    batch_size: int = 2
    workers: int = 0
    cache_mb: int = 0  # of decoded training images
    with_cp: bool = False
    bf16: bool = False  # on a CPU; an accelerator takes it by itself
    steps: int = 300


def recipe_config(recipe: Recipe) -> Config:
    if recipe.config not in shipped_configs():  # A checkpoint must not name a file to run.
        raise UserError(f'The stored recipe names {recipe.config!r}, which is not a shipped config.')
    config = read_config(shipped_configs()[recipe.config])
    if not recipe.config.endswith(('_lite', '_lean')):
        _fine_tune(config, recipe)
    config.auto_scale_lr.base_batch_size = recipe.batch_size
    config.optim_wrapper.update(dict(type='AmpOptimWrapper', dtype='bfloat16') if recipe.bf16 else {})
    semantic = config.default_scope == 'mmseg'
    training, testing = _pipelines(recipe, semantic)
    config.train_dataloader.update(batch_size=recipe.batch_size, num_workers=recipe.workers)
    config.train_dataloader.dataset.pipeline = training
    for loader in (config.val_dataloader, config.test_dataloader):
        loader.num_workers, loader.dataset.pipeline = min(recipe.workers, 2), testing
    config.pop('tta')  # whose sizes are for the config's own
    _fit_model(config.model, recipe)
    settings = {'tile': recipe.tile, 'max_detections': recipe.max_detections, 'load_from': recipe.start}
    config.update({key: value for key, value in settings.items() if value})
    config.train_cfg.update(max_iters=recipe.steps, val_interval=math.ceil(recipe.steps / 3))
    config.param_scheduler[-1].end = recipe.steps
    return config


def _fit_model(model: Any, recipe: Recipe) -> None:
    model.backbone.with_cp = recipe.with_cp
    if recipe.frozen_stages >= 0:  # With so little to train in so few steps, stochastic depth only slows learning.
        model.backbone.update(frozen_stages=recipe.frozen_stages, drop_path_rate=0.0)
    if 'decode_head' in model:
        model.data_preprocessor.size = (recipe.crop, recipe.crop)
        model.decode_head.update({'type': 'FineUPerHead'} if recipe.fine else {})
    if recipe.anchors:
        model.rpn_head.anchor_generator.scales = recipe.anchors
    if recipe.rois and 'rois' in model.train_cfg.rcnn:
        model.train_cfg.rcnn.update(rois=recipe.rois, masks=recipe.rois // 4)


def _fine_tune(config: Config, recipe: Recipe) -> None:
    """Give a config of the paper the short schedule and the losses of the lite one."""
    lite = read_config(shipped_configs()[_LITE[config.default_scope]])
    config.update(train_cfg=lite.train_cfg, param_scheduler=lite.param_scheduler)
    config.optim_wrapper.optimizer.lr *= math.sqrt(recipe.batch_size / 16)
    heads = [name for name in ('neck', 'rpn_head', 'roi_head', 'decode_head', 'auxiliary_head') if name in config.model]
    config.optim_wrapper.paramwise_cfg.custom_keys.update(
        {name: dict(lr_mult=2 if recipe.start else 8) for name in heads}
    )
    for name in heads if config.default_scope == 'mmseg' else ():
        config.model[name].loss_decode = lite.model[name].loss_decode
    if config.default_scope == 'mmdet':
        config.train_dataloader.dataset.skip_empty = False
        config.model.train_cfg.rpn.allowed_border = -1


def _pipelines(recipe: Recipe, semantic: bool) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    read, pack = dict(type='ReadImage'), dict(type='PackSegInputs' if semantic else 'PackDetInputs')
    training: list[dict[str, Any]] = [dict(read), dict(type='LoadLabelMap' if semantic else 'LoadObjects')]
    if recipe.cache_mb:
        training[0].update(cache_mb=recipe.cache_mb)
        training[1].update({'cache_mb': recipe.cache_mb // 3} if semantic else {})
    testing: list[dict[str, Any]] = [read]
    if recipe.scale:
        resize = dict(type='Resize', scale=tuple(recipe.scale), keep_ratio=True)
        training.append(resize | (dict(type='RandomResize', ratio_range=_JITTER) if recipe.crop else {}))
        testing.append(resize)  # A short run learns the objects' sizes too, so a larger test size mostly costs AP.
    else:  # mmdet's heads ask by how much an image was scaled.
        testing.append(dict(type='Resize', scale_factor=1.0, keep_ratio=True))
    if recipe.crop:
        training.append(dict(type='ClassCrop' if semantic else 'ObjectCrop', crop_size=(recipe.crop, recipe.crop)))
    if recipe.flip:
        training.append(dict(type='RandomFlip', prob=0.5))
    return [*training, pack], [*testing, pack]


def follow_trained_model(recipe: Recipe, trained: Checkpoint, name: str) -> None:
    """Keep to the layers of the model that the run starts from. `name` is what the user called it."""
    stored = trained.meta.get('config')
    stored = stored if isinstance(stored, dict) else {}
    earlier = trained.meta.get('recipe') or {
        'config': stored.get('experiment_name', MODELS[name].config if name in MODELS else '')
    }
    family = str(earlier['config']).partition('_')[0]
    if earlier['config'] not in shipped_configs() or family not in ('cascade', 'mask', 'upernet'):
        raise UserError(f'No recipe can be chosen for the model in {trained.source}. Name its config after `train`.')
    if (family == 'upernet') != recipe.config.startswith('upernet'):
        raise UserError(f'{trained.source} holds a model for another task than these labels. Leave --load-from out.')
    recipe.config, recipe.start = earlier['config'], name
    recipe.anchors = earlier.get('anchors')
    recipe.fine = any(key.startswith('decode_head.detail.') for key in trained.state_dict)
