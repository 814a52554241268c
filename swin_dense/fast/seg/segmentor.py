"""Segmentors that go from coarse logits to labels without full-size logits."""

from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from mmengine.model import BaseTTAModel
from mmengine.structures import PixelData
from mmseg.models import EncoderDecoder
from mmseg.models.decode_heads.decode_head import BaseDecodeHead
from mmseg.registry import MODELS
from mmseg.structures import SegDataSample
from torch import Tensor

from swin_dense.fast.choose import Choice, choose
from swin_dense.fast.cuda.graphs import Replays
from swin_dense.fast.cuda.labels import Taps, label_image, taps_of
from swin_dense.fast.layers import Twin
from swin_dense.fast.logits import CoarseLogits, label_map
from swin_dense.fast.resample import resize_matrix, resize_rows
from swin_dense.inference.uncertainty import sampling_step


def segment(model: Any, images: Tensor) -> tuple[Tensor]:
    """The segmenters' inference function: from normalised (B, C, H, W) images to coarse (B, classes, h, w) logits."""
    return (model.decode_head.forward(model.extract_feat(images)),)  # as the head's `predict` does


@MODELS.register_module()
class FastEncoderDecoder(Twin, Replays, EncoderDecoder):
    """Its predictions hold `pred_sem_seg`, and `seg_logits` only with `full_outputs`."""

    def choices(self, x: Tensor) -> list[Choice]:
        return [self._choose(x)]

    def _choose(self, x: Tensor) -> Choice:
        return choose('label maps', x, self.out_channels > 1 and not self.full_outputs)

    def predict(self, inputs: Tensor, data_samples: list[SegDataSample] | None = None) -> list[SegDataSample]:
        choice = self._choose(inputs)
        if data_samples is None or not choice.fast:
            return super().predict(inputs, data_samples)
        grids, images = _logits_and_axes(self, inputs, data_samples)
        maps = [
            label_image(grid, *map(_taps, axes))
            if choice.path == 'triton' and all(axis.coarse <= axis.length for axis in axes)
            else label_map([CoarseLogits(grid, *map(_matrix, axes))])
            for grid, axes in zip(grids, images, strict=True)
        ]
        step = sampling_step(*grids.shape[1:3])
        for sample, grid in zip(data_samples, grids[:, ::step, ::step].cpu(), strict=True):
            sample.coarse_logits = grid.permute(2, 0, 1)  # from which `to_result` tells how sure the model is
        # Whatever reads them next does so on the CPU. One transfer waits for the device once.
        joined = torch.cat([labels.flatten() for labels in maps]).cpu() if len(maps) > 1 else maps[0].flatten().cpu()
        for sample, labels, values in zip(data_samples, maps, joined.split([x.numel() for x in maps]), strict=True):
            sample.pred_sem_seg = PixelData(data=values.view(1, *labels.shape))
        return data_samples


@MODELS.register_module()
class SemanticTTA(BaseTTAModel):
    """Averages class probabilities over the views, as mmseg's `SegTTAModel` does."""

    @torch.no_grad()
    def test_step(self, data: dict[str, list]) -> list[SegDataSample]:
        views = []
        for inputs, samples in zip(data['inputs'], data['data_samples'], strict=True):
            batch = self.module.data_preprocessor({'inputs': inputs, 'data_samples': samples}, False)
            views.append(coarse_logits(self.module, batch['inputs'], batch['data_samples']))
        return self.merge_preds(list(zip(*views, strict=True)))

    def merge_preds(self, data_samples_list: list) -> list[SegDataSample]:
        return [SegDataSample(pred_sem_seg=PixelData(data=label_map(views)[None])) for views in data_samples_list]


class _Axis(NamedTuple):
    """mmseg resizes logits to the input, cuts off padding, undoes a flip and resizes to the image."""

    coarse: int
    length: int
    padding: tuple[int, int]
    flipped: bool
    original: int
    align_corners: bool
    device: torch.device


def _matrix(axis: _Axis) -> Tensor:
    before, after = axis.padding
    matrix = resize_matrix(axis.coarse, axis.length, axis.align_corners, axis.device)[before : axis.length - after]
    return resize_rows(matrix.flip(0) if axis.flipped else matrix, axis.original, axis.align_corners)


@lru_cache(maxsize=1024)
def _taps(axis: _Axis) -> Taps:
    return taps_of(_matrix(axis))


def _logits_and_axes(model: Any, inputs: Tensor, samples: list[SegDataSample]) -> tuple[Tensor, list[list[_Axis]]]:
    """(B, h, w, classes) logits, and the way from each image's rows and columns to those of its file."""
    head = type(model.decode_head)
    resizes_only = all(
        getattr(head, name, None) is getattr(BaseDecodeHead, name) for name in ('predict', 'predict_by_feat')
    )
    if resizes_only and model.test_cfg.get('mode', 'whole') == 'whole':
        function = partial(segment, model)
        (logits,) = model.replayed(function, None, inputs) if isinstance(model, Replays) else function(inputs)
    else:
        logits = model.inference(inputs, [sample.metainfo for sample in samples])
    images = []
    for sample in samples:
        left, right, top, bottom = sample.get('img_padding_size', sample.get('padding_size', (0, 0, 0, 0)))
        flips = [
            bool(sample.get('flip')) and sample.flip_direction in (way, 'diagonal')
            for way in ('vertical', 'horizontal')
        ]
        axes = zip(
            logits.shape[2:], inputs.shape[2:], [(top, bottom), (left, right)], flips, sample.ori_shape, strict=False
        )
        images.append([_Axis(*axis, model.align_corners, logits.device) for axis in axes])
    return logits.float().permute(0, 2, 3, 1), images


def coarse_logits(model: Any, inputs: Tensor, samples: list[SegDataSample]) -> list[CoarseLogits]:
    images = zip(*_logits_and_axes(model, inputs, samples), strict=True)
    return [CoarseLogits(grid, *map(_matrix, axes)) for grid, axes in images]
