import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from swin_dense import UserError, load
from swin_dense.apis.evaluate import evaluate
from swin_dense.apis.train import train
from swin_dense.cli.main import main
from swin_dense.config.read import read_config
from tests.processes import read
from tests.reduced import write_tiny_config


def rewritten(data, target, change):
    shutil.copytree(data, target)
    for path in target.glob('annotations/*.json'):
        content = json.loads(path.read_text())
        change(content)
        path.write_text(json.dumps(content))
    return target


@pytest.mark.parametrize('task', ['det', 'seg'])
def test_a_run_leaves_files_that_the_other_commands_accept(tiny, trained, tmp_path, task):
    run = trained[task]
    assert {path.name for path in run.iterdir()} - {'.lock'} == {
        *(
            'best.pth',
            'last.pth',
            'config.py',
            'metrics.json',
            'per_class.json',
            'history.json',
            'log.txt',
            '.swin_dense_outputs',
            'report.html',
        ),
        *['errors.json'] * (task == 'det'),
    }
    assert 'training' not in read(run / 'best.pth')
    metrics = evaluate(run / 'config.py', run / 'last.pth', tmp_path, show_dir=tmp_path / 'shown')
    assert (
        metrics == json.loads((run / 'metrics.json').read_text()) == json.loads((tmp_path / 'metrics.json').read_text())
    )
    assert len(list((tmp_path / 'shown').glob('*.jpg'))) == 5


@pytest.mark.parametrize('task', ['det', 'seg'])
def test_tta_of_one_plain_view_is_the_plain_test(tiny, trained, tmp_path, task):
    def pictures(name, **options):
        evaluate(
            checkpoint=trained[task] / 'last.pth', work_dir=tmp_path, show_dir=tmp_path / name, **options, **tiny[task]
        )
        return [path.read_bytes() for path in sorted((tmp_path / name).iterdir())]

    plain = pictures('plain')
    assert pictures('one', tta=True, cfg_options={'tta.scales': [(120, 80)], 'tta.flip': False}) == plain
    assert len(pictures('four', tta=True)) == len(plain)


def test_a_detector_and_a_segmenter_in_one_process(tiny, trained):
    detector, segmenter = (load(trained[task] / 'best.pth') for task in ('det', 'seg'))
    path = next(tiny['det']['data'].rglob('*.jpg'))
    from_path, from_pillow, from_array = detector([path, Image.open(path), np.asarray(Image.open(path))])
    assert segmenter(path).label_map.shape == from_path.masks.shape[1:] == (64, 96)
    assert from_path.class_names == ['disc', 'square', 'star']
    assert from_path.rles == from_pillow.rles == from_array.rles != []


def test_labels_are_matched_by_name(tiny, trained, tmp_path):
    def renumber(content):
        for record in content['categories']:
            record['id'] = 9 - record['id']
        for record in content['annotations']:
            record['category_id'] = 9 - record['category_id']

    run, data = trained['det'], tiny['det']['data']
    evaluate(run / 'config.py', run / 'last.pth', tmp_path, data=rewritten(data, tmp_path / 'renumbered', renumber))
    assert (tmp_path / 'per_class.json').read_text() == (run / 'per_class.json').read_text()
    misspelt = rewritten(
        data, tmp_path / 'misspelt', lambda content: [c.update(name=c['name'] + 's') for c in content['categories']]
    )
    with pytest.raises(UserError, match='stars'):
        evaluate(run / 'config.py', run / 'last.pth', tmp_path, data=misspelt)


def test_boxes_only_data_switches_off_masks_and_fine_tunes_other_classes(tiny, trained, tmp_path):
    def strip(content):
        content['categories'][0]['name'] = '{{ fileDirname }} <b>'
        for record in content['annotations']:
            del record['segmentation']

    data, run = rewritten(tiny['det']['data'], tmp_path / '{{ fileDirname }}', strip), tmp_path / 'run'
    metrics = train(tiny['det']['config'], run, data=data, iters=1, load_from=str(trained['det'] / 'best.pth'))
    assert 'bbox_mAP' in metrics and 'segm_mAP' not in metrics
    assert 'keep their weights: square, star' in (run / 'log.txt').read_text()
    assert read_config(run / 'config.py').data.root == str(data)
    assert evaluate(tiny['det']['config'], run / 'best.pth', tmp_path / 'test', data=data) == metrics
    assert load(run / 'best.pth').task == 'boxes'


def test_htc_without_stuff_maps_says_so(tiny, tmp_path):
    train(write_tiny_config('htcpp_swin_b_coco', tmp_path), tmp_path / 'run', data=tiny['det']['data'], iters=1)
    assert 'without its semantic branch' in (tmp_path / 'run/log.txt').read_text()
    assert not load(tmp_path / 'run/best.pth').network.roi_head.with_semantic


def test_the_detection_cap_is_reported_and_raised_together(tiny, trained, tmp_path):
    checkpoint = trained['det'] / 'last.pth'
    assert 'bbox_AR@1' in evaluate(checkpoint=checkpoint, work_dir=tmp_path, max_detections=1, **tiny['det'])
    assert '--max-detections' in (tmp_path / 'log.txt').read_text()
    assert 'bbox_AR@300' in evaluate(checkpoint=checkpoint, work_dir=tmp_path, max_detections=300, **tiny['det'])
    model = load(checkpoint, cfg_options={'max_detections': 2})
    assert len(model(np.zeros((64, 96, 3), np.uint8)).boxes) == 2


