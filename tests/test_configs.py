import numpy as np
import pytest
import torch
from mmdet.structures import DetDataSample
from mmdet.structures.mask import BitmapMasks
from mmengine import Config, DefaultScope
from mmengine.optim import build_optim_wrapper
from mmengine.registry import PARAM_SCHEDULERS, TRANSFORMS
from mmengine.structures import InstanceData, PixelData
from mmseg.structures import SegDataSample

from swin_dense.apis.build import build_model
from swin_dense.swin.archs import ARCHS
from tests.reduced import CONFIGS, reduced_config

PATHS = {path.stem: path for pattern in ('[a-z]*.py', 'ablations/[a-z]*.py') for path in sorted(CONFIGS.glob(pattern))}
SHAPE = (64, 96)


def batch(scope):
    samples = []
    for _ in range(2):
        meta = dict(img_shape=SHAPE, ori_shape=SHAPE, scale_factor=(1.0, 1.0))
        labels = PixelData(data=torch.randint(3, (1, *SHAPE)))
        if scope == 'mmseg':
            samples.append(SegDataSample(metainfo=meta, gt_sem_seg=labels))
            continue
        objects = InstanceData(
            bboxes=torch.tensor([[4.0, 6, 40, 38], [30, 2, 94, 60]]),
            labels=torch.tensor([0, 2]),
            masks=BitmapMasks(np.tril(np.ones((2, *SHAPE), np.uint8)), *SHAPE),
        )
        stuff = PixelData(sem_seg=labels.data)
        samples.append(DetDataSample(metainfo=meta, gt_instances=objects, gt_sem_seg=stuff))
    return dict(inputs=list(torch.randint(256, (2, 3, *SHAPE), dtype=torch.uint8)), data_samples=samples)


@pytest.mark.parametrize('name', PATHS)
def test_trains_every_parameter_then_predicts(name):
    config = reduced_config(name)
    torch.manual_seed(0)
    with DefaultScope.overwrite_default_scope(config.default_scope):
        model = build_model(config).train()
        model.init_weights()
        optimizer = build_optim_wrapper(model, config.optim_wrapper)
        loss, _ = model.parse_losses(model(**model.data_preprocessor(batch(config.default_scope), True), mode='loss'))
        loss.backward()
        assert loss.isfinite()
        assert [key for key, weight in model.named_parameters() if weight.requires_grad and weight.grad is None] == []
        optimizer.step()
        with torch.no_grad():
            sample = model.eval().test_step(batch(config.default_scope))[0]
    if config.default_scope == 'mmseg':
        assert sample.pred_sem_seg.shape == SHAPE
    else:
        assert sample.pred_instances.bboxes.isfinite().all()
        assert ('masks' in sample.pred_instances) == (not name.startswith(('atss', 'sparse')))


@pytest.mark.parametrize('name', PATHS)
def test_full_widths_agree_with_the_backbone_and_pipelines_build(name):
    config = Config.fromfile(PATHS[name])
    model = config.model
    first = ARCHS[model.backbone.arch].embed_dims if 'arch' in model.backbone else 256
    widths = [first * 2**stage for stage in model.backbone.out_indices]
    reader = model.get('neck') or model.decode_head
    if isinstance(reader, list):
        attention, reader = reader
        assert attention.channels == widths[-1]
    assert reader.in_channels == widths
    if 'auxiliary_head' in model:
        assert model.auxiliary_head.in_channels == widths[2]
        assert model.data_preprocessor.size == config.train_dataloader.dataset.pipeline[3].crop_size
    assert config.val_dataloader == config.test_dataloader
    assert config.test_dataloader.dataset.pipeline[1].scale in config.tta.scales
    with DefaultScope.overwrite_default_scope(config.default_scope):
        for step in config.train_dataloader.dataset.pipeline + config.test_dataloader.dataset.pipeline:
            assert callable(TRANSFORMS.build(step))


def test_ade20k_learning_rate_is_the_official_one():
    config = Config.fromfile(PATHS['upernet_swin_t_ade20k'])
    optimizer = torch.optim.SGD([torch.zeros(1)], config.optim_wrapper.optimizer.lr)
    schedulers = [PARAM_SCHEDULERS.build(dict(part, optimizer=optimizer)) for part in config.param_scheduler]
    for step in range(1, 4001):
        optimizer.step()
        for scheduler in schedulers:
            scheduler.step()
        official = 6e-5 * (1 - step / 160000) * min(1e-6 + (1 - 1e-6) * step / 1500, 1)
        assert optimizer.param_groups[0]['lr'] == pytest.approx(official, rel=2e-3)
