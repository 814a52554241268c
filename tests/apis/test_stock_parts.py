"""mmdet's and mmseg's own data sets, wrappers, hooks and metrics in a run."""

import json

import numpy as np
import pytest
from mmcv.transforms import BaseTransform
from mmengine.registry import TRANSFORMS

from swin_dense import UserError, load
from swin_dense.apis.evaluate import evaluate
from swin_dense.apis.train import train
from swin_dense.config.read import read_config
from swin_dense.data.images import read_image
from tests.processes import assert_identical, read

READ, PACK = dict(type='ReadImage'), dict(type='PackDetInputs')
SEEN = []


@TRANSFORMS.register_module()
class Note(BaseTransform):
    def __init__(self, word=''):
        self.word = word

    def transform(self, results):
        SEEN.append((self.word, results))
        return results


@pytest.fixture
def derive(tiny, tmp_path):
    SEEN.clear()

    def write(task, **settings):
        lines = [f'_base_ = {str(tiny[task]["config"])!r}', *(f'{key} = {value!r}' for key, value in settings.items())]
        (tmp_path / 'own.py').write_text('\n'.join(lines))
        return tmp_path / 'own.py'

    return write


def folder(*steps):
    return dict(type='DetectionFolder', pipeline=[READ, dict(type='LoadObjects'), *steps])


@pytest.mark.parametrize('masks', [False, True])
def test_mosaic_and_copy_paste_mix_images(tiny, derive, tmp_path, masks):
    mix = (
        dict(type='CopyPaste', selected=False, bbox_occluded_thr=99)
        if masks
        else dict(type='Mosaic', img_scale=(48, 32))
    )
    inner = folder(dict(type='Resize', scale=(96, 64)))
    inner['pipeline'][1]['with_mask'] = masks
    dataset = dict(_delete_=True, type='MultiImageMixDataset', dataset=inner, pipeline=[mix, dict(type='Note'), PACK])
    no_masks = {} if masks else dict(model=dict(roi_head=dict(mask_head=None, mask_roi_extractor=None)))
    config = derive('det', train_dataloader=dict(dataset=dataset), **no_masks)
    assert ('segm_mAP' in train(config, tmp_path / 'run', data=tiny['det']['data'], iters=3)) == masks
    assert any(len(results['gt_bboxes']) > len(results['instances']) for _, results in SEEN)


def test_class_balancing_repeats_images(tiny, derive, tmp_path):
    dataset = dict(_delete_=True, type='ClassBalancedDataset', oversample_thr=0.99, dataset=folder(PACK))
    train(derive('det', train_dataloader=dict(dataset=dataset)), tmp_path / 'run', data=tiny['det']['data'], iters=1)
    assert read(tmp_path / 'run/last.pth')['training']['images'] > 10


def test_a_pipeline_switches_at_its_epoch_also_after_resuming(tiny, derive, tmp_path):
    early, late = (
        folder(dict(type='Note', word=word), *more, PACK)
        for word, more in (('early', []), ('late', [dict(type='RandomFlip', prob=1.0)]))
    )
    config = derive(
        'det',
        train_dataloader=dict(
            dataset=early | dict(indices=4),
            sampler=dict(type='DefaultSampler'),
            batch_sampler=dict(type='AspectRatioBatchSampler'),
        ),
        train_cfg=dict(_delete_=True, type='EpochBasedTrainLoop', max_epochs=3, val_interval=3),
        param_scheduler=[dict(type='ExponentialLR', gamma=0.5)],
        default_hooks=dict(checkpoint=dict(type='CheckpointHook', by_epoch=False, interval=3)),
        custom_hooks=[
            dict(type='PipelineSwitchHook', switch_epoch=1, switch_pipeline=late['pipeline']),
            dict(type='CheckInvalidLossHook', interval=1),
            dict(type='NumClassCheckHook'),
        ],
    )
    train(config, tmp_path / 'whole', data=tiny['det']['data'])
    assert [word for word, _ in SEEN] == ['early'] * 4 + ['late'] * 8
    history = json.loads((tmp_path / 'whole/history.json').read_text())
    assert [point['lr'] for point in history['training']] == pytest.approx(np.repeat([1e-4, 5e-5, 2.5e-5], 2))

    (tmp_path / 'broken').mkdir()
    (tmp_path / 'whole/iter_3.pth').rename(tmp_path / 'broken/last.pth')
    train(config, tmp_path / 'broken', resume=True, cfg_options={'train_dataloader.num_workers': 1})
    assert_identical(tmp_path / 'whole/last.pth', tmp_path / 'broken/last.pth')


def test_bgr_to_rgb_does_not_swap_the_colours(tiny, trained, derive, tmp_path):
    config = derive('seg', model=dict(data_preprocessor=dict(bgr_to_rgb=True)))
    train(config, tmp_path / 'run', data=tiny['seg']['data'], iters=4, device='cpu')
    assert_identical(tmp_path / 'run/last.pth', trained['seg'] / 'last.pth')
    image = read_image(next(tiny['seg']['data'].rglob('*.jpg')))
    expected = load(trained['seg'] / 'last.pth')(image).label_map
    for model in (load(tmp_path / 'run/last.pth'), load(trained['seg'] / 'last.pth', config)):
        assert np.array_equal(model(image).label_map, expected)


