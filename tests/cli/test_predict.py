import argparse
import json
import os
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO

import swin_dense
from swin_dense.cli import predict as command
from swin_dense.errors import UserError
from tests.apis.colour_model import ColourModel


@pytest.fixture
def predict(tmp_path, monkeypatch):
    """Runs the command in an empty folder. The checkpoint argument names the stand-in model's task."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(vars(swin_dense), 'load', lambda task, **_: ColourModel(task))
    parser = argparse.ArgumentParser()
    command.add_arguments(parser)
    return lambda line: command.run(parser.parse_args(line.split()))


def picture(left=16):
    image = np.zeros((96, 160, 3), np.uint8)
    image[16:48, left : left + 48, 0] = image[64:80, 128:144, 2] = 255
    return image


def write(name, left=16):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(picture(left)).save(name)


def write_video(name, frames=4, codec='mp4v'):
    writer = cv2.VideoWriter(name, cv2.VideoWriter.fourcc(*codec), 12, (160, 96))
    for index in range(frames):
        writer.write(picture(16 * (index % 4))[..., ::-1].copy())
    writer.release()


def read(name):
    return json.loads(Path(name).read_text())


@pytest.mark.parametrize('tiling', ['', '--tile 40'])
def test_pycocotools_reads_the_results(predict, tiling):
    write('a.png')
    assert predict(f'instances a.png --out out {tiling}') == 0
    coco = COCO('out/images.json').loadRes('out/results.json')
    (found,) = coco.anns.values()  # blue scores below the threshold
    assert found['bbox'] == [16, 16, 48, 32]
    assert coco.cats[found['category_id']] == {'id': 7, 'name': 'red'}
    assert coco.imgs[found['image_id']]['file_name'] == 'a.png'
    assert np.array_equal(coco.annToMask(found), picture()[..., 0] > 0)
    assert cv2.imread('out/a.overlay.jpg').shape == (96, 160, 3)


def test_the_threshold_selects_objects(predict):
    write('a.png')
    predict('boxes a.png --out out --score-threshold 0.1')
    assert [entry['category_id'] for entry in read('out/results.json')] == [7, 20]


def test_label_maps_hold_the_labels(predict):
    write('a.png')
    assert predict('semantic a.png --out out') == 0
    assert np.array_equal(Image.open('out/a.labels.png'), picture().argmax(axis=2))
    assert read('out/images.json')['categories'][2] == {'id': 2, 'name': 'blue'}


def test_inputs_of_one_stem_keep_their_own_outputs(predict):
    names = ['in/a.png', 'in/a.bmp', 'in/a-2.png', 'in/deep/a.png', 'other/A.PNG']
    for index, name in enumerate(names):
        write(name, index)
    predict('semantic in other/A.PNG in/a.png --out out')
    records = read('out/images.json')['images']
    assert len({record['overlay'].lower() for record in records}) == len(records) == 5
    for record in records:
        expected = picture(names.index(record['file_name'])).argmax(axis=2)
        assert np.array_equal(Image.open(f'out/{record["labels"]}'), expected)


def test_inputs_survive_and_outputs_are_not_taken_for_inputs(predict):
    write('a.jpg')
    write('a.overlay.jpg')
    before = {path: path.read_bytes() for path in Path().iterdir()}
    predict('semantic a.jpg a.overlay.jpg --out .')
    assert {path: path.read_bytes() for path in before} == before
    predict('semantic . --out out')
    assert [record['file_name'] for record in read('out/images.json')['images']] == ['a.jpg']


def test_bad_files_are_named_and_the_rest_go_on(predict, capsys):
    write('in/z.png')
    write_video('whole.avi', 40, 'MJPG')
    bad = {'empty.jpg': b'', 'cut.png': Path('in/z.png').read_bytes()[:90], 'text.mp4': b'hello', 'empty.mkv': b''}
    bad['cut.avi'] = Path('whole.avi').read_bytes()[: os.path.getsize('whole.avi') // 2]
    for name, content in bad.items():
        Path('in', name).write_bytes(content)
    assert predict('instances in --out out') == 1
    errors = capsys.readouterr().err
    assert all(name in errors for name in bad)
    assert '5 of 6' in errors
    assert sorted(os.listdir('out')) == ['cut.overlay.mp4', 'images.json', 'results.json', 'z.overlay.jpg']


@pytest.mark.parametrize('stem', ['clip', 'é%d'])
def test_a_video_is_predicted_frame_by_frame(predict, stem):
    write_video('clip.mp4')
    Path('clip.mp4').rename(f'{stem}.mp4')
    assert predict(f'instances {stem}.mp4 --out out') == 0
    frames = {record['id']: record['frame'] for record in read('out/images.json')['images']}
    lefts = {frames[entry['image_id']]: entry['bbox'][0] for entry in read('out/results.json')}
    assert lefts == {0: 0, 1: 16, 2: 32, 3: 48}
    overlay = cv2.VideoCapture(f'out/{stem}.overlay.mp4')
    assert (overlay.get(cv2.CAP_PROP_FRAME_COUNT), overlay.get(cv2.CAP_PROP_FPS)) == (4, 12)
    assert overlay.read()[1][72, 136].argmax() == 0  # still blue

    predict(f'semantic {stem}.mp4 --out maps')
    assert len(os.listdir(f'maps/{stem}.frames')) == 4


@pytest.mark.parametrize(
    ('line', 'message'),
    [
        ('absent.jpg --out out', 'absent.jpg'),
        ('empty --out out', 'empty holds no images'),
        ('images.json --out .', 'would be replaced'),
        ('a.png --out a.png', 'is a file'),
        ('a.png --out out --tile 0', '--tile'),
        ('a.png --out out --score-threshold 30', '--score-threshold'),
    ],
)
def test_mistakes_are_named(predict, line, message):
    write('a.png')
    Path('empty').mkdir()
    Path('images.json').touch()
    with pytest.raises(UserError, match=message):
        predict(f'boxes {line}')
