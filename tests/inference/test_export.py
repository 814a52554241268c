"""Exported files against the PyTorch models that they came from."""

import json
import re
import shutil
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
from swin_dense.apis import export as export_module
from swin_dense.apis.build import build_model
from swin_dense.apis.evaluate import evaluate
from swin_dense.apis.export import export
from swin_dense.cli.main import main
from swin_dense.config.task import task_of
from swin_dense.errors import UserError
from swin_dense.inference.export.sessions import RUNTIMES, open_session
from swin_dense.inference.export.write import probe_images
from tests.helpers import randomise, slow
from tests.reduced import reduced_config

CLASSES = ['star', 'Straße "7.5"', 'disc', 'background', 'square']
UPERNET, CASCADE, HTC, ATSS = 'upernet_swin_t_ade20k', 'cascade_swin_t_coco', 'htcpp_swin_b_coco', 'atss_swin_t_coco'
BOXES = 'mask_rcnn_swin_t_coco'  # without its masks, and with no proposal less than 40 pixels a side


@pytest.fixture(scope='module')
def checkpoint(tmp_path_factory):
    @cache
    def make(name):
        config = reduced_config(name, len(CLASSES))
        config.test_dataloader.dataset.pipeline[1].scale = (200, 120)
        config.model.backbone.depths = (2, 1, 1, 2) if name == UPERNET else (1,) * 4  # Each block takes time to record.
        if name == UPERNET:
            config.model.decode_head.type = 'FineUPerHead'  # which adds a step to all of UperNet's
        if name == BOXES:
            task_of(config).fit_weights(config, {})
            config.model.test_cfg.rpn.min_bbox_size = 40
        model = randomise(build_model(config))
        for layer in (part.fc_cls for part in model.modules() if hasattr(part, 'fc_cls')):
            layer.weight.data *= 4  # so that some scores pass 0.3
        config.pop('custom_imports')  # A stored config may not name code.
        meta = {'config': config.to_dict(), 'dataset_meta': {'classes': CLASSES, 'category_ids': [4, 7, 9, 11, 12]}}
        meta |= {'score_threshold': 0.17} if name == CASCADE else {}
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


@pytest.fixture
def recorded(exported, monkeypatch):
    """The graph that the next export will take as its recording, which is the slow part."""

    def reuse(name):
        model = onnx.load(exported(name))
        monkeypatch.setattr(export_module, 'record', lambda *_: model)
        return model.graph

    return reuse


@pytest.mark.parametrize('name', [UPERNET, CASCADE, BOXES, *slow(HTC, ATSS)])
def test_file_gives_the_result_of_its_checkpoint(checkpoint, exported, name):
    onnx.checker.check_model(exported(name))
    model = onnx.load(exported(name))
    assert [entry.domain for entry in model.opset_import] == ['']
    assert 'BatchNormalization' not in {node.op_type for node in model.graph.node}
    assert b'.py' not in model.graph.node[0].SerializeToString() and b'site-packages' not in model.SerializeToString()
    assert ('plain NMS' in exported(name).with_suffix('.log').read_text()) == (name == HTC)
    theirs = swin_dense.load(checkpoint(name), device='cpu', cfg_options={'fast': False})
    if name == HTC:
        theirs.network.roi_head.test_cfg.nms = {'type': 'nms', 'iou_threshold': 0.5}
    images = [probe_images(1, *size)[0] for size in ((333, 251), (70, 170), (70, 170))]
    wanted = theirs(images)
    for runtime in RUNTIMES:
        ours = swin_dense.load(exported(name), runtime=runtime)
        assert (ours.runtime, ours.task, ours.class_names) == (runtime, theirs.task, CLASSES)
        assert (ours.category_ids, ours.detection_cap) == ([4, 7, 9, 11, 12], theirs.detection_cap)
        assert ours.score_threshold == (0.17 if name == CASCADE else 0.3)
        for actual, expected in zip(ours(images, batch_size=2), wanted, strict=True):
            assert_same_result(actual, expected)