def stock_data(task, root):
    """The settings with which mmdet or mmseg would read the generated folder."""
    labels = dict(type='LoadAnnotations', **(dict(with_mask=True) if task == 'det' else {}))
    read, pack = dict(type='LoadImageFromFile'), dict(type=f'Pack{task.title()}Inputs')
    loaders = {}
    for stage, split in dict(train='train', val='val', test='val').items():
        steps = [labels] if stage == 'train' else [dict(type='Resize', scale=(120, 80), keep_ratio=True), labels]
        dataset = dict(_delete_=True, data_root=str(root), pipeline=[read, *steps, pack], test_mode=stage != 'train')
        if task == 'det':
            dataset |= dict(type='CocoDataset', metainfo=dict(classes=('disc', 'square', 'star')))
            dataset |= dict(ann_file=f'annotations/instances_{split}2017.json', data_prefix=dict(img=f'{split}2017'))
        else:
            name = dict(train='training', val='validation')[split]
            dataset |= dict(type='BaseSegDataset', metainfo=dict(classes=('background', 'disc', 'square', 'star')))
            dataset |= dict(
                reduce_zero_label=True, data_prefix=dict(img_path=f'images/{name}', seg_map_path=f'annotations/{name}')
            )
        loaders[f'{stage}_dataloader'] = dict(dataset=dataset)
    truth = str(root / 'annotations/instances_val2017.json')
    metric = (
        dict(type='CocoMetric', ann_file=truth, metric=['bbox', 'segm']) if task == 'det' else dict(type='IoUMetric')
    )
    return loaders | dict(
        val_evaluator=metric, test_evaluator=metric, model=dict(data_preprocessor=dict(bgr_to_rgb=True))
    )


@pytest.mark.parametrize(('task', 'name', 'digits'), [('det', 'bbox_mAP_50', 3), ('seg', 'mIoU', 2)])
def test_a_config_with_its_own_data_set_trains_tests_and_reports(tiny, derive, tmp_path, task, name, digits):
    run, data = tmp_path / 'run', tiny[task]['data']
    metrics = train(derive(task, **stock_data(task, data)), run, iters=4)
    assert 'data' not in read_config(run / 'config.py')
    assert evaluate(run / 'config.py', run / 'best.pth', tmp_path / 'own') == metrics
    in_folder = evaluate(run / 'config.py', run / 'best.pth', tmp_path / 'folder', data=data)
    assert round(in_folder[name], digits) == pytest.approx(metrics[name])
    assert json.loads((run / 'per_class.json').read_text()) == json.loads(
        (tmp_path / 'folder/per_class.json').read_text()
    )
    assert (
        (tmp_path / 'own/report.html').read_text().count('<figure')
        == (tmp_path / 'folder/report.html').read_text().count('<figure')
        > 0
    )
    assert load(run / 'best.pth').class_names[-1] == 'star'


@pytest.mark.parametrize(
    ('metric', 'name'),
    [
        (dict(type='CocoMetric', metric='segm', iou_thrs=[0.01]), 'segm_mAP'),
        (dict(type='VOCMetric', iou_thrs=0.01), 'pascal_voc/AP01'),
    ],
)
def test_stock_metrics_score_a_folder(tiny, trained, derive, tmp_path, metric, name):
    config = derive('det', test_evaluator=metric)
    metrics = evaluate(config, trained['det'] / 'last.pth', tmp_path / 'test', data=tiny['det']['data'])
    assert metrics[name] > 0 and 'bbox_mAP' not in metrics


def test_a_stock_config_without_its_data_says_what_to_do(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match=r'data/coco/annotations.*--data'):
        train('mmdet::swin/retinanet_swin-t-p4-w7_fpn_1x_coco.py')


def test_class_names_follow_the_order_in_which_mmdet_numbers_them(tiny, derive, tmp_path):
    def with_classes(**classes):
        settings = stock_data('det', tiny['det']['data'])
        for stage, names in classes.items():
            settings[f'{stage}_dataloader']['dataset']['metainfo'] = dict(classes=names)
        return derive('det', **settings)

    train(with_classes(train=('star', 'square', 'disc')), tmp_path / 'run', iters=1)
    assert load(tmp_path / 'run/last.pth').class_names == ['disc', 'square', 'star']
    for classes, named in [(dict(train=('Disc', 'star')), "'Disc'"), (dict(val='disc'), 'same metainfo')]:
        with pytest.raises(UserError, match=named):
            train(with_classes(**classes), tmp_path / 'refused', iters=1)


def test_label_maps_outside_the_classes_are_refused_at_the_start(tiny, derive, tmp_path):
    config = derive('seg', **stock_data('seg', tiny['seg']['data']))
    with pytest.raises(UserError, match='reduce_zero_label'):
        train(config, tmp_path, iters=1, cfg_options={'train_dataloader.dataset.reduce_zero_label': False})


def test_a_stock_metric_has_the_ids_and_areas_of_the_folder(tiny, trained, derive, tmp_path):
    options = dict(checkpoint=trained['det'] / 'last.pth', work_dir=tmp_path / 'test', data=tiny['det']['data'])
    truth = tiny['det']['data'] / 'annotations/instances_val2017.json'
    metric = dict(
        type='CocoMetric', ann_file='elsewhere', metric=['bbox', 'segm'], outfile_prefix=str(tmp_path / 'out')
    )
    stock, ours = evaluate(derive('det', test_evaluator=metric), **options), evaluate(tiny['det']['config'], **options)
    assert all(stock.pop(name) == ours[name] for name in ('score_threshold', 'precision', 'recall', 'F1'))
    assert stock == {name: ours[name] and round(ours[name], 3) for name in stock} and len(stock) == 12
    written = {entry['category_id'] for entry in json.loads((tmp_path / 'out.bbox.json').read_text())}
    assert written and written <= {category['id'] for category in json.loads(truth.read_text())['categories']}
    with pytest.raises(UserError, match='ann_file has no effect'):
        evaluate(tiny['det']['config'], cfg_options={'test_evaluator.ann_file': 'test.json'}, **options)
