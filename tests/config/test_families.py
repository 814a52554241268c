"""Stock configs are fitted to the user's classes and data, whatever their family."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from mmengine.structures import InstanceData

from swin_dense import UserError
from swin_dense.apis.build import build_model
from swin_dense.apis.initialise import initialise
from swin_dense.config.task import task_of
from tests.helpers import randomise
from tests.stock import narrowed, stock_config

BOXES_ONLY = SimpleNamespace(task='boxes', root='mine', splits={'train': [SimpleNamespace(mask_path=None)]})


def fitted(config, count, **settings):
    config = stock_config(config) if isinstance(config, str) else config
    config.merge_from_dict(settings)
    task_of(config).fit_classes(config, count)
    return config


@pytest.mark.parametrize(
    ('name', 'kind', 'without_masks'),
    [
        ('mask2former', 'instances', None),
        ('mmdet::condinst/condinst_r50_fpn_ms-poly-90k_coco_instance.py', 'instances', None),
        ('mmdet::rtmdet/rtmdet-ins_tiny_8xb32-300e_coco.py', 'instances', None),
        ('mmdet::scnet/scnet_r50_fpn_1x_coco.py', 'instances', None),
        ('mmdet::boxinst/boxinst_r50_fpn_ms-90k_coco.py', 'instances', 'instances'),
        ('mmdet::ms_rcnn/ms-rcnn_r50_fpn_1x_coco.py', 'instances', 'boxes'),
        ('dino', 'boxes', 'boxes'),
    ],
)
def test_outputs_with_and_without_mask_labels(name, kind, without_masks):
    config = stock_config(name)
    task = task_of(config)
    assert task.kind(config) == kind
    if without_masks:
        task.fit_training_data(config, BOXES_ONLY)
        assert task.kind(config) == without_masks
    else:
        with pytest.raises(UserError, match='learns from masks, and mine has boxes only'):
            task.fit_training_data(config, BOXES_ONLY)


def test_parts_with_their_own_classes_keep_them():
    head = fitted('mmdet::scnet/scnet_r50_fpn_1x_coco.py', 3).model.roi_head
    assert [part.num_classes for part in (*head.bbox_head, head.glbctx_head, head.semantic_head)] == [3, 3, 3, 3, 183]
    model = fitted('mmseg::stdc/stdc1_4xb12-80k_cityscapes-512x1024.py', 3).model
    assert [head.num_classes for head in model.auxiliary_head] == [3, 3, 2]
    with pytest.raises(UserError, match='one class only'):
        fitted('mmdet::rpn/rpn_r50_fpn_1x_coco.py', 3)


def test_class_weights_follow_the_classes():
    assert fitted('mask2former', 2).model.panoptic_head.loss_cls.class_weight == [1, 1, 0.1]
    cgnet, key = 'mmseg::cgnet/cgnet_fcn_4xb4-60k_cityscapes-680x680.py', 'model.decode_head.loss_decode.class_weight'
    assert fitted(cgnet, 3).model.decode_head.loss_decode.class_weight == [1, 1, 1]
    assert fitted(cgnet, 3, **{key: [1, 2, 5]}).model.decode_head.loss_decode.class_weight == [1, 2, 5]
    with pytest.raises(UserError, match='has 2 entries, but needs 3'):
        fitted(cgnet, 3, **{key: [1, 2]})


def test_class_weights_leave_ignored_pixels_out():
    from mmseg.models import CrossEntropyLoss

    import swin_dense.seg  # noqa: F401

    logits, labels = torch.randn(2, 3, 4, 4), torch.tensor([0, 1, 2, 255]).expand(2, 4, 4)
    expected = F.cross_entropy(logits, labels, torch.tensor([1.0, 2, 5]), ignore_index=255)
    torch.testing.assert_close(CrossEntropyLoss(class_weight=[1, 2, 5])(logits, labels, ignore_index=255), expected)


@pytest.mark.parametrize(('count', 'outputs'), [(2, 1), (3, None)])
def test_one_output_serves_two_classes_only(count, outputs):
    config = fitted(
        'mmseg::fcn/fcn_r18-d8_4xb2-80k_cityscapes-512x1024.py', count, **{'model.decode_head.out_channels': 1}
    )
    assert config.model.decode_head.get('out_channels') == outputs


def test_detections_are_capped_where_each_family_looks():
    assert fitted('mask2former', 3, max_detections=250).model.test_cfg.max_per_image == 250
    assert fitted('mask2former', 2, max_detections=250).model.test_cfg.max_per_image == 200
    assert fitted('mmdet::detr/detr_r50_8xb2-150e_coco.py', 3, max_detections=250).model.test_cfg.max_per_img == 100
    test = fitted('mask_rcnn', 3, max_detections=300).model.test_cfg
    assert (test.rcnn.max_per_img, test.rpn.max_per_img, test.rpn.nms_pre) == (300, 1500, 1500)


def test_masks_without_boxes_get_their_own():
    masks = torch.zeros(1, 8, 9, dtype=torch.bool)
    masks[0, 2:5, 3:9] = True
    found = InstanceData(masks=masks, bboxes=torch.zeros(1, 4), scores=torch.ones(1), labels=torch.zeros(1))
    result = task_of(stock_config('dino')).to_result(SimpleNamespace(pred_instances=found), ['a'])
    assert result.boxes.tolist() == [[3, 2, 9, 5]]


@pytest.mark.parametrize(
    ('name', 'layers'),
    [
        ('retinanet', ('retina_cls.',)),
        ('dino', ('cls_branches.', 'label_embedding.')),
        ('mask2former', ('cls_embed.',)),
    ],
)
@pytest.mark.parametrize('classes', ['xyz', 'xy'])
def test_other_classes_reset_their_layers_and_no_others(tmp_path, name, layers, classes):
    stored = randomise(build_model(fitted(narrowed(name), 3))).state_dict()
    torch.save({'state_dict': stored, 'meta': {'dataset_meta': {'classes': list('abc')}}}, tmp_path / 'abc.pth')
    config = fitted(narrowed(name), len(classes), load_from=str(tmp_path / 'abc.pth'))
    initialise(model := build_model(config), config, classes)
    reset = [key for key, value in model.state_dict().items() if not torch.equal(value, stored[key])]
    assert reset == [key for key in stored if any(layer in key for layer in layers)]


def test_a_box_outside_the_image_has_an_empty_mask():
    from mmdet.models.roi_heads.mask_heads import fcn_mask_head

    import swin_dense.det  # noqa: F401

    masks, _ = fcn_mask_head._do_paste_mask(torch.ones(1, 1, 4, 4), torch.tensor([[2.0, 30, 6, 40]]), 10, 10)
    assert masks.shape == (1, 10, 10) and not masks.any()
