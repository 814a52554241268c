"""Segmentors that go from coarse logits to labels without full-size logits."""

from typing import Any

import torch
from mmengine.model import BaseTTAModel
from mmengine.structures import PixelData
from mmseg.models import EncoderDecoder
from mmseg.registry import MODELS
from mmseg.structures import SegDataSample
from torch import Tensor

from swin_dense.ops.logits import CoarseLogits, label_map
from swin_dense.ops.resample import resize_matrix, resize_rows


@MODELS.register_module()
class FastEncoderDecoder(EncoderDecoder):
    """Its predictions hold `pred_sem_seg` but no `seg_logits`."""

    def predict(self, inputs: Tensor, data_samples: list[SegDataSample] | None = None) -> list[SegDataSample]:
        if data_samples is None or self.out_channels == 1:
            return super().predict(inputs, data_samples)
        for sample, logits in zip(data_samples, coarse_logits(self, inputs, data_samples), strict=True):
            sample.pred_sem_seg = PixelData(data=label_map([logits])[None])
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


def coarse_logits(model: Any, inputs: Tensor, samples: list[SegDataSample]) -> list[CoarseLogits]:
    """mmseg resizes logits to the input, cuts off padding, undoes a flip and resizes to the image. So do these."""
    if model.test_cfg.get('mode', 'whole') == 'whole':
        logits = model.decode_head(model.extract_feat(inputs))
    else:
        logits = model.inference(inputs, [sample.metainfo for sample in samples])
    results = []
    for grid, sample in zip(logits.float().permute(0, 2, 3, 1), samples, strict=True):
        left, right, top, bottom = sample.get('img_padding_size', sample.get('padding_size', (0, 0, 0, 0)))
        matrices = []
        for axis, (before, after, flip) in enumerate([(top, bottom, 'vertical'), (left, right, 'horizontal')]):
            length = inputs.shape[2 + axis]
            matrix = resize_matrix(grid.shape[axis], length, model.align_corners, grid.device)[before : length - after]
            if sample.get('flip') and sample.flip_direction in (flip, 'diagonal'):
                matrix = matrix.flip(0)
            matrices.append(resize_rows(matrix, sample.ori_shape[axis], model.align_corners))
        results.append(CoarseLogits(grid, *matrices))
    return results
