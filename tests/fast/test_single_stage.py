"""The single-stage inference function against mmdet's own prediction."""

import pytest
import torch
from mmdet.structures import DetDataSample
from mmengine import Config

from swin_dense.apis.build import build_model
from swin_dense.fast.det.detectors import OneStage
from tests.helpers import randomise

ANCHORS = dict(type='AnchorGenerator', ratios=[1.0], octave_base_scale=8, scales_per_octave=1, strides=[4, 8, 16])
HEADS = {
    'RetinaNet': dict(type='RetinaHead', anchor_generator=ANCHORS | dict(ratios=[0.5, 2.0], scales_per_octave=2)),
    'ATSS': dict(type='ATSSHead', anchor_generator=ANCHORS, loss_cls=dict(type='FocalLoss', use_sigmoid=True)),
    'GFL': dict(type='GFLHead', anchor_generator=ANCHORS, loss_cls=dict(type='QualityFocalLoss', use_sigmoid=True)),
    'FCOS': dict(
        type='FCOSHead', strides=[4, 8, 16], regress_ranges=[(-1, 16), (16, 32), (32, 1e8)], norm_on_bbox=True
    ),
}


def single_stage_config(name, **test):
    model = dict(
        type=name,
        data_preprocessor=dict(type='DetDataPreprocessor', mean=[120] * 3, std=[60] * 3, pad_size_divisor=16),
        backbone=dict(type='SwinDense', embed_dims=8, depths=(1, 1), num_heads=(1, 1), out_indices=(0, 1)),
        neck=dict(type='FPN', in_channels=[8, 16], out_channels=32, num_outs=3),
        bbox_head=HEADS[name] | dict(num_classes=5, in_channels=32, feat_channels=32, stacked_convs=1),
        test_cfg=dict(nms_pre=150, score_thr=0.3, nms=dict(type='nms', iou_threshold=0.6), max_per_img=400) | test,
    )
    return Config(dict(default_scope='mmdet', model=model))


@pytest.mark.parametrize('test', [dict(min_bbox_size=0), dict(max_per_img=20), dict(score_thr=1)])
@pytest.mark.parametrize('name', HEADS)
def test_it_finds_what_mmdet_does(name, test):
    config, generator, found = single_stage_config(name, **test), torch.Generator().manual_seed(0), []
    images = [torch.randint(256, (3, *size), generator=generator) for size in ((70, 45), (33, 64))]
    for config.fast in (True, False):
        model = randomise(build_model(config)).eval()
        if name == 'GFL':
            model.bbox_head.integral.project.copy_(torch.arange(17))  # It is no weight.
        assert config.fast == (isinstance(model, OneStage) and model.choices(torch.zeros(1))[0].fast)
        samples = [DetDataSample(metainfo=dict(img_shape=x.shape[1:], scale_factor=(0.5, 0.75))) for x in images]
        with torch.no_grad():
            found.append([x.pred_instances for x in model.test_step(dict(inputs=images, data_samples=samples))])
    for ours, theirs in zip(*found, strict=True):
        assert len(ours) == len(theirs) and bool(len(ours)) == ('score_thr' not in test)
        torch.testing.assert_close(ours.scores, theirs.scores, atol=1e-5, rtol=0)
        # Rounding may swap two objects whose scores are close.
        same = (ours.bboxes[:, None] - theirs.bboxes).abs().sum(2) < 0.01
        assert (same & (ours.labels[:, None] == theirs.labels)).any(0).all()
