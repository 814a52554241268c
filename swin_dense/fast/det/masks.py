"""Training masks that stay small through resizing, flipping, cropping and padding."""

from typing import Any, cast

import cv2
import mmcv
import numpy as np
import torch
from mmdet.structures.mask import BitmapMasks
from torch import Tensor
from torchvision.ops import roi_align

from swin_dense.fast.accelerator.transfer import upload
from swin_dense.ops.roi_align import bin_matrix

Crop = tuple[np.ndarray, int, int]  # a mask inside its box, and the box's left and top
_PADDING = -1
_MOST_DRAWN_PIXELS = 2**26
# An edge through the middle of a bin gives exactly one half, which rounding must not turn into background.
_HALF = 0.5 - 1e-6


class LazyMasks(BitmapMasks):
    """The same masks as `BitmapMasks`, without a full-size bitmap for each object.

    Those four transforms only choose rows and columns, so it is enough to note which row and column of the original
    image each present one shows. Any other transform is inherited, and draws the bitmaps first.
    """

    def __init__(self, crops: list[Crop], rows: np.ndarray, columns: np.ndarray) -> None:
        self.crops, self.rows, self.columns = crops, rows, columns
        self.height, self.width = len(rows), len(columns)
        self._bitmaps: np.ndarray | None = None
        self._drawn: Tensor | None = None

    @classmethod
    def of(cls, masks: Any) -> Any:
        """Stock bitmaps in this form, which cuts targets without a copy of the bitmap for each. Others stay."""
        if type(masks) is not BitmapMasks:
            return masks
        return cls([(mask, 0, 0) for mask in masks.masks], np.arange(masks.height), np.arange(masks.width))

    @property
    def masks(self) -> np.ndarray:
        """The bitmaps. From now on they are the masks, because transforms such as CopyPaste draw on them."""
        if self._bitmaps is None:
            masks = np.zeros((len(self), self.height, self.width), np.uint8)
            for mask, crop in zip(masks, self.crops, strict=True):
                rows, columns, pixels = self._visible(crop)
                mask[np.ix_(rows, columns)] = pixels
            self.masks = masks
        return cast(np.ndarray, self._bitmaps)

    @masks.setter
    def masks(self, masks: np.ndarray) -> None:
        self.crops, self._bitmaps, self._drawn = [(mask, 0, 0) for mask in masks], masks, None
        self.height, self.width = masks.shape[1:]
        self.rows, self.columns = np.arange(self.height), np.arange(self.width)

    def __reduce__(self) -> tuple:
        """A copy of the crops would no longer be a view of the bitmaps."""
        return LazyMasks, (self.crops, self.rows, self.columns)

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
        return BitmapMasks((targets >= _HALF if binarize else targets).cpu().numpy(), *out_shape)

    def is_small(self) -> bool:
        """Whether `targets` can afford to draw all the masks."""
        return len(self) * self.height * self.width <= _MOST_DRAWN_PIXELS

    def targets(self, boxes: Tensor, objects: Tensor, size: Any) -> Tensor:
        """`crop_and_resize` without leaving the device, where drawing the masks once takes less than a loop would."""
        if self._drawn is None:
            self._drawn = self._draw(boxes.device)
        limits = upload([self.width, self.height] * 2, boxes.device, boxes.dtype)
        rois = torch.cat([objects[:, None].float(), boxes.nan_to_num().clamp_(min=0).minimum(limits)], 1)
        return (roi_align(self._drawn, rois, size, aligned=True)[:, 0] >= _HALF).float()

    def _draw(self, device: torch.device) -> Tensor:
        """(objects, 1, H, W) in float32. Each crop gets a frame of zeros, which the lines outside it then show."""
        framed = [np.pad(mask, 1) for mask, _, _ in self.crops]
        pixels = np.concatenate([np.zeros(0, np.uint8), *(mask.ravel() for mask in framed)])
        places = [(*mask.shape, left, top) for mask, (_, left, top) in zip(framed, self.crops, strict=True)]
        heights, widths, lefts, tops = np.array(places, np.int64).reshape(-1, 4).T[..., None]
        starts = np.cumsum(heights * widths, 0) - heights * widths
        rows = starts + (self.rows - tops + 1).clip(0, heights - 1) * widths
        columns = (self.columns - lefts + 1).clip(0, widths - 1)
        return upload(pixels, device)[
            upload(rows, device)[:, None, :, None] + upload(columns, device)[:, None, None]
        ].float()
