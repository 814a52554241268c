"""Giving rare and thin classes their say, in the loss and in the crops."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from mmseg.datasets.transforms import RandomCrop
from mmseg.registry import MODELS, TRANSFORMS
from torch import Tensor, nn
from torch.nn import functional as F


@MODELS.register_module()
class BalancedLoss(nn.Module):
    """Cross-entropy that weighs a class by its share of the pixels to the `power`, plus soft Dice.

    `class_shares` is filled in from the data folder. A `class_weight` takes the place of the weights that follow.
    """

    loss_name = 'loss_ce'

    def __init__(
        self,
        class_shares: Sequence[float] | None = None,
        class_weight: Sequence[float] | None = None,
        power: float = -0.35,
        dice_weight: float = 1.0,
        loss_weight: float = 1.0,
    ) -> None:
        super().__init__()
        weights = class_weight or (class_shares and [max(share, 1e-4) ** power for share in class_shares])
        self.register_buffer('weights', torch.tensor(weights, dtype=torch.float32) if weights else None, False)
        self.dice_weight, self.loss_weight = dice_weight, loss_weight

    def forward(self, logits: Tensor, labels: Tensor, weight: Tensor | None = None, ignore_index: int = 255) -> Tensor:
        """`logits` is (B, classes, H, W). `labels` and a pixel sampler's `weight` are (B, H, W)."""
        counted = (labels != ignore_index) * (1.0 if weight is None else weight)
        labels, logs = torch.where(labels != ignore_index, labels, 0), F.log_softmax(logits.float(), 1)
        of_truth = logs.gather(1, labels[:, None])[:, 0]
        weights = counted if self.weights is None else counted * self.weights[labels]  # type: ignore[index]
        entropy = -(of_truth * weights).sum() / weights.sum().clamp(min=1e-6)

        def by_class(values: Tensor) -> Tensor:
            return logs.new_zeros(logs.shape[1]).index_add(0, labels.flatten(), values.flatten())

        true, common = by_class(counted), by_class(of_truth.exp() * counted)
        predicted = (logs.exp() * counted[:, None]).sum((0, 2, 3))
        # Only the classes in the batch count, or Dice would mostly teach the absence of the others.
        dice = ((1 - 2 * common / (true + predicted).clamp(min=1e-6)) * (true > 0)).sum() / (true > 0).sum().clamp(
            min=1
        )
        return self.loss_weight * (entropy + self.dice_weight * dice)


@TRANSFORMS.register_module()
class ClassCrop(RandomCrop):
    """With the chance `prob`, the crop holds a pixel of a class that is drawn evenly from those in the image."""

    def __init__(self, crop_size: tuple[int, int], prob: float = 0.67, ignore_index: int = 255) -> None:
        super().__init__(crop_size, ignore_index=ignore_index)
        self.prob = prob

    def crop_bbox(self, results: dict) -> Any:
        labels = results['gt_seg_map']
        step = max(1, min(labels.shape) // 512)  # A sample of a huge map will do.
        coarse = labels[::step, ::step]
        classes = np.setdiff1d(np.flatnonzero(np.bincount(coarse.ravel())), self.ignore_index)
        if np.random.rand() >= self.prob or not len(classes):
            return super().crop_bbox(results)
        pixel = np.unravel_index(np.random.choice(np.flatnonzero(coarse == np.random.choice(classes))), coarse.shape)
        corner = step * np.array(pixel) - np.random.randint(self.crop_size)
        top, left = corner.clip(0, np.maximum(np.subtract(labels.shape, self.crop_size), 0)).tolist()
        return top, top + self.crop_size[0], left, left + self.crop_size[1]