def assert_same_result(actual, expected):
    assert np.array_equal(actual.image, expected.image)
    assert actual.uncertainty == pytest.approx(expected.uncertainty, abs=0.1)
    if expected.label_map is not None:
        assert actual.label_map.dtype == expected.label_map.dtype
        assert np.mean(actual.label_map == expected.label_map) > 0.9999
        return
    assert len(expected.labels) and np.array_equal(actual.labels, expected.labels)
    np.testing.assert_allclose(actual.boxes, expected.boxes, atol=0.02)
    np.testing.assert_allclose(actual.scores, expected.scores, atol=1e-4)
    if expected.masks is None:
        assert actual.masks is None
    else:
        assert np.sum(actual.masks != expected.masks) < 0.001 * expected.masks.sum()


def test_upernet_never_joins_its_levels_at_full_size(exported):
    widths = [weight.dims[1] for weight in onnx.load(exported(UPERNET)).graph.initializer if weight.dims[2:] == [3, 3]]
    assert sorted(widths) == [64] * 4 + [5 * 64]  # The wide one follows the pooling, on the coarsest level.


def test_another_decode_head(checkpoint, tmp_path):
    head = dict(type='FPNHead', in_channels=[64, 64], in_index=[0, 1], feature_strides=[4, 8], channels=8)
    config = reduced_config(UPERNET)
    config.model.backbone.update(embed_dims=8, depths=(1, 1), num_heads=(1, 1), out_indices=(0, 1))
    config.model.update(neck=dict(type='FPN', in_channels=[8, 16], out_channels=64, num_outs=2), auxiliary_head=None)
    config.model.decode_head = head | dict(num_classes=3, norm_cfg=dict(type='BN'))
    config.pop('custom_imports')
    meta = {'config': config.to_dict(), 'dataset_meta': {'classes': CLASSES[:3]}}
    torch.save({'state_dict': randomise(build_model(config)).state_dict(), 'meta': meta}, tmp_path / 'a.pth')
    export(tmp_path / 'a.pth', tmp_path / 'a.onnx')
    image = probe_images(1, 40, 61)[0]
    assert_same_result(*(swin_dense.load(tmp_path / name)(image) for name in ('a.onnx', 'a.pth')))


@pytest.mark.parametrize('runtime', RUNTIMES)
def test_no_detections_and_no_proposals_give_empty_results(exported, runtime):
    model = swin_dense.load(exported(CASCADE), runtime=runtime)
    model.description.score_threshold = 1
    result = model(np.zeros((50, 70, 3), np.uint8))
    assert (result.boxes.shape, result.masks.shape, result.labels.shape) == ((0, 4), (0, 50, 70), (0,))
    assert swin_dense.load(exported(BOXES), runtime=runtime)(probe_images(1, 20, 200)[0]).boxes.shape == (0, 4)


def test_backbone_alone_of_a_model_that_is_refused(checkpoint, tmp_path, capsys):
    source, out = checkpoint('sparse_rcnn_swin_t_coco'), tmp_path / 'backbone.onnx'
    assert main(['export', str(source), str(out)]) == 1
    assert 'Cannot export a model with SparseRCNN' in capsys.readouterr().err and not out.exists()
    assert main(['export', str(source), str(out), '--backbone']) == 0
    features = open_session(out)(images=probe_images(4, 65, 33))
    shapes = {'stage0': (4, 8, 17, 9), 'stage1': (4, 16, 9, 5), 'stage2': (4, 32, 5, 3), 'stage3': (4, 64, 3, 2)}
    assert {name: maps.shape for name, maps in features.items()} == shapes
    with pytest.raises(UserError, match='is a backbone'):
        swin_dense.load(out)


@pytest.mark.parametrize(
    ('name', 'option', 'message'),
    [
        (UPERNET, {'model.test_cfg.mode': 'slide'}, 'sliding-window'),
        (UPERNET, {'test_dataloader.dataset.pipeline.1.keep_ratio': False}, 'test pipeline'),
        (UPERNET, {'precision': 'bf16'}, 'Leave precision out'),
        (CASCADE, {'model.roi_head.mask_roi_extractor.roi_layer.aligned': False}, 'RoI pooling'),
        (CASCADE, {'model.test_cfg.rcnn.nms.class_agnostic': True}, 'test_cfg'),
        (ATSS, {'model.test_cfg.min_bbox_size': 8}, 'min_bbox_size'),
    ],
)
def test_unsupported_settings_are_refused(checkpoint, tmp_path, name, option, message):
    with pytest.raises(UserError, match=message):
        export(checkpoint(name), tmp_path / 'model.onnx', cfg_options=option)


