"""Training with no config, and the options that change any config."""
# ruff: noqa: E501

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from swin_dense import UserError, load
from swin_dense.apis.build import build_dataset, build_model
from swin_dense.apis.evaluate import evaluate
from swin_dense.apis.export import export
from swin_dense.apis.tiling import predict_tiled
from swin_dense.apis.train import train
from swin_dense.cli.main import main
from swin_dense.config.auto import Hardware, choose_recipe
from swin_dense.config.data import use_folder
from swin_dense.config.read import read_config
from swin_dense.config.recipe import Recipe, recipe_config
from swin_dense.config.size import set_image_size
from swin_dense.data.discover import read_folder
from swin_dense.data.spec import DatasetSpec, Instance, Sample
from swin_dense.data.statistics import finest_detail
from swin_dense.data.synthetic import make_instances, make_semantic
from swin_dense.engine.dataset import DecodedFiles
from tests.processes import assert_identical, read


@pytest.fixture
def photo(tiny):
    return next(tiny['det']['data'].rglob('*.jpg'))


def objects(path, width, height, side, count=3, images=50):
    found = [Instance(0, (0, 0, side, side), side**2)] * count
    samples = [Sample(number, path, width, height, found) for number in range(images)]
    return DatasetSpec(Path(), 'boxes', ['thing'], {'train': samples, 'val': samples})


@pytest.mark.parametrize('seed', range(20))
@pytest.mark.parametrize('free', [None, 4 * 2**30, 80 * 2**30])
def test_objects_never_vanish_and_the_input_stays_affordable(photo, seed, free):
    rng = np.random.default_rng(seed)
    width, height = (2 ** rng.uniform(7, 12.5) * rng.uniform(0.7, 1.4, 2)).astype(int).tolist()
    side, count = float(np.exp(rng.uniform(np.log(6), np.log(min(width, height))))), int(rng.integers(1, 400))
    recipe, reasons = choose_recipe(objects(photo, width, height, side, count), Hardware(free, 8))
    factor = recipe.scale[1] / min(width, height) if recipe.scale else 1
    assert side * factor >= 0.98 * min(side, 16)
    assert (recipe.crop**2 if recipe.crop else width * height * factor**2) <= 2.05 * (896 if free else 300) ** 2
    assert bool(recipe.tile) == (recipe.scale is None) and (recipe.max_detections or 100) >= 1.5 * count
    assert not free or 4 * min(recipe.anchors or [8]) <= 1.35 * max(side * factor, 6)
    assert {'Model', 'Size', 'Batch', 'Length'} <= reasons.keys()


def test_a_rare_class_of_small_objects_is_not_shrunk_away(photo):
    spec = objects(photo, 1200, 900, 300, count=20)
    large = choose_recipe(spec, Hardware())[0].scale[1]
    spec.splits['train'][0].instances.append(Instance(1, (0, 0, 24, 24), 24**2))  # The images share this list.
    assert (large, choose_recipe(spec, Hardware())[0].scale[1]) == (256, 600)


def test_only_photographs_freeze_the_first_stages(photo, tmp_path):
    Image.fromarray(np.arange(6000, dtype=np.uint16).reshape(60, 100)).save(deep := tmp_path / 'deep.png')
    assert [choose_recipe(objects(path, 100, 60, 20), Hardware())[0].frozen_stages for path in (photo, deep)] == [2, -1]


def test_a_gpu_gets_the_full_model_and_a_batch_that_fits(photo):
    small, large = (choose_recipe(objects(photo, 1280, 960, 100), Hardware(size * 2**30, 8))[0] for size in (4, 80))
    assert (small.batch_size, small.with_cp, large.batch_size, large.with_cp) == (2, True, 8, False)
    assert recipe_config(large).load_from == 'cascade_swin_t_coco'


@pytest.mark.parametrize('name', ['cascade_swin_t_coco', 'upernet_swin_t_ade20k'])
def test_a_recipe_for_a_gpu_fits_the_weights_that_it_starts_from(name):
    import torch

    with torch.device('meta'):
        chosen = build_model(recipe_config(Recipe(name, start=name, crop=512, anchors=[3] * ('coco' in name))))
        published = build_model(read_config(name))
    assert {k: v.shape for k, v in chosen.state_dict().items()} == {
        k: v.shape for k, v in published.state_dict().items()
    }


@pytest.mark.parametrize('width', [3, 8, 20])
def test_the_width_of_a_thin_class_is_measured(tmp_path, width):
    mask = np.zeros((300, 400), np.uint8)
    mask[100 : 100 + width] = 1
    for split in ('train', 'val'):
        for kind, picture in (('images', mask + len(split)), ('masks', mask)):
            (tmp_path / kind / split).mkdir(parents=True)
            Image.fromarray(picture).save(tmp_path / kind / split / f'{split}.png')
    (tmp_path / 'classes.txt').write_text('road\ncrack\n')
    assert 400 * finest_detail(read_folder(tmp_path)) == pytest.approx(width)


