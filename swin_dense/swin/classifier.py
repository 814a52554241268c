"""Swin as an image classifier, which lets ImageNet logits check the backbone and its weights."""

from typing import Any

from torch import Tensor, nn

from swin_dense.swin.archs import find_arch
from swin_dense.swin.model import SwinTransformer


class _ClassifierBackbone(SwinTransformer):
    def shift_for(self, grid: Tensor) -> int:
        """The classifiers were trained without a shift on maps that fit in one window."""
        return 0 if min(grid.shape[1:3]) <= self.window_size else super().shift_for(grid)


class SwinClassifier(nn.Module):
    """Maps normalised (B, 3, H, W) images to (B, num_classes) logits. Other arguments go to the backbone."""

    def __init__(self, arch: str = 'tiny', num_classes: int = 1000, window_size: int = 7, **backbone: Any) -> None:
        super().__init__()
        arguments = find_arch(arch)._asdict() | backbone
        self.backbone = _ClassifierBackbone(
            window_size=window_size, out_indices=[len(arguments['depths']) - 1], **arguments
        )
        self.head = nn.Linear(self.backbone.out_channels[0], num_classes)

    def forward(self, images: Tensor) -> Tensor:
        (features,) = self.backbone(images)
        return self.head(features.mean((2, 3)))
