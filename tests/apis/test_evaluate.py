import csv
import json
import shutil

import numpy as np
import pytest
import torch
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from swin_dense import Result, UserError, load
from swin_dense.apis import evaluate as module
from swin_dense.apis.evaluate import evaluate
from swin_dense.cli.main import main
from swin_dense.engine import report
from tests.apis.test_train_and_evaluate import rewritten
from tests.processes import read


def table(folder):
    with (folder / 'per_image.csv').open(encoding='utf-8-sig', newline='') as file:
        return list(csv.DictReader(file))


def changed(checkpoint, path, change):
    content = read(checkpoint)
    change(content['meta'])
    torch.save(content, path)
    return path


@pytest.mark.parametrize('task', ['det', 'seg'])
def test_a_checkpoint_alone_is_scored_as_in_its_run(tiny, trained, tmp_path, monkeypatch, task):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(report, '_SILENCES', (0, 0))
    assert evaluate(trained[task] / 'best.pth') == json.loads((trained[task] / 'metrics.json').read_bytes())
    folder = tmp_path / 'work_dirs' / tiny[task]['config'].stem / 'test'
    rows, classes = table(folder), json.loads((folder / 'per_class.json').read_bytes())
    assert len(rows) == 5 and all((tiny[task]['data'] / row['file']).is_file() for row in rows)
    unit = 'objects' if task == 'det' else 'pixels'
    assert sum(int(row[unit]) for row in rows) == sum(row[unit] for row in classes.values())
    assert (folder / 'results.json').exists() == (task == 'det')
    log = (folder / 'log.txt').read_text()
    assert 'evaluating: 40% of the images' in log and 'Weakest class: ' in log


@pytest.mark.parametrize(
    'own_id', [lambda number: 900 - 7 * number, lambda number: f'{number:03}' if number % 2 else f'n{number}']
)
def test_results_have_the_annotations_own_ids(tiny, trained, tmp_path, own_id):
    def renumber(content):
        for key, name in (('images', 'image_id'), ('categories', 'category_id')):
            for record, field in [(x, 'id') for x in content[key]] + [(x, name) for x in content['annotations']]:
                record[field] = own_id(record[field])

    data = rewritten(tiny['det']['data'], tmp_path / 'data', renumber)
    metrics = evaluate(trained['det'] / 'best.pth', work_dir=tmp_path, data=data)
    truth, model = COCO(data / 'annotations/instances_val2017.json'), load(trained['det'] / 'best.pth')
    found = truth.loadRes(str(tmp_path / 'results.json'))
    for image in truth.imgs.values():
        result, entries = model(data / 'val2017' / image['file_name']), found.imgToAnns[image['id']]
        assert [truth.cats[x['category_id']]['name'] for x in entries] == [model.class_names[i] for i in result.labels]
        np.testing.assert_array_equal(list(map(found.annToMask, entries)), result.masks)
    assert {row['image_id'].lstrip("'") for row in table(tmp_path)} == set(map(str, truth.imgs))
    if isinstance(own_id(1), int):
        evaluator = COCOeval(truth, found, 'bbox')
        evaluator.evaluate(), evaluator.accumulate(), evaluator.summarize()
        assert evaluator.stats[1] == pytest.approx(metrics['bbox_mAP_50'], abs=1e-3)


def test_tiles_and_precision_give_what_predict_gives(tiny, trained, tmp_path):
    checkpoint, data = trained['det'] / 'best.pth', tiny['det']['data']
    options = ['--work-dir', str(tmp_path), '--tile', '64', '--precision', 'bf16']
    assert main(['test', str(tiny['det']['config']), *options, str(checkpoint), '--data', str(data)]) == 0
    row, entries = table(tmp_path)[0], json.loads((tmp_path / 'results.json').read_bytes())
    scores = [entry['score'] for entry in entries if entry['image_id'] == int(row['image_id'])]

    def predicted(**options):
        return pytest.approx(load(checkpoint, **options)(data / row['file']).scores.tolist(), abs=1e-6)

    assert scores == predicted(cfg_options={'tile': 64}, precision='bf16')
    assert scores != predicted(cfg_options={'tile': 64})
    assert scores != predicted(precision='bf16')


def test_pictures_use_the_stored_threshold_and_the_report_the_best(trained, tmp_path, monkeypatch):
    used, draw = [], Result.draw
    monkeypatch.setattr(Result, 'draw', lambda self, threshold: used.append(threshold) or draw(self, threshold))
    checkpoint = changed(
        trained['det'] / 'best.pth', tmp_path / 'a.pth', lambda meta: meta.update(score_threshold=0.77)
    )
    best = evaluate(checkpoint, work_dir=tmp_path, show_dir=tmp_path / 'shown')['score_threshold']
    assert used == [0.77] * 5 + [best] * 5
    assert f'--score-threshold {best}' in (tmp_path / 'log.txt').read_text()


def test_a_configs_own_data_set_is_built_once_and_gives_its_ids(tiny, trained, tmp_path, monkeypatch):
    def renumber(content):
        for record, field in [(x, 'id') for x in content['categories']] + [
            (x, 'category_id') for x in content['annotations']
        ]:
            record[field] += 50

    data, built, build = rewritten(tiny['det']['data'], tmp_path / 'data', renumber), [], module.build_dataset
    monkeypatch.setattr(module, 'build_dataset', lambda *arguments: built.append(1) or build(*arguments))
    own = dict(type='CocoDataset', data_root=str(data), ann_file='annotations/instances_val2017.json', test_mode=True)
    own |= dict(data_prefix=dict(img='val2017'), metainfo=dict(classes=('disc', 'square', 'star')))
    options = {f'test_dataloader.dataset.{key}': value for key, value in own.items()}
    evaluate(tiny['det']['config'], trained['det'] / 'best.pth', tmp_path, cfg_options=options)
    assert len(built) == 1
    assert {entry['category_id'] for entry in json.loads((tmp_path / 'results.json').read_bytes())} <= {51, 52, 53}


def test_a_stored_config_is_not_trusted(trained, tmp_path, monkeypatch):
    def plant(meta):
        meta['config'].update(experiment_name='../../out', work_dir=str(tmp_path / 'out'))
        meta['config']['custom_hooks'] = meta['config']['test_evaluator'] = [dict(type='NoSuchPart')]

    (place := tmp_path / 'here').mkdir()
    monkeypatch.chdir(place)
    evaluate(changed(trained['seg'] / 'best.pth', place / 'a.pth', plant))
    assert [path.parents[2].name for path in tmp_path.rglob('metrics.json')] == ['work_dirs']
    with pytest.raises(UserError, match='Add --data'):
        evaluate(changed(place / 'a.pth', place / 'b.pth', lambda meta: meta['config'].pop('data')))


@pytest.mark.parametrize('name', ['results.json', 'per_image.csv', 'errors.json'])
def test_a_users_file_stays(trained, tmp_path, name):
    run = shutil.copytree(trained['det'], tmp_path / 'run', ignore=shutil.ignore_patterns('.*'))
    (run / name).write_text('mine')
    with pytest.raises(UserError, match=name):
        evaluate(run / 'best.pth', work_dir=run)
    assert (run / name).read_text() == 'mine'


def test_wrong_calls_are_refused(trained, capsys):
    with pytest.raises(UserError, match='--tile'):
        evaluate(trained['det'] / 'best.pth', tile=-1)
    assert main(['test', str(trained['det'] / 'config.py')]) == 1
    assert 'Name the checkpoint' in capsys.readouterr().err
