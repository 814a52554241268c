"""A checkpoint saved from another library's model, built from that library's config, predicts the same in ours."""

from dataclasses import replace
from importlib.resources import files

import numpy as np
import pytest
import torch
from mmengine import Config, DefaultScope
from mmengine.model import revert_sync_batchnorm
from mmengine.registry import MODELS

import swin_dense
from swin_dense.apis.build import build_model
from swin_dense.config.read import read_config
from swin_dense.weights import zoo
from tests.weights.helpers import DEPTHS, HEADS, WIDTH, picture, randomise, serve

STAGES = [WIDTH * 2**stage for stage in range(4)]
SWIN = dict(embed_dims=WIDTH, depths=DEPTHS, num_heads=HEADS)
# A strip, because the test pipelines enlarge it to their full length.
IMAGE = np.random.default_rng(0).integers(0, 256, (6, 90, 3), dtype=np.uint8).repeat(5, 0).repeat(5, 1)


def narrow(node, key=''):
    """A model config with thin layers, and every other setting kept."""
    if isinstance(node, dict):
        return {name: narrow(value, name) for name, value in node.items()} | (SWIN if key == 'backbone' else {})
    if isinstance(node, list | tuple):
        return type(node)(narrow(value, key) for value in node)
    if key.endswith('channels'):
        return node // 12 if node % 96 == 0 else node // 16
    return node


def ours(name):
    return {'model': narrow(read_config(name).to_dict()['model'])}


def their_config(library, path):
    return Config.fromfile(files(library) / '.mim' / 'configs' / path)


def save_reference(config, library, path, classes):
    config.model = narrow(config.to_dict()['model'])
    with DefaultScope.overwrite_default_scope(library):
        model = randomise(revert_sync_batchnorm(MODELS.build(config.model)))
    model.cfg = config
    meta = {'dataset_meta': {'classes': [f'class {index}' for index in range(classes)]}}
    torch.save({'state_dict': model.state_dict(), 'meta': meta}, path)
    return model


def mmdet_mask_rcnn():
    return their_config('mmdet', 'swin/mask-rcnn_swin-t-p4-w7_fpn_1x_coco.py')


def mmdet_cascade():
    """mmdet's Cascade, with the backbone and box heads that the official Swin config gives it."""
    config, swin = their_config('mmdet', 'cascade_rcnn/cascade-mask-rcnn_r50_fpn_1x_coco.py'), mmdet_mask_rcnn().model
    config.model.backbone, config.model.neck = swin.backbone, swin.neck
    for head in config.model.roi_head.bbox_head:
        head.update(type='ConvFCBBoxHead', num_shared_convs=4, num_shared_fcs=1, conv_out_channels=256)
        head.update(reg_class_agnostic=False, norm_cfg=dict(type='SyncBN'))
    return config


@pytest.mark.parametrize(
    ('name', 'make_config'), [('mask_rcnn_swin_t_coco', mmdet_mask_rcnn), ('cascade_swin_t_coco', mmdet_cascade)]
)
def test_mmdet(tmp_path, name, make_config):
    from mmdet.apis import inference_detector

    # Random weights score every class near 1/81.
    few = {'model.test_cfg.rcnn.score_thr': 0.0, 'model.test_cfg.rcnn.max_per_img': 20}
    config = make_config()
    config.merge_from_dict(few)
    reference = save_reference(config, 'mmdet', tmp_path / 'theirs.pth', 80)
    with DefaultScope.overwrite_default_scope('mmdet'):
        expected = inference_detector(reference, IMAGE[..., ::-1].copy()).pred_instances.numpy()

    model = swin_dense.load(tmp_path / 'theirs.pth', config=name, device='cpu', cfg_options=ours(name) | few)
    result = model(IMAGE)
    assert len(expected) == 20 and 0 < expected.masks.mean() < 1
    np.testing.assert_array_equal(result.labels, expected.labels)
    np.testing.assert_allclose(result.scores, expected.scores, atol=1e-4)
    np.testing.assert_allclose(result.boxes, expected.bboxes, atol=1e-2)
    assert (np.asarray(result.masks) != expected.masks).sum() <= 1e-3 * expected.masks.sum()


def test_mmseg_by_its_zoo_name(tmp_path, monkeypatch):
    from mmseg.apis import inference_model

    name = 'upernet_swin_t_ade20k'
    config = their_config('mmseg', 'swin/swin-tiny-patch4-window7-in1k-pre_upernet_8xb2-160k_ade20k-512x512.py')
    reference = save_reference(config, 'mmseg', tmp_path / 'theirs.pth', 150)
    with DefaultScope.overwrite_default_scope('mmseg'):
        expected = inference_model(reference, IMAGE[..., ::-1].copy()).pred_sem_seg.data[0].numpy()

    monkeypatch.setenv('SWIN_DENSE_CACHE', str(tmp_path / 'cache'))
    with serve({'/upernet.pth': (tmp_path / 'theirs.pth').read_bytes()}) as (url, _):
        monkeypatch.setitem(zoo.MODELS, f'{name}_mm', replace(zoo.MODELS[f'{name}_mm'], url=f'{url}/upernet.pth'))
        result = swin_dense.load(f'{name}_mm', device='cpu', cfg_options=ours(name))(IMAGE)
    assert len(np.unique(expected)) > 3
    assert (result.label_map != expected).mean() < 1e-3


@torch.no_grad()
@pytest.mark.parametrize('saved', [True, False])
def test_transformers(tmp_path, saved):
    transformers = pytest.importorskip('transformers')
    config = transformers.UperNetConfig(
        backbone_config=transformers.SwinConfig(
            embed_dim=WIDTH, depths=DEPTHS, num_heads=HEADS, out_indices=[1, 2, 3, 4]
        ),
        hidden_size=32,
        auxiliary_in_channels=STAGES[2],
        auxiliary_channels=16,
        num_labels=150,
    )
    reference, image = randomise(transformers.UperNetForSemanticSegmentation(config)), picture(70, 93)
    reference.save_pretrained(tmp_path)

    name = 'upernet_swin_t_ade20k'
    model = build_model(read_config(name, ours(name))).eval()
    swin_dense.load_weights(model, tmp_path if saved else reference.state_dict(), 'exact')
    logits = torch.nn.functional.interpolate(model(image, mode='tensor'), (70, 93), mode='bilinear')
    torch.testing.assert_close(logits, reference(image).logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ('name', 'reset'),
    [
        ('cascade_swin_t_coco', {'bbox_head.fc_cls', 'bbox_head.fc_reg', 'mask_head.conv_logits'}),
        ('htcpp_swin_b_coco', {'bbox_head.fc_cls', 'mask_head.conv_logits'}),
        ('atss_swin_t_coco', {'bbox_head.atss_cls'}),
        ('sparse_rcnn_swin_t_coco', {'bbox_head.fc_cls'}),
        ('upernet_swin_t_ade20k', {'decode_head.conv_seg', 'auxiliary_head.conv_seg'}),
    ],
)
def test_other_class_names_reset_the_class_layers_of_real_heads(name, reset):
    model = build_model(read_config(name, {'model.backbone.depths': (1, 1, 1, 1)}))
    stored = {'state_dict': model.state_dict(), 'meta': {'CLASSES': ['cat']}}
    report = swin_dense.load_weights(model, stored, 'finetune', classes=['dog'])
    paths = [[part for part in key.split('.') if not part.isdigit()] for key in report.reset]
    assert {'.'.join(path[-3:-1]) for path in paths} == reset
