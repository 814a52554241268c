"""UperNet with our heads against the same weights in mmseg's."""

import pytest
import torch
from mmengine.structures import PixelData
from mmseg.models import SegTTAModel
from mmseg.structures import SegDataSample

from swin_dense.apis.build import build_model
from swin_dense.fast import conv
from swin_dense.fast.seg.heads import FastUPerHead
from swin_dense.fast.seg.segmentor import SemanticTTA
from tests.helpers import assert_near, randomise
from tests.reduced import reduced_config
from tests.twins import plain


@pytest.fixture(params=[False, True], ids=['centres', 'corners'])
def models(request, monkeypatch):
    monkeypatch.setattr(conv, '_FEWEST_PIXELS', 1)
    monkeypatch.setattr('swin_dense.fast.cpu.conv._FEWEST_PIXELS', 1)
    config = reduced_config('upernet_swin_t_ade20k', classes=7)
    config.model.decode_head.update(dropout_ratio=0, align_corners=request.param)
    config.model.auxiliary_head.dropout_ratio = 0
    ours, stock = randomise(build_model(config)), build_model(plain(config))
    stock.load_state_dict(ours.state_dict())
    assert (type(ours.decode_head).__name__, type(stock.decode_head).__name__) == ('FastUPerHead', 'UPerHead')
    return ours, stock


def batch(size=(53, 75), **meta):
    generator = torch.Generator().manual_seed(0)
    images = torch.randint(256, (2, 3, *size), generator=generator, dtype=torch.uint8)
    meta = dict(img_shape=size, ori_shape=(91, 120), img_path='') | meta
    labels = torch.randint(7, (2, 1, *size), generator=generator)
    return {
        'inputs': list(images),
        'data_samples': [SegDataSample(metainfo=meta, gt_sem_seg=PixelData(data=x)) for x in labels],
    }


def assert_same_labels(ours, stock):
    for found, expected in zip(ours, stock, strict=True):
        assert len(expected.pred_sem_seg.data.unique()) > 1
        assert (found.pred_sem_seg.data != expected.pred_sem_seg.data).sum() <= 2  # ties within rounding


def test_losses_and_gradients(models):
    losses = []
    for model in models:
        total, terms = model.parse_losses(model(**model.data_preprocessor(batch(), True), mode='loss'))
        total.backward()
        losses.append(terms)
    for key, value in losses[1].items():
        assert_near(losses[0][key], value, 2e-3 if 'acc' in key else 1e-5)
    for ours, stock in zip(*(model.parameters() for model in models), strict=True):
        # A ReLU input within rounding of zero may fall on either side, which moves a few single entries.
        assert (ours.grad - stock.grad).norm() <= 5e-3 * stock.grad.norm() + 1e-6


@torch.no_grad()
@pytest.mark.parametrize('test_cfg', [{}, dict(mode='slide', crop_size=(40, 40), stride=(30, 30))])
def test_logits_and_labels(models, test_cfg):
    images = torch.randn(1, 3, 45, 70)
    assert_near(*(model.eval()(images) for model in models))
    for model in models:
        model.test_cfg.update(test_cfg)
    assert_same_labels(*(model.test_step(batch()) for model in models))


@torch.no_grad()
def test_views_are_merged_as_mmseg_merges_them(models):
    def views():
        batches = [batch(), batch((70, 99), flip=True, flip_direction='horizontal')]
        return {key: [view[key] for view in batches] for key in batches[0]}

    for model in models:  # Centre the logits, or one class would win everywhere.
        images = model.data_preprocessor(batch())['inputs']
        model.decode_head.conv_seg.bias -= model.eval()(images).mean((0, 2, 3))
    ours, stock = SemanticTTA(models[0]).eval(), SegTTAModel(models[1]).eval()
    assert_same_labels(ours.test_step(views()), stock.test_step(views()))


class AppleMaps(torch.Tensor):
    """Like a tensor on `mps`, it cannot be pooled into bins that do not divide it."""

    is_mps = True

    def cpu(self):
        return self.as_subclass(torch.Tensor)

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        assert function is not torch.nn.functional.adaptive_avg_pool2d
        return super().__torch_function__(function, types, args, kwargs)


def test_upernet_pools_sizes_that_apples_kernel_refuses():
    head = FastUPerHead(in_channels=[4, 4], in_index=[0, 1], channels=4, num_classes=2)
    maps = torch.randn(2, 4, 16, 11)
    for bins, (pool, _) in zip((1, 2, 3, 6), head.psp_modules, strict=True):
        assert torch.equal(pool(maps.as_subclass(AppleMaps)), torch.nn.functional.adaptive_avg_pool2d(maps, bins))
