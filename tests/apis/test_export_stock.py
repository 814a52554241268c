"""A trained model is written back for plain mmdet and mmseg."""

import subprocess
import sys

import numpy as np
import pytest
import torch

import swin_dense
from swin_dense.apis.build import build_model
from swin_dense.apis.export import export
from swin_dense.config.write import write_config
from tests.helpers import randomise
from tests.reduced import reduced_config
from tests.twins import steady

NAMES = ['a "quoted" {{ fileDirname }} name', "it's", 'ü']
# `mmcv._ext` stands in for compiled mmcv here, and needs the package. Nothing that registers a class may be imported.
PLAIN_RUN = """
import sys, numpy as np, torch
sys.modules.update(dict.fromkeys(f'swin_dense.{name}' for name in ('backbone', 'det', 'seg', 'fast', 'engine')))
from mmdet.apis import inference_detector, init_detector
from mmseg.apis import inference_model, init_model
detector = init_detector('det.py', 'det.pth', device='cpu')
found = inference_detector(detector, 'image.png').pred_instances
labels = inference_model(init_model('seg.py', 'seg.pth', device='cpu'), 'image.png').pred_sem_seg.data[0]
np.savez('plain', boxes=found.bboxes, masks=found.masks, labels=labels, names=detector.dataset_meta['classes'])
"""


def save(name, folder, **backbone):
    config = reduced_config(name)
    config.model.backbone.update(backbone)
    config.test_dataloader.dataset.pipeline[1].scale = (128, 96)
    torch.manual_seed(0)
    model = (randomise if 'upernet' in name else steady)(build_model(config)).eval()
    if 'upernet' in name:  # Centre the logits, or one class would win everywhere.
        model.decode_head.conv_seg.bias.data -= model(torch.randn(1, 3, 96, 128)).mean((0, 2, 3))
    torch.save({'state_dict': model.state_dict(), 'meta': {'dataset_meta': {'classes': NAMES}}}, folder / 'ours.pth')
    write_config(config, folder / 'ours.py')
    return dict(checkpoint=folder / 'ours.pth', config=folder / 'ours.py')


def test_their_own_apis_predict_the_same(tmp_path):
    from PIL import Image

    pixels = np.random.default_rng(0).integers(256, size=(9, 12, 3), dtype=np.uint8).repeat(10, 0).repeat(10, 1)
    Image.fromarray(pixels).save(tmp_path / 'image.png')
    ours = {}
    for task, name in (('det', 'cascade_swin_t_coco'), ('seg', 'upernet_swin_t_ade20k')):
        source = save(name, tmp_path)
        export(out=tmp_path / f'{task}.pth', **source)
        ours[task] = swin_dense.load(**source)(tmp_path / 'image.png')
    run = subprocess.run([sys.executable, '-c', PLAIN_RUN], cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert 'do not match' not in run.stdout

    plain = np.load(tmp_path / 'plain.npz')
    assert list(plain['names']) == NAMES
    assert len(plain['boxes']) and len(np.unique(plain['labels'])) > 1
    np.testing.assert_allclose(ours['det'].boxes, plain['boxes'], atol=0.01)
    assert (ours['det'].masks != plain['masks']).sum() <= 1e-3 * plain['masks'].sum() > 0
    assert (ours['seg'].label_map != plain['labels']).sum() <= 2


@pytest.mark.parametrize(
    ('name', 'backbone', 'named'),
    [
        ('htcpp_swin_b_coco', {}, 'GlobalAttention'),
        ('upernet_swin_t_no_shift_ade20k', {}, 'SwinAblation'),
        ('upernet_swin_t_ade20k', dict(use_abs_pos_embed=True), 'absolute position'),
    ],
)
def test_parts_that_they_lack_are_refused(tmp_path, name, backbone, named):
    with pytest.raises(swin_dense.UserError, match=named):
        export(out=tmp_path / 'out.pth', **save(name, tmp_path, **backbone))
    assert not list(tmp_path.glob('out*'))


def test_only_its_own_files_are_replaced(tmp_path):
    source = save('upernet_swin_t_ade20k', tmp_path)
    for _ in range(2):
        export(out=tmp_path / 'out.pth', **source)
    (tmp_path / 'train.py').write_text('mine')
    for name in ('ours.pth', 'train.pth'):
        with pytest.raises(swin_dense.UserError, match='not from swin_dense'):
            export(out=tmp_path / name, **source)
    assert (tmp_path / 'train.py').read_text() == 'mine'
    write_config(reduced_config('upernet_swin_t_ade20k'), tmp_path / 'run.py')
    with pytest.raises(swin_dense.UserError, match='not from this export'):
        export(out=tmp_path / 'run.pth', **source)