@pytest.mark.parametrize(('task', 'head'), [('det', 'neck'), ('seg', 'decode_head')])
def test_a_run_without_a_config_is_repeated_by_its_config_and_resumes(tiny, tmp_path, monkeypatch, task, head):
    monkeypatch.chdir(tmp_path)
    narrow = [
        'backbone.embed_dims=24',
        'backbone.depths=2,2,2,2',
        'backbone.pretrained=None',
        f'{head}.in_channels=24,48,96,192',
    ]
    options = ['--lr', '0.0002', '--device', 'cpu', '--cfg-options', *(f'model.{item}' for item in narrow)]
    assert main(['train', '--data', str(tiny[task]['data']), '--iters', '1', *options]) == 0
    run = Path('work_dirs', task)
    assert 'Size: ' in (run / 'log.txt').read_text()
    assert read_config(run / 'config.py').optim_wrapper.optimizer.lr == 0.0002
    train(run / 'config.py', 'again', device='cpu')
    assert_identical(run / 'last.pth', 'again/last.pth')
    assert main(['train', '--work-dir', str(run), '--resume', '--iters', '2', *options]) == 0
    assert read(run / 'last.pth')['training']['step'] == 2
    start = ['--data', str(tiny[task]['data']), '--load-from', str(run / 'best.pth'), '--work-dir', 'more']
    assert main(['train', *start, '--iters', '1', '--image-size', '64', *options[2:]]) == 0
    assert read_config('more/config.py').optim_wrapper.optimizer.lr == 5e-5
    train('more/config.py', 'more', resume=True, iters=2, device='cpu')


@pytest.mark.parametrize('task', ['det', 'seg'])
def test_a_model_that_was_trained_for_tiles_uses_them_everywhere(tiny, tmp_path, task):
    crop = dict(type='ClassCrop' if task == 'seg' else 'ObjectCrop', crop_size=(48, 48))
    steps = read_config(tiny[task]['config']).train_dataloader.dataset.pipeline
    options = {'tile': 64, 'train_dataloader.dataset.pipeline': [*steps[:2], crop, steps[-1]]}
    metrics = train(work_dir=tmp_path, iters=2, cfg_options=options, **tiny[task])
    tiled, whole = (
        evaluate(checkpoint=tmp_path / 'last.pth', work_dir=tmp_path / 'test', cfg_options=options, **tiny[task])
        for options in ({}, {'tile': 0})
    )
    assert metrics == tiled and (task == 'det' or tiled != whole)

    path, plain = next(tiny[task]['data'].rglob('*.jpg')), load(tmp_path / 'last.pth', cfg_options={'tile': 0})
    expected, name = predict_tiled(plain, path, 64), 'label_map' if task == 'seg' else 'boxes'
    assert not np.array_equal(getattr(expected, name), getattr(plain(path), name))
    np.testing.assert_array_equal(getattr(load(tmp_path / 'last.pth')(path), name), getattr(expected, name))
    if task == 'seg':  # One is enough, since an export takes seconds.
        export(tmp_path / 'last.pth', tmp_path / 'model.onnx', say=len)
        assert load(tmp_path / 'model.onnx').tile == 64
    assert json.loads((tmp_path / 'metrics.json').read_text()) == metrics


@pytest.mark.parametrize(
    ('name', 'size', 'expected'),
    [
        ('cascade_swin_t_lite', 896, {'train_dataloader.dataset.pipeline.2.scale': (896, 640), 'test_dataloader.dataset.pipeline.1.scale': (1076, 768)}),
        ('upernet_swin_t_ade20k', 256, {'model.data_preprocessor.size': (256, 256), 'val_dataloader.dataset.pipeline.1.scale': (1024, 256)}),
        ('mmdet::yolox/yolox_s_8xb8-300e_coco.py', 320, {'train_dataloader.dataset.pipeline.1.border': (-160, -160), 'model.data_preprocessor.batch_augments.0.random_size_range': (256, 384)}),
    ],
)  # fmt: skip
def test_the_image_size_moves_every_size_in_proportion(name, size, expected):
    config = read_config(name)
    for _ in range(2):
        set_image_size(config, size)
        for key, value in expected.items():
            found = config
            for part in key.split('.'):
                found = found[int(part) if part.isdigit() else part]
            assert found == value


def test_a_config_in_which_the_objects_vanish_is_warned_of(tiny, trained, tmp_path):
    train(
        work_dir=tmp_path,
        iters=1,
        image_size=32,
        cfg_options={'test_dataloader.dataset.pipeline.1.scale': (60, 40)},
        **tiny['det'],
    )
    assert 'Raise --image-size' in (tmp_path / 'log.txt').read_text()
    assert 'Raise --image-size' not in (trained['det'] / 'log.txt').read_text()


def test_without_a_config_the_data_must_be_named():
    with pytest.raises(UserError, match='--data'):
        train()


@pytest.mark.parametrize(('task', 'megabytes'), [('det', 3), ('seg', 3), ('seg', 900)])
def test_images_that_stay_decoded_give_the_same_samples(tmp_path, task, megabytes):
    folder = (make_instances if task == 'det' else make_semantic)(tmp_path, train=3, val=1, size=(700, 900))
    spec, samples = read_folder(folder), []
    recipe = choose_recipe(spec, Hardware())[0]
    assert recipe.cache_mb
    for cache_mb in (0, megabytes):
        config = recipe_config(replace(recipe, cache_mb=cache_mb))
        use_folder(config, folder, {}, ('train',), {})
        dataset = build_dataset(config, 'train', spec)
        np.random.seed(0)
        items = [dataset[index % 3] for index in range(7)]
        labels = [x.gt_instances.bboxes.tensor if task == 'det' else x.gt_sem_seg.data for x in (item['data_samples'] for item in items)]  # fmt: skip
        samples.append([*(item['inputs'] for item in items), *labels])
    assert all(map(np.array_equal, *samples))
    assert len(dataset.pipeline.transforms[0].files.kept) == (1 if megabytes == 3 else 3)


def test_a_transform_cannot_spoil_a_kept_image():
    files = DecodedFiles(1)
    for _ in range(3):
        image = files.read('a.png', lambda _: np.ones(4))
        assert image.all()
        image[:] = 0
