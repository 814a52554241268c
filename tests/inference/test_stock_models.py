"""With the same weights, stock configs predict here what they predict through `mmdet.apis` and `mmseg.apis`."""

import numpy as np
import pytest
import torch
from mmengine.registry import DefaultScope
from PIL import Image

import swin_dense
from swin_dense.data.synthetic import make_scene
from tests.helpers import randomise
from tests.stock import narrowed


@pytest.fixture
def image(tmp_path):
    Image.fromarray(make_scene(np.random.default_rng(0), (75, 110))[0]).save(tmp_path / 'scene.png')
    return str(tmp_path / 'scene.png')


def both(name, create, infer, image, folder, fast=True):
    """Our result and theirs, from a checkpoint that holds nothing but their weights."""
    config = narrowed(name)
    config.dump(folder / 'stock.py')
    with DefaultScope.overwrite_default_scope(config.default_scope):
        stock = randomise(create(str(folder / 'stock.py'), device='cpu'))
        for key, value in stock.state_dict().items():
            if key.endswith(('query_feat.weight', 'decode_head.cls_embed.weight')):
                value *= 30  # or all queries would agree
        torch.save({'state_dict': stock.state_dict()}, folder / 'stock.pth')
        theirs = infer(stock, image)
    return swin_dense.load(folder / 'stock.pth', folder / 'stock.py', 'cpu', {'fast': fast})(image), theirs


@pytest.mark.parametrize(
    ('name', 'fast'),
    [('mask_rcnn', True), ('mask_rcnn', False), ('retinanet', True), ('dino', True), ('mask2former', True)],
)
def test_detectors(name, fast, image, tmp_path):
    from mmdet.apis import inference_detector, init_detector

    ours, theirs = both(name, init_detector, inference_detector, image, tmp_path, fast)
    order = np.argsort(-ours.scores, kind='stable')
    found = theirs.pred_instances[theirs.pred_instances.scores.argsort(descending=True, stable=True)]
    assert len(found) >= 10 and found.scores[9] > 0
    np.testing.assert_allclose(ours.scores[order], found.scores, atol=1e-4)
    np.testing.assert_array_equal(ours.labels[order], found.labels)
    np.testing.assert_allclose(ours.boxes[order], found.bboxes, atol=0.01)
    assert (ours.rles is not None) == ('masks' in found) == name.startswith('mask')
    if ours.rles:
        assert (ours.masks[order] != found.masks.numpy()).sum() <= 1e-3 * found.masks.sum() > 0


def test_mask2former_segmenter(image, tmp_path):
    from mmseg.apis import inference_model, init_model

    ours, theirs = both('seg_mask2former', init_model, inference_model, image, tmp_path)
    assert len(np.unique(ours.label_map)) > 1
    assert (ours.label_map != theirs.pred_sem_seg.data[0].numpy()).mean() < 1e-3
