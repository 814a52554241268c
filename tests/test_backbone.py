import json
import random
import subprocess
import sys

import pytest
import torch
from mmdet.models import SwinTransformer as StockSwin
from mmengine import ConfigDict
from mmengine.logging import HistoryBuffer
from mmengine.registry import MODELS, DefaultScope
from mmengine.runner import CheckpointLoader, load_checkpoint

from swin_dense import UserError, load_weights
from swin_dense.backbone import SwinDense
from swin_dense.compat.opencv import explain_missing_libraries
from swin_dense.data.images import read_image
from swin_dense.weights.layouts import backbone_of, to_official
from tests.helpers import assert_near, gradients, randomise, slow

SMALL = dict(embed_dims=16, depths=(2, 2, 2, 2), num_heads=(1, 2, 4, 8), drop_path_rate=0)


def assert_matches(ours, stock, images):
    images.requires_grad_()
    results = []
    for model in (ours, stock):
        outputs = model(images)
        names, parameters = zip(*model.named_parameters(), strict=True)
        of_images, *of_weights = gradients(outputs, [images, *parameters])
        by_name = backbone_of(to_official(dict(zip(names, of_weights, strict=True)))[1])
        results.append(dict(enumerate([*outputs, of_images])) | by_name)
    assert results[0].keys() == results[1].keys()
    for key, expected in results[1].items():
        assert_near(results[0][key], expected)


@pytest.mark.parametrize('seed', range(6))
def test_matches_mmdet_in_outputs_and_gradients(seed):
    choose = random.Random(seed)
    arguments = SMALL | dict(window_size=choose.choice([3, 7, 12]), in_channels=choose.randint(1, 5))
    ours, stock = SwinDense(**arguments), randomise(StockSwin(**arguments), seed)
    load_weights(ours, stock.state_dict(), 'exact')
    torch.manual_seed(seed)
    assert_matches(
        ours, stock, torch.randn(2, arguments['in_channels'], choose.randint(1, 150), choose.randint(1, 150))
    )


def test_matches_mmdet_with_imagenet_weights_on_a_photograph(shared, tmp_path):
    from swin_dense.weights.read import read_checkpoint

    try:
        weights = read_checkpoint('hf://timm/swin_tiny_patch4_window7_224.ms_in1k').state_dict
    except UserError as error:
        pytest.skip(f'the weights cannot be fetched: {error}')
    # mmdet converts the official layout itself. timm's differs only in where it files each patch merging.
    official = {}
    for key, value in weights.items():
        stage = key.split('.')[1]
        official[key.replace(stage, str(int(stage) - 1), 1) if 'downsample' in key else key] = value
    torch.save({'model': official}, tmp_path / 'official.pth')
    start = dict(type='Pretrained', checkpoint=str(tmp_path / 'official.pth'))
    ours = SwinDense(pretrained='imagenet', drop_path_rate=0)
    stock = StockSwin(convert_weights=True, init_cfg=ConfigDict(start), drop_path_rate=0)
    ours.init_weights()
    stock.init_weights()
    photograph = read_image(sorted((shared / 'data/pennfudan/val2017').iterdir())[0])
    assert_matches(ours, stock, (torch.tensor(photograph).permute(2, 0, 1)[None] - 115.0) / 58)


@pytest.mark.parametrize('scope', ['mmdet', 'mmseg'])
def test_builds_in_both_scopes_and_reads_nothing_until_asked(scope):
    with DefaultScope.overwrite_default_scope(scope):
        model = MODELS.build(dict(type='SwinDense', pretrained='no/such/file.pth', **SMALL))
    assert type(model) is SwinDense
    with pytest.raises(UserError, match='no/such/file'):
        model.init_weights()


def test_arguments_that_would_change_the_arithmetic_are_not_ignored():
    with pytest.raises(UserError, match='qk_scale'):
        SwinDense(qk_scale=0.5, **SMALL)


def test_mmengines_loader_converts_or_fails(tmp_path):
    stock, ours = (torch.nn.ModuleDict({'backbone': kind(**SMALL)}) for kind in (StockSwin, SwinDense))
    weights, path = randomise(stock).state_dict(), str(tmp_path / 'stock.pth')
    torch.save({'state_dict': weights}, path)
    load_checkpoint(ours, path)
    images = torch.randn(1, 3, 40, 50)
    assert_near(ours.backbone(images)[-1], stock.backbone(images)[-1])
    del weights['backbone.stages.1.blocks.0.ffn.layers.1.weight']
    torch.save({'state_dict': weights}, path)
    with pytest.raises(UserError, match=r'layers\.1\.blocks\.0\.mlp\.fc2'):
        load_checkpoint(ours, path)


