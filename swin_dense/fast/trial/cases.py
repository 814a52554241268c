"""The work on which each kernel is tried. It calls what the models call, and the judge turns the kernels on and off.

The first case of each is of an ordinary size. The awkward ones keep its widths where they can, because a new width
has to be compiled and a new size does not. mmdet is imported late, so that the backbone's children start sooner.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from swin_dense.fast.choose import choose
from swin_dense.fast.cuda.labels import label_image, taps_of
from swin_dense.fast.logits import CoarseLogits, label_map
from swin_dense.fast.resample import resize_matrix, resize_rows
from swin_dense.ops.modes import computing_dtype
from swin_dense.swin.model import SwinTransformer

Cases = Iterator[tuple[str, Callable[[], Sequence[Tensor]]]]


def _blocks(device: torch.device) -> Cases:
    # The second model has the tiled attention of large windows, and the MLP of the wide stages.
    models = [(96, 7, 0.2, [(2, 512, 512), (3, 37, 61), (1, 4, 3)]), (512, 12, 0, [(1, 50, 22)])]
    for width, window, dropped, shapes in models:
        model = _randomised(SwinTransformer(width, [2], [width // 32], window, out_indices=[0], drop_path_rate=dropped))
        for batch, *size in shapes:
            images = torch.randn(batch, 3, *size).to(device)
            work = partial(lambda model, images: model(images)[0], model.to(device), images)
            yield f'width {width}, window {window}, {batch} of {size}', _with_gradients(work, list(model.parameters()))


def _roi_align(device: torch.device) -> Cases:
    from mmengine import DefaultScope

    from swin_dense.fast.det.roi_extractor import FastSingleRoIExtractor

    # Without area, outside the image, and larger than it
    odd = torch.tensor([[9.0, 9, 9, 20], [-90, -90, -40, -40], [-33.3, -21.7, 701.1, 650.9]])
    for count, side, strides, bins, merge in [(512, 512, [4, 8, 16, 32], 7, 1), (2, 44, [8], 14, 2)]:
        with DefaultScope.overwrite_default_scope('mmdet'):
            extractor = FastSingleRoIExtractor(dict(type='RoIAlign', output_size=bins, sampling_ratio=0), 256, strides)
        pyramid = [torch.randn(2, side // stride, side // stride + 1, 256).permute(0, 3, 1, 2) for stride in strides]
        pyramid = [maps.to(device).requires_grad_() for maps in pyramid]
        boxes = torch.cat([_boxes(count, side), odd[: 3 if count > 2 else 2]])
        rois = torch.cat([torch.arange(len(boxes))[:, None] % 2, boxes], 1).to(device)
        yield f'{len(rois)} RoIs', _with_gradients(partial(_pool, extractor, pyramid, rois, merge), pyramid)


def _pool(extractor: nn.Module, pyramid: list[Tensor], rois: Tensor, merge: int) -> Tensor:
    return extractor([maps.to(computing_dtype(maps)) for maps in pyramid], rois, merge=merge)


def _nms(device: torch.device) -> Cases:
    from swin_dense.fast.det.nms import best_after_nms

    def work(boxes: Tensor, scores: Tensor, settings: dict, most: int) -> list[Tensor]:
        picks = best_after_nms(boxes, scores, settings, most)
        real = picks.scores >= 0
        return [picks.scores * real, picks.boxes * real[..., None], picks.groups * real]

    # With whole coordinates and this threshold, no overlap is so near it that rounding could decide.
    hard, soft = dict(type='nms', iou_threshold=0.50005), dict(type='soft_nms', iou_threshold=0.50005)
    shapes = [((2, 5, 1000), hard, 1000), ((1, 2, 1), hard, 9), ((1, 2, 2000), hard, 30), ((2, 2, 21), soft, 15)]
    for shape, settings, most in shapes:
        count = torch.Size(shape).numel()
        boxes, scores = _boxes(count, 64).round().view(*shape, 4) + 32, torch.randperm(count).view(shape) / count - 0.1
        boxes[..., 2:] += 1
        scores[0, 0] = -1  # an empty group
        yield f'{settings["type"]} of {shape}', partial(work, boxes.to(device), scores.to(device), settings, most)


def _box_coding(device: torch.device) -> Cases:
    from swin_dense.fast.det.coder import FastDeltaXYWHBBoxCoder

    coder = FastDeltaXYWHBBoxCoder((0.1, 0, 0, -0.1), (0.1, 0.1, 0.2, 0.3))
    for count, spread, shape in [(5000, 1, None), (1, 1, None), (257, 20, (70, 90))]:
        priors = torch.cat([torch.zeros(count, 1), _boxes(count, 100)], 1).to(device)[:, 1:]
        inputs = (priors, torch.randn(count, 4).to(device) * spread, shape)
        yield f'{count} boxes', partial(lambda *inputs: [coder.decode(*inputs)], *inputs)


def _label_maps(device: torch.device) -> Cases:
    def work(logits: CoarseLogits, taps: list) -> list[Tensor]:
        is_on = choose('label maps', logits.grid).path == 'triton'
        return [label_image(logits.grid, *taps) if is_on else label_map([logits])]

    for classes, coarse, size in [(150, (128, 171), (480, 640)), (150, (1, 1), (3, 2)), (2, (3, 9), (7, 37))]:
        axes = [resize_rows(resize_matrix(a, 4 * a, device=device), b) for a, b in zip(coarse, size, strict=True)]
        logits = CoarseLogits(torch.randn(*coarse, classes).to(device) - 9, *axes)
        yield f'{classes} classes at {size}', partial(work, logits, list(map(taps_of, axes)))


def _folding(device: torch.device) -> Cases:
    from swin_dense.fast.layers import FastConvModule

    @torch.no_grad()
    def work(block: FastConvModule) -> list[Tensor]:
        weight, bias = block.folded()
        assert bias is not None
        dtype = computing_dtype(weight)  # The convolution casts them if they are not yet.
        return [weight.to(dtype, memory_format=torch.channels_last), bias.to(dtype)]

    for inputs, outputs, side in [(256, 256, 3), (300, 5, 1)]:
        block = FastConvModule(inputs, outputs, side, bias=side == 1, norm_cfg=dict(type='BN'))
        block.norm.running_mean.normal_()
        block.norm.running_var.uniform_(0.1, 2)
        yield f'{side}x{side} of {inputs}', partial(work, _randomised(block).to(device).eval())


def _with_gradients(forward: Callable[[], Tensor], leaves: list) -> Callable[[], list[Tensor]]:
    weights: list[Tensor] = []

    def work() -> list[Tensor]:
        output = forward()
        if not weights:
            weights.append(torch.randn(output.shape).to(output.device))
        with torch.autocast(output.device.type, enabled=False):
            return [output, *torch.autograd.grad(output, leaves, weights[0].to(output.dtype))]

    return work


@torch.no_grad()
def _randomised(module: Any) -> Any:
    """A fresh model's branches and biases are so small that a mistake in them would hardly show."""
    for name, value in module.named_parameters():
        is_matrix = value.ndim > 1 and not name.endswith('table')
        value.normal_(std=value[0].numel() ** -0.5 if is_matrix else 0.5)
        value += name.endswith('weight') and not is_matrix
    return module


def _boxes(count: int, side: int) -> Tensor:
    """Of all sizes, some of them partly outside a square image."""
    centres, sizes = torch.rand(2, count, 2)
    return torch.cat([centres - sizes**2 / 2, centres + sizes**2 / 2], 1) * side


CASES: dict[str, Callable[[torch.device], Cases]] = {
    'Swin blocks': _blocks,
    'RoIAlign': _roi_align,
    'NMS': _nms,
    'box coding': _box_coding,
    'label maps': _label_maps,
    'batch norm folding': _folding,
}
