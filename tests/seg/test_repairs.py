import torch
from mmseg.models.losses import accuracy as stock_accuracy

from swin_dense.seg.repairs import accuracy


def test_accuracy_is_mmsegs():
    torch.manual_seed(0)
    logits, labels = torch.randn(2, 3, 9, 7), torch.randint(4, (2, 9, 7))
    torch.testing.assert_close(accuracy(logits, labels, 3), stock_accuracy(logits, labels, ignore_index=3)[0])
