"""Exported files against the PyTorch models that they came from."""

import json
import re
import subprocess
import sys
from functools import cache
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from PIL import Image

import swin_dense
from swin_dense.apis.build import build_model
from swin_dense.apis.export import export
from swin_dense.cli.main import main
from swin_dense.config.task import task_of
from swin_dense.det import export as det_export
from swin_dense.errors import UserError
from swin_dense.inference.export.operators import AdaptivePool
from swin_dense.inference.export.runtime import Session
from swin_dense.inference.export.write import probe_images
from tests.helpers import randomise
from tests.reduced import reduced_config

CLASSES = ['cat', 'Straße "7"', 'dog']
UPERNET, MASK_RCNN, CASCADE = 'upernet_swin_t_ade20k', 'mask_rcnn_swin_t_coco', 'cascade_swin_t_coco'
HTC, BOXES = 'htcpp_swin_b_coco', 'boxes'


@pytest.fixture(scope='module')
def checkpoint(tmp_path_factory):
    @cache
    def make(name):
        config = reduced_config(CASCADE if name == BOXES else name)
        config.test_dataloader.dataset.pipeline[1].scale = (200, 120)
        if name == BOXES:
            task_of(config).fit_weights(config, {})
        model = build_model(config)
        for child in model.children():
            if not hasattr(child, 'scales'):  # ATSS's head has scalar weights
                randomise(child)
        config.pop('custom_imports')  # A stored config may not name code.
        meta = {'config': config.to_dict(), 'dataset_meta': {'classes': CLASSES, 'category_ids': [4, 7, 9]}}
        path = tmp_path_factory.mktemp(name) / 'model.pth'
        torch.save({'state_dict': model.state_dict(), 'meta': meta}, path)
        return path

    return make


@pytest.fixture(scope='module')
def exported(checkpoint):
    @cache
    def make(name):
        path, lines = checkpoint(name).with_suffix('.onnx'), []
        export(checkpoint(name), path, say=lines.append)
        path.with_suffix('.log').write_text('\n'.join(lines))
        return path

    return make


@pytest.mark.parametrize('name', [UPERNET, MASK_RCNN, CASCADE, BOXES, HTC])
def test_file_gives_the_result_of_its_checkpoint(checkpoint, exported, name):
    onnx.checker.check_model(exported(name))
    assert [entry.domain for entry in onnx.load(exported(name)).opset_import] == ['']
    assert ('plain NMS' in exported(name).with_suffix('.log').read_text()) == (name == HTC)
    ours = swin_dense.load(exported(name))
    theirs = swin_dense.load(checkpoint(name), device='cpu')
    if name == HTC:
        theirs.network.roi_head.test_cfg.nms = {'type': 'nms', 'iou_threshold': 0.5}
    assert (ours.task, ours.class_names, ours.category_ids) == (theirs.task, CLASSES, [4, 7, 9])
    images = [probe_images(1, *size)[0] for size in ((333, 251), (40, 170))]
    for actual, expected in zip(ours(images), theirs(images), strict=True):
        assert np.array_equal(actual.image, expected.image)
        if name == UPERNET:
            assert actual.label_map.dtype == expected.label_map.dtype
            assert np.mean(actual.label_map == expected.label_map) > 0.9999
            continue
        assert len(expected.labels) and np.array_equal(actual.labels, expected.labels)
        np.testing.assert_allclose(actual.boxes, expected.boxes, atol=0.02)
        np.testing.assert_allclose(actual.scores, expected.scores, atol=1e-4)
        if name == BOXES:
            assert actual.masks is None
        else:
            assert np.sum(actual.masks != expected.masks) < 0.001 * expected.masks.sum()


def test_no_detections_give_an_empty_result(exported):
    model = swin_dense.load(exported(CASCADE))
    model.description.score_threshold = 1
    result = model(np.zeros((50, 70, 3), np.uint8))
    assert (result.boxes.shape, result.masks.shape, result.labels.shape) == ((0, 4), (0, 50, 70), (0,))


def test_no_proposals_give_an_empty_result(checkpoint, tmp_path):
    export(checkpoint(MASK_RCNN), tmp_path / 'model.onnx', cfg_options={'model.test_cfg.rpn.min_bbox_size': 40})
    model = swin_dense.load(tmp_path / 'model.onnx')
    assert model(probe_images(1, 20, 200)[0]).masks.shape == (0, 20, 200)


def test_backbone_alone_of_a_model_that_is_refused(checkpoint, tmp_path, capsys):
    source, out = checkpoint('atss_swin_t_coco'), tmp_path / 'backbone.onnx'
    assert main(['export', str(source), str(out)]) == 1
    assert 'Cannot export a model with ATSS' in capsys.readouterr().err and not out.exists()
    assert main(['export', str(source), str(out), '--backbone']) == 0
    features = Session(out)(images=probe_images(4, 65, 33))
    shapes = {'stage1': (4, 16, 9, 5), 'stage2': (4, 32, 5, 3), 'stage3': (4, 64, 3, 2)}
    assert {name: maps.shape for name, maps in features.items()} == shapes
    with pytest.raises(UserError, match='is a backbone'):
        swin_dense.load(out)


