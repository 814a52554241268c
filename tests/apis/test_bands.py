"""Images of other bands and depths, from training to the exported file."""

import shutil

import cv2
import mmcv
import numpy as np
import pytest
import tifffile
import torch
from mmengine.config import Config
from mmengine.dataset import Compose
from PIL import Image

import swin_dense
from swin_dense.apis.evaluate import evaluate
from swin_dense.apis.export import export
from swin_dense.apis.tiling import predict_tiled
from swin_dense.apis.train import train
from swin_dense.cli.main import main
from swin_dense.compat.many_bands import repair_mmcv_geometry
from swin_dense.config.bands import fit_bands
from swin_dense.config.read import read_config
from swin_dense.config.tree import sections
from swin_dense.data.discover import read_folder
from swin_dense.data.images import read_image
from swin_dense.errors import UserError
from swin_dense.inference.export.sessions import open_session
from tests.scenes import write_scenes

SIZE = (64, 96)
QUICK = {'optim_wrapper.optimizer.lr': 0.002, 'train_cfg.val_interval': 300}


@pytest.fixture(scope='module')
def scenes(tmp_path_factory):
    return write_scenes(tmp_path_factory.mktemp('scenes'), train=24, val=6, size=SIZE)


@pytest.fixture(scope='module')
def run(tiny, scenes, tmp_path_factory):
    folder = tmp_path_factory.mktemp('run')
    return folder, train(tiny['seg']['config'], folder, data=scenes, iters=100, device='cpu', cfg_options=QUICK)


def test_the_last_bands_value_is_learnt(run):
    assert run[1]['mIoU'] > 50  # Guessing gives 14.


def test_testing_with_another_config_reads_as_training_did(tiny, scenes, run, tmp_path):
    options = dict(data=scenes, show_dir=tmp_path / 'shown', device='cpu')
    assert evaluate(tiny['seg']['config'], run[0] / 'last.pth', tmp_path, **options) == run[1]
    assert len(list(tmp_path.glob('shown/*.jpg'))) == 6


def test_files_arrays_tiles_and_the_export_agree(scenes, run, tmp_path):
    export(run[0] / 'last.pth', tmp_path / 'model.onnx')
    model, exported = swin_dense.load(run[0] / 'last.pth', device='cpu'), swin_dense.load(tmp_path / 'model.onnx')
    path = scenes / 'images/val/val0.tif'
    values, labels = tifffile.imread(path), model(path).label_map
    assert len(np.unique(labels)) > 1 and exported.description.swin_dense_format == 2
    assert np.array_equal(model(values).label_map, labels)
    assert (exported(path).label_map == labels).mean() > 0.999
    tiled = predict_tiled(model, path, 64)
    assert np.array_equal(tiled.label_map[:, :40], model(values[:, :64]).label_map[:, :40])
    assert tiled.draw().shape == (*SIZE, 3)
    for either in (model, exported):
        with pytest.raises(UserError, match='holds 4 bands of uint16, but the model takes 5'):
            either(values[..., :4])


def test_resuming_and_fine_tuning_keep_the_scaling(tiny, run, tmp_path):
    other = write_scenes(tmp_path / 'other', seed=1, train=24, val=2, size=SIZE)
    shutil.copytree(run[0], tmp_path / 'resumed')
    options = dict(data=other, device='cpu', cfg_options=QUICK)
    train(tiny['seg']['config'], tmp_path / 'resumed', resume=True, iters=101, **options)
    train(tiny['seg']['config'], tmp_path / 'tuned', load_from=str(run[0] / 'last.pth'), iters=1, **options)
    train(tiny['seg']['config'], tmp_path / 'fresh', iters=1, **options)
    first, resumed, tuned, fresh = (
        Config.fromfile(folder / 'config.py').test_dataloader.dataset.pipeline[0].scaling
        for folder in (run[0], tmp_path / 'resumed', tmp_path / 'tuned', tmp_path / 'fresh')
    )
    assert first == resumed == tuned != fresh


@pytest.mark.parametrize('bands', [1, 12])
def test_a_detector_takes_other_bands(tiny, tmp_path, bands):
    data = shutil.copytree(tiny['det']['data'], tmp_path / 'data')
    for path in data.rglob('*.jpg'):
        values = read_image(path)[..., np.arange(bands) % 3].astype(np.float32) / 300
        tifffile.imwrite(path, values.squeeze(), photometric='minisblack')
    train(tiny['det']['config'], tmp_path / 'run', data=data, iters=1, device='cpu')
    evaluate(tiny['det']['config'], tmp_path / 'run/last.pth', tmp_path / 'test', data=data, tta=True, device='cpu')
    model = swin_dense.load(tmp_path / 'run/last.pth', device='cpu')
    assert model.network.backbone.patch_embed.proj.in_channels == max(bands, 3)
    assert model(path).draw().shape == (*SIZE, 3)


