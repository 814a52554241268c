"""Each shipped family goes from training to prediction on an accelerator, and gives what the stock heads give."""

import os

import numpy as np
import pytest

import swin_dense
from swin_dense.apis.evaluate import evaluate
from swin_dense.apis.train import train
from swin_dense.data.synthetic import make_instances
from tests.gpu import test_heads as heads
from tests.helpers import slow
from tests.pretend.device import NAME
from tests.processes import read
from tests.reduced import write_tiny_config

FAMILIES = [*heads.DETECTORS, 'sparse_rcnn_swin_t_coco', 'upernet_swin_t_ade20k']
MAIN = ['cascade_swin_t_coco', 'upernet_swin_t_ade20k']


@pytest.mark.parametrize('name', [*MAIN, *slow(*(name for name in FAMILIES if name not in MAIN))])
def test_training_resuming_testing_and_prediction(tiny, tmp_path, name):
    config, run = write_tiny_config(name, tmp_path), tmp_path / 'run'
    data = (
        tiny['seg']['data'] if 'upernet' in name else make_instances(tmp_path / 'data', train=4, val=1, size=(64, 96))
    )
    train(config, run, data=data, iters=1, device=NAME, precision='bf16')
    trained = train(config, run, data=data, iters=2, device=NAME, resume=True)
    assert read(run / 'last.pth')['training']['step'] == 2 and 'Skipped' not in (run / 'log.txt').read_text()
    scores = evaluate(config, run / 'last.pth', tmp_path / 'test', data=data, device=NAME)
    assert scores == trained
    assert (
        evaluate(config, run / 'last.pth', tmp_path / 'tta', data=data, device=NAME, tta=True).keys() == scores.keys()
    )
    image = next(data.rglob('*.jpg'))
    ours, on_cpu = (swin_dense.load(run / 'last.pth', device=device)(image) for device in (NAME, 'cpu'))
    if 'upernet' in name:
        assert (ours.label_map != on_cpu.label_map).mean() < 1e-3
    else:
        np.testing.assert_allclose(ours.scores, on_cpu.scores, atol=1e-4)


@pytest.mark.parametrize('name', [*heads.DETECTORS, 'upernet_swin_t_ade20k'])
def test_losses_and_gradients_equal_the_stock_heads(name):
    heads.test_losses_gradients_and_statistics(NAME, name, (3, 0))


@pytest.mark.parametrize('name', heads.DETECTORS)
def test_detections_equal_the_stock_heads(name):
    heads.test_detections(NAME, name)


def test_label_maps_equal_the_stock_heads():
    heads.test_label_maps(NAME)


@pytest.mark.skipif(not os.environ.get('SWIN_DENSE_LEARNING'), reason='long; set SWIN_DENSE_LEARNING=1')
def test_the_lite_detector_learns_the_shapes_as_on_a_cpu(tmp_path):
    options = dict(
        data=make_instances(tmp_path / 'data', train=200, val=30, size=(128, 160)), iters=200, image_size=160
    )
    ours, on_cpu = (
        train('cascade_swin_t_lite', tmp_path / device, device=device, **options) for device in (NAME, 'cpu')
    )
    for name in ('bbox_mAP', 'segm_mAP'):
        assert ours[name] > max(on_cpu[name] - 0.08, 0.4), (ours, on_cpu)
