"""A quick sample of `tools/sweep.py`, and what stops a stock config from training."""

import runpy
import sys
from pathlib import Path

import pytest

from swin_dense import UserError
from swin_dense.apis.train import train
from swin_dense.config.read import read_config


@pytest.fixture(scope='module')
def sweep(tmp_path_factory):
    tool = runpy.run_path(str(Path(__file__).parents[1] / 'tools' / 'sweep.py'))
    tool['make_data'](data := tmp_path_factory.mktemp('sweep'))
    return tool | {'data': data}


@pytest.mark.parametrize(
    ('config', 'kind'),
    [
        ('mmdet::rtmdet/rtmdet-ins_tiny_8xb32-300e_coco.py', 'instances'),  # Mosaic, EMA, masks from a box head
        ('mmdet::ssd/ssdlite_mobilenetv2-scratch_8xb24-600e_coco.py', 'boxes'),
        ('mmseg::cgnet/cgnet_fcn_4xb4-60k_cityscapes-680x680.py', 'semantic'),  # class weights
    ],
)
def test_trains_scores_and_predicts(sweep, tmp_path, config, kind):
    assert sweep['try_config'](config, sweep['data'], tmp_path) == kind


def test_a_family_with_a_swin_config_is_tried_with_it(sweep):
    families = sweep['families']()
    assert len(families) > 150 and 'mmdet/bytetrack' not in families
    assert all('swin' in families[name] for name in ('mmdet/dino', 'mmdet/rtmdet', 'mmseg/knet'))


def test_a_batch_of_one_is_explained_for_any_head(sweep, tmp_path):
    name = 'mmseg::fastscnn/fast_scnn_8xb4-160k_cityscapes-512x1024.py'
    options = dict(sweep['cheap_options'](read_config(name).to_dict(), 8))
    with pytest.raises(UserError, match='cannot train on one image at a time'):
        train(name, tmp_path, data=sweep['data'] / 'mmseg', iters=1, batch_size=1, cfg_options=options, device='cpu')


def test_a_missing_package_is_named(sweep, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, 'albumentations', None)
    monkeypatch.setattr('mmdet.datasets.transforms.transforms.Compose', None)
    with pytest.raises(UserError, match='pip install albumentations'):
        train(sweep['families']()['mmdet/albu_example'], tmp_path, data=sweep['data'] / 'mmdet', iters=1, device='cpu')