@pytest.mark.parametrize(
    ('name', 'option', 'message'),
    [
        (UPERNET, {'model.test_cfg.mode': 'slide'}, 'sliding-window'),
        (UPERNET, {'test_dataloader.dataset.pipeline.1.keep_ratio': False}, 'test pipeline'),
        (MASK_RCNN, {'model.roi_head.mask_roi_extractor.roi_layer.aligned': False}, 'RoI pooling'),
    ],
)
def test_unsupported_settings_are_refused(checkpoint, tmp_path, name, option, message):
    with pytest.raises(UserError, match=message):
        export(checkpoint(name), tmp_path / 'model.onnx', cfg_options=option)


def freeze_a_size(patch):
    averages = AdaptivePool._averages
    patch.setattr(AdaptivePool, '_averages', lambda self, length: averages(self, int(length)))


def pool_wrongly(patch):
    averages = AdaptivePool._averages
    patch.setattr(AdaptivePool, '_averages', lambda self, length: averages(self, length).flip(1))


def shift_the_rois(patch):
    as_rois = det_export._as_rois
    patch.setattr(det_export, '_as_rois', lambda boxes: as_rois(boxes + 0.5))


def transpose_the_masks(patch):
    masks = det_export._Detector._masks
    patch.setattr(det_export._Detector, '_masks', lambda *arguments: masks(*arguments).transpose(1, 2))


def ignore_the_threshold(patch):
    suppress = det_export.suppress
    patch.setattr(det_export, 'suppress', lambda *arguments: suppress(*arguments[:-1], arguments[-1].clamp(max=0)))


@pytest.mark.parametrize(
    ('name', 'fault', 'message'),
    [
        (UPERNET, freeze_a_size, 'does not run'),
        (UPERNET, pool_wrongly, 'logits is off'),
        (MASK_RCNN, shift_the_rois, 'objects agree'),
        (MASK_RCNN, transpose_the_masks, 'objects agree'),
        (MASK_RCNN, ignore_the_threshold, 'none reaches'),
    ],
)
def test_a_wrong_graph_fails_and_leaves_no_file(checkpoint, tmp_path, monkeypatch, capsys, name, fault, message):
    fault(monkeypatch)
    assert main(['export', str(checkpoint(name)), str(tmp_path / 'model.onnx')]) == 1
    assert re.search(f'ONNX Runtime differs from PyTorch.*{message}', capsys.readouterr().err)
    assert not list(tmp_path.iterdir())


def test_predict_imports_no_pytorch(exported, tmp_path):
    Image.fromarray(probe_images(1, 90, 130)[0]).save(tmp_path / 'a.png')
    script = (
        'import sys; from swin_dense.cli.main import main; assert main(sys.argv[1:]) == 0; '
        "assert not {'torch', 'mmengine', 'mmdet', 'onnx'} & set(sys.modules)"
    )
    arguments = ['predict', exported(MASK_RCNN), 'a.png', '--out', 'out', '--score-threshold', '0']
    subprocess.run([sys.executable, '-c', script, *arguments], cwd=tmp_path, check=True)
    objects = json.loads((tmp_path / 'out/results.json').read_text())
    assert objects and all(item['category_id'] in (4, 7, 9) and item['segmentation'] for item in objects)


@pytest.mark.parametrize('name', [UPERNET, MASK_RCNN])
def test_the_documented_example(exported, tmp_path, monkeypatch, name):
    page = (Path(__file__).parents[2] / 'docs/export.md').read_text()
    (example,) = [code for code in re.findall(r'```python\n(.*?)```', page, re.DOTALL) if 'onnxruntime' in code]
    monkeypatch.chdir(tmp_path)
    Path('model.onnx').symlink_to(exported(name))
    Image.fromarray(probe_images(1, 150, 230)[0]).save('street.jpg')
    names, expected = {}, swin_dense.load('model.onnx')('street.jpg')
    exec(example, names)
    if name == UPERNET:
        assert np.mean(names['label_map'] == expected.label_map) > 0.9
    else:
        assert len(names['boxes'])
        np.testing.assert_allclose(names['boxes'], expected.above(0.3).boxes, atol=1e-3)


def test_mistakes_are_named(checkpoint, exported, tmp_path):
    foreign = onnx.load(exported(UPERNET))
    del foreign.metadata_props[:]
    onnx.save(foreign, tmp_path / 'foreign.onnx')
    (tmp_path / 'cut.onnx').write_bytes(exported(UPERNET).read_bytes()[:1000])
    for name, message in {'foreign': 'lacks the metadata', 'cut': 'cannot load', 'absent': 'no file'}.items():
        with pytest.raises(UserError, match=message):
            swin_dense.load(tmp_path / f'{name}.onnx')
    with pytest.raises(UserError, match='are fixed'):
        swin_dense.load(exported(UPERNET), config=UPERNET)
    with pytest.raises(UserError, match="cannot run on 'mps'"):
        swin_dense.load(exported(UPERNET), device='mps')
    with pytest.raises(UserError, match=r'ends in \.onnx'):
        export(checkpoint(UPERNET), tmp_path / 'model.bin')
    with pytest.raises(UserError, match='would be replaced'):
        export(checkpoint(UPERNET), checkpoint(UPERNET))
