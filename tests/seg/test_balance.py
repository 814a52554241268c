import numpy as np
import pytest
import torch
from mmdet.structures.bbox import HorizontalBoxes
from torch.nn import functional as F

from swin_dense.det.crop import ObjectCrop
from swin_dense.seg.balance import BalancedLoss, ClassCrop


def test_the_loss_is_weighted_cross_entropy_plus_dice_over_the_classes_present():
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(2, 4, 9, 7, generator=generator)
    labels = torch.tensor([0, 1, 3, 255])[torch.randint(4, (2, 9, 7), generator=generator)]
    shares = [0.9, 0.07, 0.02, 0.01]
    entropy = F.cross_entropy(logits, labels, torch.tensor(shares) ** -0.35, ignore_index=255)
    chances, truth = logits.softmax(1).permute(1, 0, 2, 3)[:, labels != 255], labels[labels != 255]
    dice = [2 * chances[k, truth == k].sum() / (chances[k].sum() + (truth == k).sum()) for k in (0, 1, 3)]
    assert BalancedLoss(shares, loss_weight=0.4)(logits, labels) == pytest.approx(0.4 * (entropy + 1 - sum(dice) / 3))
    assert BalancedLoss(shares)(logits, torch.full_like(labels, 255)) == 0


def test_crops_find_what_is_rare():
    np.random.seed(0)
    image, labels = np.zeros((700, 900, 3), np.uint8), np.zeros((700, 900), np.uint8)
    labels[690:694, 20:24] = 1
    crops = [
        ClassCrop((32, 48), prob=1)(dict(img=image, gt_seg_map=labels, seg_fields=['gt_seg_map'])) for _ in range(40)
    ]
    assert {crop['img'].shape for crop in crops} == {(32, 48, 3)}
    assert 12 < sum(crop['gt_seg_map'].any() for crop in crops) < 28
    for _ in range(20):
        found = dict(gt_bboxes=HorizontalBoxes([[870.0, 300, 882, 310]]), gt_bboxes_labels=np.array([0]))
        crop = ObjectCrop((48, 32), prob=1)(dict(img=image, **found))
        assert crop['img'].shape == (32, 48, 3) and crop['gt_bboxes'].areas.tolist() == [120]