def test_a_test_dev_submission_is_read_by_pycocotools(tiny, trained, tmp_path):
    from pycocotools.coco import COCO

    data = shutil.copytree(tiny['det']['data'], tmp_path / 'data')
    (data / 'val2017').rename(data / 'test2017')
    truth = (data / 'annotations/instances_val2017.json').rename(tmp_path / 'truth.json')
    listing = {key: value for key, value in json.loads(truth.read_text()).items() if key != 'annotations'}
    (data / 'annotations/image_info_test-dev2017.json').write_text(json.dumps(listing))
    evaluate(
        tiny['det']['config'],
        trained['det'] / 'last.pth',
        tmp_path,
        data=data,
        test_dev=True,
        cfg_options={'model.test_cfg.rcnn.score_thr': 0},
    )
    for kind in ('bbox', 'segm'):
        found = COCO(truth).loadRes(str(tmp_path / f'detections_test-dev2017_{kind}_results.json'))
        assert {record['image_id'] for record in found.anns.values()} == {image['id'] for image in listing['images']}


def test_upernet_on_one_image_is_refused_with_a_remedy_that_works(tiny, tmp_path):
    with pytest.raises(UserError, match='GroupNorm'):
        train(work_dir=tmp_path, batch_size=1, **tiny['seg'])
    remedy = {'model.decode_head.norm_cfg.type': 'GN', 'model.decode_head.norm_cfg.num_groups': 32}
    assert train(work_dir=tmp_path, batch_size=1, iters=1, cfg_options=remedy, **tiny['seg'])['mIoU'] > 0


def test_weights_that_do_not_fit_are_never_scored(tiny, trained, tmp_path):
    with pytest.raises(UserError, match='holds a segmenter'):
        evaluate(checkpoint=trained['seg'] / 'best.pth', work_dir=tmp_path, **tiny['det'])
    unshifted = {'model.backbone.type': 'SwinAblation', 'model.backbone.shift': False}
    with pytest.raises(UserError, match=r'backbone\.shift'):
        evaluate(checkpoint=trained['seg'] / 'best.pth', work_dir=tmp_path, cfg_options=unshifted, **tiny['seg'])
    content = read(trained['seg'] / 'best.pth')
    content['state_dict']['decode_head.conv_seg.bias'][0] = torch.nan
    torch.save(content, tmp_path / 'diverged.pth')
    with pytest.raises(UserError, match='not finite'):
        load(tmp_path / 'diverged.pth')


@pytest.mark.parametrize(
    ('arguments', 'named'),
    [
        ('train cascade_swin_t_coco', 'swin-dense download coco'),
        ('train cascade_swin_t_lit', 'Did you mean cascade_swin_t_lite'),
        ('train cascade_swin_t_lite --data nowhere', 'nowhere'),
        ('train cascade_swin_t_lite --cfg-options modle.x=1', 'modle'),
        ('train {config} --data {data} --cfg-options model.neck.colour=1', 'colour'),
        ('train {config} --data {data} --device abacus', 'abacus'),
        ('train {config} --cfg-options train_dataloader.batchsize=4', 'batch_size'),
        ('train {config} --cfg-options model.test_cfg.rcnn.score_threshold=0.9', 'nms, score_thr'),
        ('train {config} --cfg-options optim_wrapper.optimizer.lr=1e-4x', '1e-4x'),
        ('train {config} --data {data} --cfg-options optim_wrapper.optimizer.type=Adamw', 'Adamw'),
        ('train upernet_swin_t_lite --data {data}', 'cascade_swin_t_lite'),
        ('test cascade_swin_t_lite missing.pth', 'missing.pth'),
    ],
)
def test_mistakes_end_with_a_short_message(tiny, tmp_path, monkeypatch, capsys, arguments, named):
    monkeypatch.chdir(tmp_path)
    assert main(arguments.format(**tiny['det']).split()) == 1
    message = capsys.readouterr().err
    assert named in message and len(message) < 500


def test_another_backbones_first_weights_are_checked_too(tiny, tmp_path):
    config = write_tiny_config('cascade_r50_coco', tmp_path)
    torch.save({'conv1.weight': torch.zeros(2, 3, 7, 7)}, tmp_path / 'partial.pth')
    start = {
        'model.backbone.init_cfg': dict(_delete_=True, type='Pretrained', checkpoint=str(tmp_path / 'partial.pth'))
    }
    with pytest.raises(UserError, match='Missing from the file'):
        train(config, tmp_path / 'run', data=tiny['det']['data'], iters=1, cfg_options=start)


@pytest.mark.parametrize('name', ['htcpp_swin_l_coco', 'upernet_swin_t_sliding_ade20k'])
def test_a_config_written_out_is_the_same_config(tmp_path, name):
    assert main(['config', name, str(tmp_path / 'mine.py')]) == 0
    assert read_config(tmp_path / 'mine.py').to_dict() == read_config(name).to_dict() | {'experiment_name': 'mine'}
    assert main(['config', name, str(tmp_path / 'mine.py')]) == 1


def test_a_size_may_be_given_as_a_list():
    key = 'test_dataloader.dataset.pipeline.1.scale'
    assert read_config('upernet_swin_t_lite', {key: [96, 64]}).test_dataloader.dataset.pipeline[1].scale == (96, 64)
