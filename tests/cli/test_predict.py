import argparse
import errno
import json
import os
import shutil
import signal
from pathlib import Path

import av
import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image
from pycocotools.coco import COCO

from swin_dense.cli import predict as command
from swin_dense.errors import Stopped, UserError
from swin_dense.files import MANIFEST
from tests.apis.colour_model import ColourModel


@pytest.fixture
def predict(tmp_path, monkeypatch):
    """Runs the command in an empty folder. The checkpoint argument names the stand-in model's task."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(command, 'load_model', lambda task, *_: ColourModel(task))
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


def test_a_cap_that_costs_objects_is_named(predict, capsys):
    write('a.png')
    predict('boxes a.png --out out --max-detections 2')
    assert not capsys.readouterr().err
    predict('boxes a.png --out out --max-detections 1')
    assert '1 of 1 images hit the cap of 1 detections, such as a.png' in capsys.readouterr().err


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
    written = {MANIFEST, 'cut.overlay.mp4', 'images.csv', 'images.json', 'results.json', 'z.overlay.jpg'}
    assert set(os.listdir('out')) == written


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
        ('a.png --out out --tile 8', '--tile'),
        ('a.png --out out --score-threshold 30', '--score-threshold'),
    ],
)
def test_mistakes_are_named(predict, line, message):
    write('a.png')
    Path('empty').mkdir()
    Path('images.json').touch()
    with pytest.raises(UserError, match=message):
        predict(f'boxes {line}')


@pytest.mark.parametrize(
    ('task', 'name'),
    [('boxes', 'results.json'), ('boxes', 'images.json'), ('boxes', 'b.overlay.jpg'), ('semantic', 'b.labels.png')],
)
@pytest.mark.parametrize('earlier_run', [False, True])
def test_the_users_file_stops_the_run_before_it_starts(predict, task, name, earlier_run):
    write('in/a.png'), write('in/b.png'), Path('out').mkdir()
    if earlier_run:
        predict(f'{task} in/b.png --out out')
    Path('out', name).write_text('{"mine": 1}')
    with pytest.raises(UserError, match=name):
        predict(f'{task} in --out out')
    assert Path('out', name).read_text() == '{"mine": 1}' and not Path('out/a.overlay.jpg').exists()


@pytest.mark.parametrize('task', ['boxes', 'semantic'])
@pytest.mark.parametrize('manifest', [True, False])
def test_earlier_output_is_replaced_after_a_move(predict, task, manifest):
    write('in/a.png'), write('in/deep/b.png'), write_video('in/c.mp4')
    predict(f'{task} in --out first')
    shutil.copytree('first', 'out', ignore=None if manifest else shutil.ignore_patterns('.*'))
    write('in/a.png', left=50)
    assert predict(f'{task} in/a.png --out out') == predict(f'{task} in --out out') == 0
    assert Path('out/a.overlay.jpg').read_bytes() != Path('first/a.overlay.jpg').read_bytes()


def test_skipped_files_are_named(predict, capsys):
    write('in/a.gif'), Path('in/b.heic').touch()
    assert predict('boxes in --out out') == 0
    assert 'b.heic' in capsys.readouterr().err and Path('out/a.overlay.jpg').exists()


def before_call(monkeypatch, number, action):
    calls, usual = iter(range(1, 99)), ColourModel.infer
    monkeypatch.setattr(ColourModel, 'infer', lambda *both: (next(calls) == number and action()) or usual(*both))


def test_an_image_that_the_model_fails_on_does_not_end_the_run(predict, monkeypatch, capsys):
    write('in/a.png'), write('in/b.png')
    before_call(monkeypatch, 1, lambda: np.empty(2**60, np.uint8))
    assert predict('boxes in --out out') == 1
    assert 'a.png: Unable to allocate' in capsys.readouterr().err
    assert [record['file_name'] for record in read('out/images.json')['images']] == ['in/b.png']


def test_sigterm_keeps_what_was_finished(predict, monkeypatch):
    write('in/a.png'), write_video('in/b.mp4')
    before_call(monkeypatch, 4, lambda: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(Stopped):
        predict('boxes in --out out')
    assert len(read('out/images.json')['images']) == len(read('out/results.json')) == 3
    assert cv2.VideoCapture('out/b.overlay.mp4').get(cv2.CAP_PROP_FRAME_COUNT) == 2


@pytest.mark.skipif(not os.path.exists('/dev/full'), reason='needs a device that is always full')
def test_a_failed_video_write_is_an_error(predict, monkeypatch):
    write_video('a.mp4')
    usual = Path.open
    monkeypatch.setattr(
        Path, 'open', lambda path, *a, **k: usual(Path('/dev/full') if '.mp4.' in path.name else path, *a, **k)
    )
    with pytest.raises(UserError, match=rf'a\.overlay\.mp4: .*{os.strerror(errno.ENOSPC)}'):
        predict('boxes a.mp4 --out out')
    assert not Path('out/a.overlay.mp4').exists()


@pytest.mark.parametrize(('name', 'codec'), [('a.mp4', 'mp4v'), ('a.avi', 'MJPG')])
def test_damage_in_the_middle_of_a_video_is_named(predict, capsys, name, codec):
    writer = cv2.VideoWriter(name, cv2.VideoWriter.fourcc(*codec), 12, (160, 96))
    for frame in np.random.default_rng(0).integers(0, 100, (21, 96, 160, 3), np.uint8):
        writer.write(frame)
    writer.release()
    assert predict(f'boxes {name} --out out') == 0
    content = bytearray(Path(name).read_bytes())
    content[len(content) // 2 : len(content) // 2 + 1000] = bytes(1000)
    Path(name).write_bytes(content)
    assert predict(f'boxes {name} --out out') == 1
    assert f'{name}: damaged near frame' in capsys.readouterr().err


def test_a_turned_video_of_odd_size_is_read_as_opencv_shows_it(predict):
    with av.open('a.mov', 'w') as video:
        stream = video.add_stream('png', 12)
        stream.codec_context.width, stream.codec_context.height, stream.codec_context.pix_fmt = 159, 95, 'rgb24'
        stream.set_display_rotation(-90)
        video.mux(stream.encode(av.VideoFrame.from_ndarray(picture()[:95, :159].copy(), 'rgb24')) + stream.encode())
    assert predict('semantic a.mov --out out') == 0
    shown = cv2.VideoCapture('a.mov').read()[1][..., ::-1]
    assert np.array_equal(Image.open('out/a.frames/000000.labels.png'), shown.argmax(axis=2))
    assert cv2.VideoCapture('out/a.overlay.mp4').read()[1].shape == (159, 95, 3)


@pytest.mark.parametrize('turn', [1, 6])
def test_a_label_map_keeps_its_georeferencing(predict, turn):
    geo = {33550: (10.0, 10.0, 0.0), 33922: (0.0, 0.0, 0.0, 5e5, 4e6, 0.0), 34735: (1, 1, 0, 1, 3072, 0, 1, 32633)}
    tags = [(code, 'H' if code == 34735 else 'd', len(value), value) for code, value in geo.items()]
    tags += [(34737, 's', 0, 'WGS 84|'), (274, 'H', 1, turn)]
    tifffile.imwrite('a.tif', picture(), extratags=tags, byteorder='>')
    assert predict('semantic a.tif --out out --tile 64') == 0
    with Image.open(f'out/{read("out/images.json")["images"][0]["geotiff"]}') as labels:
        assert {code: labels.tag_v2[code] for code in (*geo, 34737)} == geo | {34737: 'WGS 84|'}
        assert np.array_equal(labels, picture().argmax(axis=2))