def test_mmengine_reads_its_log_buffers_but_no_other_attribute(tmp_path):
    class Planted:
        def __reduce__(self):
            return getattr, (HistoryBuffer, '__init__')

    torch.save({'log': HistoryBuffer([2.0, 4.0], [1, 1])}, tmp_path / 'log.pth')
    with pytest.raises(Exception, match='HistoryBuffer'):  # Once this passes, the repair can go.
        torch.load(tmp_path / 'log.pth', weights_only=True)
    assert CheckpointLoader.load_checkpoint(str(tmp_path / 'log.pth'))['log'].mean() == 3
    torch.save({'log': Planted()}, tmp_path / 'planted.pth')
    with pytest.raises(ValueError, match='Refused'):
        CheckpointLoader.load_checkpoint(str(tmp_path / 'planted.pth'))


def test_a_missing_system_library_names_its_package():
    with pytest.raises(UserError, match='libgl1'), explain_missing_libraries():
        raise ImportError('libGL.so.1: cannot open shared object file: No such file or directory')


STOCK_RUN = """
import importlib, json, pathlib, sys
library, first, shipped, overrides, folder, image = json.loads(sys.argv[1])
importlib.import_module(first)
from mmengine import Config
from mmengine.runner import Runner
base = pathlib.Path(importlib.import_module(library).__file__).parent / '.mim/configs' / shipped
pathlib.Path(folder, 'mine.py').write_text(
    f"_base_ = {str(base)!r}\\ncustom_imports = dict(imports=['swin_dense.backbone'])\\n"
    "model = dict(backbone=dict(type='SwinDense'))"
)
config = Config.fromfile(f'{folder}/mine.py')
config.merge_from_dict(overrides | dict(work_dir=folder, log_level='ERROR', val_cfg=None))
config.val_dataloader = config.val_evaluator = config.param_scheduler = None
config.train_dataloader.update(num_workers=0, persistent_workers=False, batch_size=2)
config.train_cfg = dict(by_epoch=False, max_iters=1)
for step in [*config.train_dataloader.dataset.pipeline, *config.test_dataloader.dataset.pipeline]:
    step.update({key: (128, 128) for key in ('scale', 'crop_size') if key in step})
if library == 'mmseg':
    config.model.data_preprocessor.size = (128, 128)
config.default_hooks.checkpoint.update(by_epoch=False, interval=1)
config.log_processor.by_epoch = False
assert type(Runner.from_cfg(config).train().backbone).__name__ == 'SwinDense'
apis = importlib.import_module(f'{library}.apis')
if library == 'mmdet':
    result = apis.inference_detector(apis.init_detector(config, f'{folder}/iter_1.pth', device='cpu'), image)
    print(tuple(result.pred_instances.masks.shape[1:]))
else:
    result = apis.inference_model(apis.init_model(config, f'{folder}/iter_1.pth', device='cpu'), image)
    print(tuple(result.pred_sem_seg.shape))
"""


@pytest.mark.parametrize('first', ['{library}.apis', *slow('swin_dense.backbone')])
@pytest.mark.parametrize('library', ['mmdet', 'mmseg'])
def test_in_the_libraries_own_configs_under_their_runner_and_apis(tiny, tmp_path, library, first):
    widths, data = [16, 32, 64, 128], tiny[library[2:]]['data']
    torch.save(SwinDense(**SMALL).state_dict(), tmp_path / 'start.pth')
    overrides = {f'model.backbone.{key}': value for key, value in SMALL.items()}
    overrides |= {'model.backbone.init_cfg.checkpoint': str(tmp_path / 'start.pth')}
    overrides |= {'train_dataloader.dataset.data_root': str(data)}
    if library == 'mmdet':
        shipped = 'swin/mask-rcnn_swin-t-p4-w7_fpn_1x_coco.py'
        overrides |= {'model.neck.in_channels': widths, 'model.test_cfg.rpn.max_per_img': 20}
        overrides |= {'train_dataloader.dataset.metainfo.classes': ['disc', 'square', 'star']}
    else:
        shipped = 'swin/swin-tiny-patch4-window7-in1k-pre_upernet_8xb2-160k_ade20k-512x512.py'
        overrides |= {'model.decode_head.in_channels': widths, 'model.decode_head.channels': 16}
        overrides |= {'model.auxiliary_head.in_channels': 64}
    job = [library, first.format(library=library), shipped, overrides, str(tmp_path), str(next(data.rglob('*.jpg')))]
    run = subprocess.run(
        [sys.executable, '-c', STOCK_RUN, json.dumps(job)], capture_output=True, text=True, cwd=tmp_path
    )
    assert run.returncode == 0, run.stderr[-3000:]
    assert 'Loaded 1' in run.stdout
    assert run.stdout.splitlines()[-1] == '(64, 96)'
