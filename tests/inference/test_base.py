import io
import threading
import weakref
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

import swin_dense
from swin_dense.data.images import list_images
from swin_dense.errors import UserError
from tests.apis.colour_model import ColourModel
from tests.apis.test_tiling import objects, scene
from tests.cli.test_predict import picture, write, write_video


class Counting(ColourModel):
    def __init__(self, most=99):
        self.batches, self.most = [], most

    def infer(self, images):
        assert len({image.shape for image in images}) == 1
        if len(images) > self.most:
            raise MemoryError
        self.batches.append(len(images))
        return super().infer(images)


def test_every_form_of_an_image_gives_one_result(tmp_path):
    exif = Image.Exif()
    exif[274] = 6
    Image.fromarray(np.rot90(picture())).save(path := tmp_path / 'turned.png', exif=exif)
    tensor, content, model = torch.from_numpy(picture()).permute(2, 0, 1), path.read_bytes(), ColourModel()
    forms = [path, content, bytearray(content), io.BytesIO(content), Image.open(path), torch.from_numpy(picture())]
    forms += [tensor, tensor / 255, (tensor / 255).bfloat16(), (tensor / 255).requires_grad_()]
    results = [*map(model, forms), *model(torch.stack([tensor] * 2)), *model(iter([picture()]))]
    assert [objects(result) for result in results] == [objects(model(picture()))] * 13
    assert (results[0].source, results[1].source, len(results[0])) == (path, None, 2)


@pytest.mark.parametrize(
    ('source', 'options', 'message'),
    [
        (b'no image', {}, 'the bytes given: damaged'),
        (7, {}, 'not int'),
        ('.', {}, 'model.stream'),
        (torch.randn(3, 9, 9), {}, 'normalises by itself'),
        (picture(), {'score_threshold': 30}, '^`score_threshold` must'),
        (picture(), {'batch_size': 0}, '^`batch_size` must'),
        (picture(), {'max_detections': 2.5}, '^`max_detections` must'),
        (picture(), {'tile': 8}, 'Give `tile` at least'),
        (picture(), {'tile_overlap': None}, '^`tile_overlap` is a share'),
    ],
    ids=range(9),
)
def test_mistakes_are_named_as_in_python(source, options, message):
    with pytest.raises(UserError, match=message):
        ColourModel()(source, **options)


@pytest.mark.parametrize('tile', [None, 200])
def test_an_overlap_without_tiles_is_named(tile, monkeypatch):
    monkeypatch.setattr('swin_dense.inference.base.logger.warning', (warnings := []).append)
    ColourModel()(picture(), tile=tile, tile_overlap=0.4)
    assert len(warnings) == (tile is None)


def test_the_models_threshold_is_drawn_and_the_callers_also_drops():
    model = ColourModel()
    model.score_threshold = 0.1
    assert len(model(picture())) == len(model(picture()).above()) == 2
    assert np.array_equal(model(picture()).draw(), ColourModel()(picture()).draw(0.1))
    assert not np.array_equal(model(picture()).draw(), ColourModel()(picture()).draw())
    assert model(picture(), score_threshold=0.5).labels.tolist() == [0]
    shown = Image.open(io.BytesIO(model(picture())._repr_png_()))
    assert np.array_equal(shown, model(picture()).draw()) and replace(model(picture()), image=None)._repr_png_() is None


@pytest.mark.parametrize('tile', [None, 64])
def test_the_cap_keeps_the_surest_and_says_when_it_mattered(tile):
    result = ColourModel()(picture(), max_detections=1, tile=tile)
    assert result.labels.tolist() == [0] and result.capped
    assert not ColourModel()(picture(), max_detections=2, tile=tile).capped  # the second is below the threshold


@pytest.mark.parametrize('most', [99, 1])
def test_batches_change_no_result_and_no_order(most):
    images, model = (
        [scene(seed % 2, True)[::-1] if seed > 3 else scene(seed % 2, True) for seed in range(7)],
        Counting(most),
    )
    for tile in (None, 96):
        alone = [objects(ColourModel()(image, tile=tile)) for image in images]
        assert list(map(objects, model(images, tile=tile, batch_size=4))) == alone
    assert max(model.batches) == min(most, 4)