def test_colour_transforms_are_left_out_of_a_shipped_config_and_refused_in_the_users(scenes):
    shipped, own = read_config('upernet_swin_t_ade20k'), read_config('upernet_swin_t_ade20k')
    fit_bands(shipped, read_folder(scenes), None)
    assert 'PhotoMetricDistortion' not in [step.get('type') for step in sections(shipped.train_dataloader)]
    own.experiment_name = 'mine'
    with pytest.raises(UserError, match='PhotoMetricDistortion in train_dataloader'):
        fit_bands(own, read_folder(scenes), None)


def test_a_padding_colour_serves_all_bands(scenes):
    config = read_config('upernet_swin_t_lite')
    steps = config.test_dataloader.dataset.pipeline
    steps[1] = dict(type='Pad', size=(128, 128), pad_val=dict(img=(114, 114, 114)))
    fit_bands(config, read_folder(scenes), None)
    image = Compose(steps[:2])({'img_path': scenes / 'images/val/val0.tif'})['img']
    assert image[-1, -1].tolist() == [114] * 5


@pytest.mark.parametrize('bands', [2, 5, 130])
def test_mmcvs_geometry_treats_every_band_as_it_treats_one(bands):
    repair_mmcv_geometry()
    image = np.random.default_rng(0).random((20, 30, bands), np.float32)
    for transform in (
        lambda x: mmcv.imresize(x, (13, 11), interpolation='area'),
        lambda x: mmcv.impad(x, shape=(32, 32), pad_val=114),
        lambda x: mmcv.imrotate(x, 90, border_value=7),
    ):
        expected = np.dstack([transform(band.copy()) for band in image.transpose(2, 0, 1)])
        assert np.allclose(transform(image), expected, atol=1e-4)


def test_check_data_draws_the_bands_and_names_an_odd_image(scenes, tmp_path, capsys):
    assert main(['check-data', str(scenes), '--sheet', str(tmp_path / 'sheet.jpg')]) == 0
    assert '5 bands of uint16' in capsys.readouterr().out and (tmp_path / 'sheet.jpg').exists()
    data = shutil.copytree(scenes, tmp_path / 'data')
    Image.new('RGB', SIZE[::-1]).save(data / 'images/train/train3.tif')
    assert main(['check-data', str(data), '--sheet', str(tmp_path / 'sheet.jpg')]) == 1
    assert 'train3.tif' in capsys.readouterr().out


def test_only_format_1_takes_any_image_for_rgb(trained, scenes, tmp_path):
    content = torch.load(trained['seg'] / 'best.pth')
    content['meta']['format_version'] = 1
    torch.save(content, tmp_path / 'old.pth')
    values = tifffile.imread(scenes / 'images/val/val0.tif')[..., :4]
    tifffile.imwrite(path := tmp_path / 'a.tif', values, photometric='rgb', extrasamples=['unspecified'])
    assert np.array_equal(swin_dense.load(tmp_path / 'old.pth', device='cpu')(path).image, read_image(path))
    model = swin_dense.load(trained['seg'] / 'best.pth', device='cpu')
    with pytest.raises(UserError, match=r'a\.tif: holds 4 bands'):
        model(path)
    assert model(np.zeros((1, 1200, 3), np.uint8)).label_map.shape == (1, 1200)


def test_the_export_of_a_bgr_pipeline_takes_rgb(trained, tmp_path):
    options = {'test_dataloader.dataset.pipeline.0.channel_order': 'bgr', 'model.data_preprocessor.bgr_to_rgb': False}
    export(trained['seg'] / 'best.pth', tmp_path / 'a.onnx', cfg_options=options, backbone=True)
    image = cv2.resize(np.random.default_rng(0).integers(0, 256, (4, 4, 3), np.uint8), (64, 64))
    network = swin_dense.load(trained['seg'] / 'best.pth', device='cpu').network
    bgr = network.data_preprocessor({'inputs': [torch.from_numpy(image).permute(2, 0, 1).flip(0)]})['inputs']
    expected = network.backbone(bgr)[0].detach()
    assert np.allclose(open_session(tmp_path / 'a.onnx')(images=image[None])['stage0'], expected, atol=1e-3)
