"""UperNet's head with logits at half the image's size, not a quarter, for thin classes."""

from typing import Any

from mmseg.models import UPerHead
from mmseg.registry import MODELS
from torch import Tensor, nn
from torch.nn import functional as F

from swin_dense.fast.seg.heads import FastUPerHead


@MODELS.register_module()
class FineUPerHead(UPerHead):
    """Before it classifies, it doubles the features' size, and learns a correction for each of the four places."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.detail = nn.ConvTranspose2d(self.channels, self.channels, 2, stride=2)

    def cls_seg(self, feat: Tensor) -> Tensor:
        smooth = F.interpolate(feat, scale_factor=2.0, mode='bilinear', align_corners=self.align_corners)
        return super().cls_seg((smooth + self.detail(feat)).relu_())


@MODELS.register_module()
class FastFineUPerHead(FineUPerHead, FastUPerHead):
    pass