def test_a_stream_takes_folders_and_videos_and_passes_over_bad_files_on_request(tmp_path):
    write(tmp_path / 'a.png'), write(tmp_path / 'deep/d.png', 32), write_video(str(tmp_path / 'c.mp4'), 3)
    (tmp_path / 'b.png').write_text('no image')
    stream, bad = ColourModel().stream(tmp_path, batch_size=4), []
    assert next(stream).source == tmp_path / 'a.png'
    with pytest.raises(UserError, match=r'b\.png'):
        next(stream)
    results = ColourModel().stream(tmp_path, batch_size=4, on_error=lambda source, _: bad.append(source.name))
    found = [(result.source.name, result.frame, result.boxes[0, 0]) for result in results]
    assert found == [('a.png', None, 16), ('c.mp4', 0, 0), ('c.mp4', 1, 16), ('c.mp4', 2, 32), ('d.png', None, 32)]
    assert bad == ['b.png']


def test_a_camera_may_reuse_its_array():
    def camera(frame):
        for left in (0, 20, 40):
            frame[:] = picture(left)
            yield frame

    assert [result.boxes[0, 0] for result in ColourModel().stream(camera(picture()), batch_size=3)] == [0, 20, 40]


@pytest.mark.parametrize('name', ['in', 'a.mp4'])
def test_a_stream_holds_few_images_and_leaves_no_thread(tmp_path, name, capsys):
    write_video(str(tmp_path / 'a.mp4'), 40)
    for index in range(40):
        write(tmp_path / f'in/{index}.png')
    before, images, model = set(threading.enumerate()), [], ColourModel()
    model.reader = type('Watched', (), {'show': staticmethod(lambda image: image)})()
    model.reader.read = lambda source: images.append(weakref.ref(image := ColourModel.reader.read(source))) or image
    for index, _ in enumerate(model.stream(tmp_path / name, progress=True)):
        assert sum(image() is not None for image in images) <= 6
        if index == 30:
            break
    assert set(threading.enumerate()) <= before and '/40' in capsys.readouterr().err


@pytest.mark.parametrize('task', ['det', 'seg'])
def test_a_checkpoint_obeys_the_options(trained, tiny, task):
    changes = {'model.test_cfg.rcnn.score_thr': 0, 'max_detections': 4} if task == 'det' else {}
    model = swin_dense.load(trained[task] / 'last.pth', cfg_options=changes)
    image = model(next(path for path in list_images(tiny[task]['data']) if path.suffix == '.jpg')).image
    images = [image, image[::-1], image[:48], image[:, ::-1]]
    for alone, batched in zip(map(model, images), model(images, batch_size=4), strict=True):
        assert np.allclose(alone.boxes, batched.boxes, atol=1e-2) and np.array_equal(alone.label_map, batched.label_map)
        assert 0 < alone.uncertainty == pytest.approx(batched.uncertainty, abs=1e-4)
    half = swin_dense.load(trained[task] / 'last.pth', cfg_options=changes, precision='bf16')(image)
    assert 0 < abs(half.uncertainty - model(image).uncertainty) < 0.2
    if task == 'seg':
        with pytest.raises(UserError, match='`max_detections` is for detectors'):
            model(image, max_detections=5)
        return
    raised = swin_dense.load(trained[task] / 'last.pth', cfg_options=changes | {'max_detections': 9})(image)
    assert objects(model(image, max_detections=9)) == objects(raised) and len(raised) == 9
    assert len(model(image)) == 4


def test_a_checkpoint_brings_its_threshold_and_cocos_classes_their_ids(trained, tmp_path):
    from swin_dense.det import task

    content = torch.load(trained['det'] / 'last.pth')
    content['meta']['score_threshold'] = 0.62
    torch.save(content, tmp_path / 'a.pth')
    assert swin_dense.load(tmp_path / 'a.pth')(picture()).score_threshold == 0.62
    names = task.CocoDataset.METAINFO['classes']
    ids = dict(zip(names, task.default_category_ids(names), strict=True))
    assert (ids['person'], ids['stop sign'], ids['dog'], ids['toilet'], ids['toothbrush']) == (1, 13, 18, 70, 90)