def nodes(graph, kind):
    return [node for node in graph.node if node.op_type == kind]


def change(graph, kind, attribute, value):
    for field in (field for node in nodes(graph, kind) for field in node.attribute if field.name == attribute):
        field.CopyFrom(onnx.helper.make_attribute(attribute, value))


def freeze_a_size(graph):
    for axis, length in enumerate((1, 21, 30)):
        graph.input[0].type.tensor_type.shape.dim[axis].dim_value = length


def resize_wrongly(graph):
    change(graph, 'Resize', 'coordinate_transformation_mode', 'asymmetric')


def shift_the_rois(graph):
    change(graph, 'RoiAlign', 'coordinate_transformation_mode', 'output_half_pixel')


def transpose_the_masks(graph):
    (last,) = [node for node in graph.node if node.output[0] == 'masks']
    last.output[0] = 'upright'
    graph.node.append(onnx.helper.make_node('Transpose', ['upright'], ['masks'], perm=[0, 2, 1]))


def ignore_the_threshold(graph):
    (user,) = [node for node in graph.node if 'score_threshold' in node.input]
    user.input[1] = 'none'
    graph.node.insert(0, onnx.helper.make_node('Sub', ['score_threshold'] * 2, ['none']))


@pytest.mark.parametrize(
    ('name', 'fault', 'message'),
    [
        (UPERNET, freeze_a_size, 'does not run'),
        (UPERNET, resize_wrongly, 'logits is off'),
        (BOXES, shift_the_rois, 'objects agree'),
        (CASCADE, transpose_the_masks, 'objects agree'),
        (BOXES, ignore_the_threshold, 'none reaches'),
    ],
)
def test_a_wrong_graph_fails_and_leaves_no_file(checkpoint, recorded, tmp_path, capsys, name, fault, message):
    fault(recorded(name))
    assert main(['export', str(checkpoint(name)), str(tmp_path / 'model.onnx')]) == 1
    assert re.search(f'differs from PyTorch.*{message}', capsys.readouterr().err, re.DOTALL)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(('name', 'task'), [(UPERNET, 'seg'), (CASCADE, 'det')])
def test_a_file_is_scored_as_its_checkpoint_is(checkpoint, exported, tiny, tmp_path, name, task):
    data, pictures = tiny[task]['data'], tmp_path / 'pictures'
    expected = evaluate(checkpoint(name), data=data, work_dir=tmp_path / 'pth')
    arguments = ['test', exported(name), '--data', data, '--work-dir', tmp_path / 'onnx', '--show-dir', pictures]
    assert main(list(map(str, arguments))) == 0
    assert json.loads((tmp_path / 'onnx/metrics.json').read_text()) == pytest.approx(expected, abs=0.02)
    assert len(list(pictures.glob('*.jpg'))) == 5 and 'openvino' in (tmp_path / 'onnx/report.html').read_text()
    if task == 'det':
        ours, theirs = (json.loads((tmp_path / side / 'results.json').read_text()) for side in ('onnx', 'pth'))
        assert ours and [item['category_id'] for item in ours] == [item['category_id'] for item in theirs]
        np.testing.assert_allclose(*([item['bbox'] for item in side] for side in (ours, theirs)), atol=0.02)


def test_a_file_is_scored_on_the_images_that_its_run_held_out(checkpoint, recorded, tiny, tmp_path):
    data = shutil.copytree(tiny['seg']['data'], tmp_path / 'data', ignore=shutil.ignore_patterns('validation'))
    content = torch.load(checkpoint(UPERNET))
    content['meta']['held_out'] = names = [
        path.relative_to(data).as_posix() for path in sorted(data.rglob('*.jpg'))[:7]
    ]
    torch.save(content, tmp_path / 'a.pth')
    recorded(UPERNET)
    export(tmp_path / 'a.pth', tmp_path / 'a.onnx')
    assert names[0].encode() not in (tmp_path / 'a.onnx').read_bytes()
    evaluate(tmp_path / 'a.onnx', data=data, work_dir=tmp_path / 'test', runtime='onnxruntime')
    assert sorted(re.findall(r'images/[^,"]+', (tmp_path / 'test/per_image.csv').read_text())) == names


