"""With --load-from, a class goes on predicting what it did, wherever it now stands among whichever others."""

import json
import os
import shutil
from copy import deepcopy

import pytest
import torch
from mmengine.structures import BaseDataElement

from swin_dense.apis.build import build_model
from swin_dense.apis.initialise import initialise
from swin_dense.apis.train import train
from swin_dense.config.task import task_of
from swin_dense.config.tree import sections
from swin_dense.data.synthetic import make_instances
from swin_dense.det.metric import DetectionMetric
from swin_dense.weights.classes import match_classes
from swin_dense.weights.zoo import MODELS
from tests.helpers import randomise
from tests.reduced import reduced_config
from tests.stock import narrowed, stock_config

OLD, NEW = ['a', 'b', 'c'], ['c', 'x', 'a', 'y', 'b']
SIZE = (64, 96)


def built(config, classes):
    task_of(config).fit_classes(config, len(classes))
    return build_model(config, full_outputs=True).eval()


def before_and_after(config, file, old=OLD, new=NEW, named=True, spread=1):
    """A random model of the `old` classes, and a model of the `new` ones that starts from it."""
    first = randomise(built(deepcopy(config), old))
    for name, weight in first.named_parameters():
        weight.data *= spread if 'reg' in name else 1
    torch.save({'state_dict': first.state_dict(), 'meta': {'CLASSES': old} if named else {}}, file)
    config.load_from = str(file)
    initialise(second := built(config, new), config, new)
    return first, second


@torch.no_grad()
def predict(model):
    from mmdet.structures import DetDataSample
    from mmseg.structures import SegDataSample

    shapes = dict.fromkeys(('img_shape', 'ori_shape', 'pad_shape', 'batch_input_shape'), SIZE)
    sample: BaseDataElement = (SegDataSample if hasattr(model, 'decode_head') else DetDataSample)(metainfo=shapes)
    sample.set_metainfo({'scale_factor': (1.0, 1.0)})
    return model.predict(torch.randn(1, 3, *SIZE, generator=torch.Generator().manual_seed(0)), [sample])[0]


