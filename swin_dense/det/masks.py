"""Training masks that stay small through resizing, flipping, cropping and padding."""

from typing import Any

import cv2
import mmcv
import numpy as np
import torch
from mmdet.structures.mask import BitmapMasks

from swin_dense.ops.roi_align import bin_matrix

Crop = tuple[np.ndarray, int, int]  # a mask inside its box, and the box's left and top
_PADDING = -1


class LazyMasks(BitmapMasks):
    """The same masks as `BitmapMasks`, without a full-size bitmap for each object.

    Those four transforms only choose rows and columns, so it is enough to note which row and column of the original
    image each present one shows. Any other transform is inherited, and draws the bitmaps first.
    """

    def __init__(self, crops: list[Crop], rows: np.ndarray, columns: np.ndarray) -> None:
        self.crops, self.rows, self.columns = crops, rows, columns
        self.height, self.width = len(rows), len(columns)

    @property
    def masks(self) -> np.ndarray:
        masks = np.zeros((len(self), self.height, self.width), np.uint8)
        for mask, crop in zip(masks, self.crops, strict=True):
            rows, columns, pixels = self._visible(crop)
            mask[np.ix_(rows, columns)] = pixels
        return masks

    def _visible(self, crop: Crop) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The present rows and columns that show `crop`, and its pixels there."""
        mask, left, top = crop
        rows = np.flatnonzero((self.rows >= top) & (self.rows < top + mask.shape[0]))
        columns = np.flatnonzero((self.columns >= left) & (self.columns < left + mask.shape[1]))
        return rows, columns, mask[self.rows[rows] - top].take(self.columns[columns] - left, axis=1)

    def __len__(self) -> int:
        return len(self.crops)

    def __getitem__(self, index: Any) -> 'LazyMasks':
        chosen = np.atleast_1d(np.arange(len(self))[np.asarray(index) if torch.is_tensor(index) else index])
        return LazyMasks([self.crops[position] for position in chosen], self.rows, self.columns)

    def rescale(self, scale: Any, interpolation: str = 'nearest') -> BitmapMasks:
        return self.resize(mmcv.rescale_size((self.width, self.height), scale)[::-1], interpolation)

    def resize(self, out_shape: tuple[int, int], interpolation: str = 'nearest') -> BitmapMasks:
        if interpolation != 'nearest':
            return super().resize(out_shape, interpolation)
        rows, columns = (
            cv2.resize(lines[None].astype(np.int32), (length, 1), interpolation=cv2.INTER_NEAREST)[0]
            for lines, length in zip((self.rows, self.columns), out_shape, strict=True)
        )
        return LazyMasks(self.crops, rows, columns)

    def flip(self, flip_direction: str = 'horizontal') -> 'LazyMasks':
        down, across = {'horizontal': (1, -1), 'vertical': (-1, 1), 'diagonal': (-1, -1)}[flip_direction]
        return LazyMasks(self.crops, self.rows[::down], self.columns[::across])

    def crop(self, bbox: np.ndarray) -> 'LazyMasks':
        x1, y1, x2, y2 = np.clip(bbox, 0, [self.width, self.height] * 2)
        return LazyMasks(self.crops, self.rows[y1 : max(y2, y1 + 1)], self.columns[x1 : max(x2, x1 + 1)])

    def pad(self, out_shape: tuple[int, int], pad_val: int = 0) -> BitmapMasks:
        if pad_val:
            return super().pad(out_shape, pad_val)
        rows, columns = (
            np.pad(lines, (0, length - len(lines)), constant_values=_PADDING)
            for lines, length in zip((self.rows, self.columns), out_shape, strict=True)
        )
        return LazyMasks(self.crops, rows, columns)

    @classmethod
    def cat(cls, masks: Any) -> BitmapMasks:
        return BitmapMasks.cat(masks)

    def crop_and_resize(
        self,
        bboxes: np.ndarray,
        out_shape: tuple[int, int],
        inds: np.ndarray,
        device: Any = 'cpu',
        interpolation: str = 'bilinear',
        binarize: bool = True,
    ) -> BitmapMasks:
        """The mask head's targets: RoIAlign of object `inds[i]` in `bboxes[i]`, as two small matrix products."""
        if not len(bboxes):
            return BitmapMasks([], *out_shape)
        x1, y1, x2, y2 = torch.as_tensor(bboxes, device=device).nan_to_num().unbind(1)
        down, across = bin_matrix(y1, y2, out_shape[0], self.height), bin_matrix(x1, x2, out_shape[1], self.width)
        targets = down.new_zeros(len(bboxes), *out_shape)
        with torch.autocast(down.device.type, enabled=False):
            for index in np.unique(inds):
                rows, columns, pixels = self._visible(self.crops[index])
                if pixels.size:
                    chosen = torch.as_tensor(np.flatnonzero(inds == index), device=device)
                    # The transforms keep the order of the lines, so the visible ones are one run.
                    mixed = down[chosen, :, rows[0] : rows[-1] + 1] @ torch.from_numpy(pixels).to(down)
                    targets[chosen] = mixed @ across[chosen, :, columns[0] : columns[-1] + 1].mT
        # An edge through the middle of a bin gives exactly one half, which rounding must not turn into background.
        return BitmapMasks((targets >= 0.5 - 1e-6 if binarize else targets).cpu().numpy(), *out_shape)