@pytest.mark.parametrize(('name', 'task', 'score'), [(UPERNET, 'seg', 'mIoU'), (CASCADE, 'det', 'mask AP')])
def test_int8_is_calibrated_and_scored(checkpoint, exported, recorded, tiny, tmp_path, capsys, name, task, score):
    recorded(name)
    out, data = tmp_path / 'small.onnx', tiny[task]['data']
    assert main(['export', str(checkpoint(name)), str(out), '--precision', 'int8', '--data', str(data)]) == 0
    before, after = re.search(f'{score}: (\\S+) in fp32, (\\S+) in int8', capsys.readouterr().out).groups()
    assert out.stat().st_size < 0.6 * exported(name).stat().st_size
    with pytest.raises(UserError, match='exported in int8'):
        swin_dense.load(out, precision='fp32', runtime='onnxruntime')
    image = next(data.rglob('*.jpg'))
    expected = swin_dense.load(exported(name), runtime='onnxruntime')(image)
    for actual in (swin_dense.load(out, runtime=runtime)(image) for runtime in RUNTIMES):
        if task == 'det':
            np.testing.assert_allclose(actual.scores[:3], expected.scores[:3], atol=0.05)
        else:
            assert np.mean(actual.label_map == expected.label_map) > 0.9
    if task == 'seg':
        scores = [evaluate(path, data=data, work_dir=tmp_path / 'test')['mIoU'] for path in (checkpoint(name), out)]
        assert [float(before), float(after)] == pytest.approx(scores, abs=0.02)


def test_bf16_is_obeyed_or_refused(exported):
    with pytest.raises(UserError, match='ONNX Runtime cannot compute in bf16'):
        swin_dense.load(exported(UPERNET), precision='bf16', runtime='onnxruntime')
    try:
        narrow = swin_dense.load(exported(UPERNET), precision='bf16')
    except UserError as error:
        assert 'bf16 on this CPU' in str(error)
        return
    images = probe_images(1, 60, 90)
    ours, exact = (model.session(images=images)['logits'] for model in (narrow, swin_dense.load(exported(UPERNET))))
    assert 1e-3 < np.abs(ours - exact).max() / np.abs(exact).max() < 0.1


def test_predict_imports_no_pytorch_and_no_telemetry(exported, tmp_path):
    Image.fromarray(probe_images(1, 90, 130)[0]).save(tmp_path / 'a.png')
    script = (
        'import sys; from swin_dense.cli.main import main; assert main(sys.argv[1:]) == 0; '
        "assert not {'torch', 'mmengine', 'mmdet', 'onnx', 'openvino_telemetry'} & set(sys.modules)"
    )
    arguments = ['predict', exported(CASCADE), 'a.png', '--out', 'out', '--score-threshold', '0']
    subprocess.run([sys.executable, '-c', script, *arguments], cwd=tmp_path, check=True)
    objects = json.loads((tmp_path / 'out/results.json').read_text())
    assert objects and all(item['category_id'] in (4, 7, 9, 11, 12) and item['segmentation'] for item in objects)


@pytest.mark.parametrize('name', [UPERNET, CASCADE])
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
    with pytest.raises(UserError, match='must be openvino or onnxruntime'):
        swin_dense.load(exported(UPERNET), runtime='tensorrt')
    with pytest.raises(UserError, match='runs on PyTorch'):
        swin_dense.load(checkpoint(UPERNET), runtime='openvino')
    for precision, message in {'int8': 'exported in fp32', 'fp16': 'not in'}.items():
        with pytest.raises(UserError, match=message):
            swin_dense.load(exported(UPERNET), precision=precision, runtime='onnxruntime')
    for options, message in [({}, 'Add --data'), ({'tta': True}, '--tta needs'), ({'config': UPERNET}, 'no config')]:
        with pytest.raises(UserError, match=message):
            evaluate(checkpoint=exported(UPERNET), runtime='onnxruntime', **options)
    for options, message in [({'precision': 'int8'}, 'Add --data'), ({'data': tmp_path}, 'int8 only')]:
        with pytest.raises(UserError, match=message):
            export(checkpoint(UPERNET), tmp_path / 'model.onnx', **options)
    with pytest.raises(UserError, match=r'ends in \.onnx'):
        export(checkpoint(UPERNET), tmp_path / 'model.bin')
    with pytest.raises(UserError, match='would be replaced'):
        export(checkpoint(UPERNET), checkpoint(UPERNET))