def small(name):
    """A shipped or stock config on a narrow backbone, which keeps every detection."""
    if name in ('retinanet', 'dino'):
        config = narrowed(name)
    elif '::' not in name:
        config = reduced_config(name)
    else:
        config = stock_config(name)
        config.model.pop('pretrained', None)
        config.model.backbone.init_cfg = None
        if config.model.backbone.get('depth') == 50:
            config.model.backbone.update(stem_channels=8, base_channels=2)
            for part in sections(config.model.neck):
                if isinstance(part.get('in_channels'), list):
                    part['in_channels'] = [width // 32 for width in part['in_channels']]
    if test := config.model.test_cfg if config.default_scope == 'mmdet' else None:
        test.get('rpn', {}).update(max_per_img=4)
        test.get('rcnn', test).update(score_thr=0, conf_thr=0, nms_pre=10**5, max_per_img=10**5)
        test.get('rcnn', {}).update({'subdivision_steps': 1} if 'point_rend' in name else {})
    return config


@pytest.mark.parametrize(
    'name',
    [
        'cascade_swin_t_coco',  # a background row, and a box and a mask for each class
        'retinanet',  # classes for each anchor
        'dino',
        'mmdet::ssd/ssdlite_mobilenetv2-scratch_8xb24-600e_coco.py',  # and a background for each anchor
        'mmdet::yolo/yolov3_mobilenetv2_8xb24-320-300e_coco.py',  # after the box
        'mmdet::point_rend/point-rend_r50-caffe_fpn_ms-1x_coco.py',  # classes among a layer's inputs
    ],
)
def test_a_detector_that_gains_classes_finds_the_same(tmp_path, name):
    old, new = (
        predict(model).pred_instances for model in before_and_after(small(name), tmp_path / 'a.pth', spread=0.1)
    )
    for label, known in enumerate(OLD):
        expected, found = old[old.labels == label][:3], new[new.labels == NEW.index(known)]
        assert len(expected)
        nearest = torch.cdist(expected.bboxes, found.bboxes) + (expected.scores[:, None] - found.scores).abs()
        found = found[nearest.argmin(1)]
        torch.testing.assert_close(found.bboxes, expected.bboxes, atol=1e-3, rtol=0)
        torch.testing.assert_close(found.scores, expected.scores, atol=0, rtol=0.011)
        if 'masks' in expected:
            assert (found.masks != expected.masks).float().mean() < 1e-4
    assert 0 < new.scores[new.labels == NEW.index('x')].max() < 0.03


def test_a_segmenter_that_gains_classes_labels_the_same(tmp_path, capsys):
    first, second = before_and_after(small('upernet_swin_t_lite'), tmp_path / 'a.pth')
    old, new, places = predict(first), predict(second), torch.tensor([NEW.index(name) for name in OLD])
    torch.testing.assert_close(new.seg_logits.data[places], old.seg_logits.data)
    assert torch.equal(new.pred_sem_seg.data, places[old.pred_sem_seg.data])
    assert new.seg_logits.data.softmax(0)[places].sum(0).min() > 0.99
    assert torch.equal(second.auxiliary_head.conv_seg.weight[places], first.auxiliary_head.conv_seg.weight)
    assert 'keep their weights: c, a, b\nClasses that start afresh: x, y' in capsys.readouterr().out


def test_a_new_class_starts_as_a_small_share_of_the_background(tmp_path):
    _, model = before_and_after(
        small('upernet_swin_t_lite'), tmp_path / 'a.pth', ['background', 'a'], ['a', 'x', 'background']
    )
    shares = predict(model).seg_logits.data.softmax(0)
    torch.testing.assert_close(shares[1], 0.01 * shares[2])


def test_removed_classes_take_their_rows_with_them(tmp_path):
    first, second = before_and_after(small('dino'), tmp_path / 'a.pth', new=['C', 'a'])
    for key in ('dn_query_generator.label_embedding.weight', 'bbox_head.cls_branches.0.bias'):
        assert torch.equal(second.get_parameter(key), first.get_parameter(key)[[2, 0]])


def test_a_new_class_draws_the_box_and_mask_of_the_only_known_one(tmp_path):
    first, second = before_and_after(small('cascade_swin_t_coco'), tmp_path / 'a.pth', ['a'], ['x', 'a'])
    for key in ('roi_head.bbox_head.1.fc_reg.bias', 'roi_head.mask_head.1.conv_logits.bias'):
        assert torch.equal(second.get_parameter(key), first.get_parameter(key).repeat(2))


@pytest.mark.parametrize('published', [True, False])
def test_a_file_without_names_has_those_of_its_zoo_config(tmp_path, capsys, published):
    file = tmp_path / (MODELS['upernet_swin_t_ade20k'].url.rpartition('/')[2] if published else 'mine.pth')
    models = before_and_after(small('upernet_swin_t_lite'), file, range(150), ['sky', 'crack'], named=False)
    first, second = (model.decode_head.conv_seg.weight for model in models)
    assert torch.equal(second[0], first[2]) == published
    assert ('names no classes, so none can be matched' in capsys.readouterr().out) != published


def test_case_counts_only_where_it_tells_classes_apart():
    assert match_classes(['bed ', 'Car', 'a', 'b'], ['car', 'A', 'a', ' bed', 'x']) == [1, None, 2, 0, None]


@pytest.mark.skipif(not os.environ.get('SWIN_DENSE_LEARNING'), reason='long; set SWIN_DENSE_LEARNING=1')
@pytest.mark.parametrize('config', [None, 'cascade_swin_t_lite'])
def test_a_detector_that_learns_a_second_class_keeps_the_mask_ap_of_its_first(tmp_path, monkeypatch, config):
    make_instances(tmp_path / 'shapes', train=100, val=24, size=(96, 128))
    for count in (1, 2):
        for file in shutil.copytree(tmp_path / 'shapes', tmp_path / f'data{count}').glob('annotations/*.json'):
            content = json.loads(file.read_text())
            content['annotations'] = [item for item in content['annotations'] if item['category_id'] <= count]
            # The second class comes first, so that the known one changes its place too.
            for item in content['annotations']:
                item['category_id'] = 3 - item['category_id']
            content['categories'] = [item | {'id': 3 - item['id']} for item in content['categories'][:count]]
            file.write_text(json.dumps(content))
    read, pack = dict(type='ReadImage'), dict(type='PackDetInputs')
    options = {
        'train_dataloader.dataset.pipeline': [read, dict(type='LoadObjects'), dict(type='RandomFlip', prob=0.5), pack],
        'val_dataloader.dataset.pipeline': [read, dict(type='Resize', scale=(128, 96), keep_ratio=True), pack],
    }

    train(config, tmp_path / 'first', data=tmp_path / 'data1', iters=100, batch_size=2, cfg_options=options)
    learnt = json.loads((tmp_path / 'first/per_class.json').read_text())['disc']['segm_AP']

    # The warm-up of a long run, which ends at the whole rate.
    options |= {'param_scheduler': [dict(type='LinearLR', start_factor=0.03, by_epoch=False, end=30)]}
    options |= {'train_cfg.max_iters': 30, 'train_cfg.val_interval': 6}
    curve, score = [], DetectionMetric.score

    def watch(metric, *arguments):
        scores = score(metric, *arguments)
        curve.append({name: row['segm_AP'] for name, row in scores.per_class.items()})
        return scores

    monkeypatch.setattr(DetectionMetric, 'score', watch)
    start = dict(data=tmp_path / 'data2', load_from=str(tmp_path / 'first/last.pth'), batch_size=2)
    train(config, tmp_path / 'then', cfg_options=options, **start)
    assert learnt > 0.5 and min(point['disc'] for point in curve) > learnt - 0.05, (learnt, curve)
    assert curve[-1]['square'] > 0.2
