"""Operations that `torch.export` records as one node each, and the standard ONNX operators that stand for them.

It reasons about every reshape of a free size, which takes half a minute for a Swin's windows alone. An operator here
states the shape of its result instead, and takes the form that runtimes are quickest at. The export's check compares
them all with the plain layers.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from swin_dense.inference.export.description import explain_missing_extra
from swin_dense.ops.windows import MASKED

with explain_missing_extra():
    from onnxscript import FLOAT, INT64, opset18

OPSET = 18
op: Any = opset18  # Its annotations leave out the Python constants that it takes.
TRANSLATIONS: dict[Any, Callable] = {}
_END = 2**31 - 1  # of a slice


def operator(schema: str, result: Callable[..., Tensor]) -> Callable[[Callable], Any]:
    """Make an operator of a function in ONNX's terms. `result` gives an empty tensor of the shape that it returns."""

    def define(translation: Callable) -> Any:
        name = translation.__name__
        torch.library.define(f'swin_dense_export::{name}', f'({schema}) -> Tensor')
        torch.library.register_fake(f'swin_dense_export::{name}', result)
        recorded = getattr(torch.ops.swin_dense_export, name).default
        TRANSLATIONS[recorded] = translation
        return recorded

    return define


def _shape(values: Any) -> Any:
    """As it was recorded, with whole numbers for the sizes that are fixed."""
    return values.shape


def _side(values: Any, axis: int) -> Any:
    return op.Squeeze(op.Shape(values, start=axis, end=axis + 1))


def _sizes(*parts: Any) -> Any:
    """One list of whole numbers, from constants and from the graph's own numbers and lists."""
    return op.Concat(
        *(op.Constant(value_ints=[x]) if isinstance(x, int) else op.Reshape(x, [-1]) for x in parts), axis=0
    )


def _count(length: Any, *shape: int) -> Any:
    """0 to `length` - 1, in this shape."""
    return op.Reshape(op.Range(0, length, 1), shape)


def _float(values: Any) -> Any:
    return op.Cast(values, to=FLOAT.dtype)


def _inverse(order: Any, count: Any) -> Any:
    """Where each number below `count` stands in `order`."""
    return op.ScatterElements(op.Range(0, count, 1), order, op.Range(0, op.Size(order), 1))


def _window_lines(length: Any, window: int, shift: int) -> Any:
    """The rows or columns of a padded grid, after the cyclic shift."""
    padded = op.Mul(op.Div(op.Add(length, window - 1), window), window)
    return op.Concat(op.Range(shift, padded, 1), op.Range(0, shift, 1), axis=0)


def _window_order(grid: Any, window: int, shift: int) -> tuple[Any, Any, Any]:
    """The token at each place of the windows (padding is one past the last), each token's place, and the mask."""
    batch, height, width = (_side(grid, axis) for axis in range(3))
    images, tokens = _count(batch, -1, 1, 1, 1, 1), op.Mul(op.Mul(batch, height), width)
    rows = op.Reshape(_window_lines(height, window, shift), [-1, 1, window, 1])
    columns = op.Reshape(_window_lines(width, window, shift), [-1, 1, window])
    numbers = op.Add(op.Mul(op.Add(op.Mul(images, height), rows), width), columns)
    order = op.Reshape(op.Where(op.And(op.Less(rows, height), op.Less(columns, width)), numbers, tokens), [-1])
    # As in `shift_regions`, what the shift carried round the edge may not meet the rest of its window.
    regions = op.Add(op.Mul(_float(op.Less(rows, shift)), 2.0), _float(op.Less(columns, shift)))
    regions = op.Reshape(op.Expand(regions, op.Shape(numbers)), [-1, 1, window**2, 1])
    apart = op.Min(op.Abs(op.Sub(regions, op.Transpose(regions, perm=[0, 1, 3, 2]))), 1.0)
    return order, op.Slice(_inverse(order, op.Add(tokens, 1)), [0], [-1]), op.Mul(apart, MASKED)


@operator(
    'Tensor grid, Tensor[] weights, Tensor[] biases, Tensor position_bias, int window, int shift',
    lambda grid, *_: torch.empty_like(grid),
)
def window_attention(
    grid: FLOAT, weights: Sequence[FLOAT], biases: Sequence[FLOAT], position_bias: FLOAT, window: int, shift: int
) -> FLOAT:
    """`WindowAttention` without its last projection. The (C, C) `weights` give scaled queries, keys and values.

    One gather pads, shifts and partitions, and another undoes all three.
    """
    heads, channels = _shape(position_bias)[1], _shape(grid)[3]
    order, inverse, mask = _window_order(grid, window, shift)
    windows = op.Gather(op.Pad(op.Reshape(grid, [-1, channels]), [0, 0, 1, 0]), order)
    query, key, value = (
        op.Reshape(op.Add(op.MatMul(windows, weight), bias), [-1, window**2, heads, channels // heads])
        for weight, bias in zip(weights, biases, strict=True)
    )
    logits = op.MatMul(op.Transpose(query, perm=[0, 2, 1, 3]), op.Transpose(key, perm=[0, 2, 3, 1]))
    logits = op.Add(logits, position_bias)
    shares = op.Softmax(op.Add(logits, mask) if shift else logits, axis=3)
    mixed = op.Transpose(op.MatMul(shares, op.Transpose(value, perm=[0, 2, 1, 3])), perm=[0, 2, 1, 3])
    shape = _sizes(op.Shape(grid, end=3), channels)
    return op.Reshape(op.Gather(op.Reshape(mixed, [-1, channels]), inverse), shape)


def _halved(grid: Tensor) -> Tensor:
    batch, height, width, channels = grid.shape
    return grid.new_empty(batch, (height + 1) // 2, (width + 1) // 2, 4 * channels)


@operator('Tensor grid', _halved)
def join_neighbours(grid: FLOAT) -> FLOAT:
    odd = op.Mod(op.Shape(grid, start=1, end=3), 2)
    even = op.Pad(grid, _sizes(0, 0, 0, 0, 0, odd, 0))
    channels, halves = _shape(grid)[3], op.Div(op.Shape(even, start=1, end=3), 2)
    squares = op.Reshape(even, _sizes(-1, 2, op.Gather(halves, 1), 2, channels))
    return op.Reshape(op.Transpose(squares, perm=[0, 2, 3, 1, 4]), _sizes(-1, halves, 4 * channels))


def _tap_matrices(source: Any, target: Any, align_corners: bool) -> list[Any]:
    """The (target, source) matrix of a bilinear resize, shifted for each of a kernel's three taps."""
    identity = _float(op.Equal(_count(source, 1, 1, -1, 1), _count(source, -1)))
    sizes = _sizes(1, 1, target, source)
    corners = 'align_corners' if align_corners else 'half_pixel'
    matrix = op.Resize(identity, None, None, sizes, mode='linear', coordinate_transformation_mode=corners)
    padded = op.Pad(op.Squeeze(matrix, [0, 1]), [1, 0, 1, 0])
    return [op.Slice(padded, [start], [end]) for start, end in ((0, -2), (1, -1), (2, _END))]


@operator(
    'Tensor finest, Tensor[] levels, Tensor[] taps, bool align_corners', lambda finest, *_: torch.empty_like(finest)
)
def add_coarse_levels(finest: FLOAT, levels: Sequence[FLOAT], taps: Sequence[FLOAT], align_corners: bool) -> FLOAT:
    """`finest` plus 3x3 convolutions of the `levels` resized to it, by the method of `fast.conv.convolve_pyramid`.

    Each level has three `taps`, one for each row of its kernel: (channels, 3 columns x outputs).
    """
    outputs, widened, rows = _shape(finest)[1], [], []
    for index, level in enumerate(levels):
        rows += _tap_matrices(_side(level, 2), _side(finest, 2), align_corners)
        columns = _tap_matrices(_side(level, 3), _side(finest, 3), align_corners)
        columns = op.Reshape(op.Concat(*(op.Unsqueeze(tap, [2]) for tap in columns), axis=2), [0, -1])
        grid = op.Transpose(level, perm=[0, 2, 3, 1])
        for weight in taps[3 * index : 3 * index + 3]:
            widened.append(op.MatMul(columns, op.Reshape(op.MatMul(grid, weight), [0, 0, -1, outputs])))
    coarse = op.MatMul(op.Concat(*rows, axis=1), op.Reshape(op.Concat(*widened, axis=1), [0, 0, -1]))
    return op.Add(finest, op.Transpose(op.Reshape(coarse, [0, 0, -1, outputs]), perm=[0, 3, 1, 2]))


def _bin_averages(bins: int, length: Any) -> Any:
    """(bins, length). A bin averages every line that it overlaps."""
    starts, lines = op.Mul(_count(bins, -1, 1), length), op.Mul(_count(length, -1), bins)
    inside = _float(op.And(op.Greater(op.Add(lines, bins), starts), op.Less(lines, op.Add(starts, length))))
    return op.Div(inside, op.ReduceSum(inside, [1]))


def _adaptive_pool(maps: FLOAT, bins: Sequence[int]) -> FLOAT:
    """At a free size two matrix products, because ONNX pools with kernels of a fixed size only."""
    if all(isinstance(side, int) and side % count == 0 for side, count in zip(_shape(maps)[2:], bins, strict=True)):
        kernel = [side // count for side, count in zip(_shape(maps)[2:], bins, strict=True)]
        return op.AveragePool(maps, kernel_shape=kernel, strides=kernel)
    rows, columns = (_bin_averages(bins[axis], _side(maps, 2 + axis)) for axis in (0, 1))
    planes = op.Reshape(op.Transpose(maps, perm=[0, 2, 3, 1]), [0, 0, -1])
    pooled = op.MatMul(columns, op.Reshape(op.MatMul(rows, planes), [0, bins[0], -1, _shape(maps)[1]]))
    return op.Transpose(pooled, perm=[0, 3, 1, 2])


TRANSLATIONS[torch.ops.aten.adaptive_avg_pool2d.default] = _adaptive_pool


@operator('Tensor boxes, Tensor scores, float overlap, int most', lambda boxes, scores, *_: torch.empty_like(scores))
def suppress(boxes: FLOAT, scores: FLOAT, overlap: float, most: int) -> FLOAT:
    """The (groups, N) scores of (groups, N, 4) boxes, with -1 for those that NMS removes or that were negative."""
    # Groups take the batch axis, because the operator's classes would all share one set of boxes.
    kept = op.NonMaxSuppression(boxes, op.Unsqueeze(scores, [1]), [most], [overlap], [-0.5])
    places = op.Gather(kept, [0, 2], axis=1)
    return op.ScatterND(op.Expand(-1.0, op.Shape(scores)), places, op.GatherND(scores, places))


@operator(
    'Tensor[] maps, Tensor rois, Tensor levels, float[] scales, int[] size, int samples',
    lambda maps, rois, levels, scales, size, samples: rois.new_empty(rois.shape[0], maps[0].shape[1], *size),
)
def pool_pyramid(
    maps: Sequence[FLOAT], rois: FLOAT, levels: INT64, scales: Sequence[float], size: Sequence[int], samples: int
) -> FLOAT:
    """mmcv's aligned, averaging RoIAlign of (R, 5) RoIs in one image, each from the map that `levels` names."""
    boxes, pooled, order = op.Slice(rois, [1], [5], [1]), [], []
    if not samples:  # A box without area then has no samples. OpenVINO gives NaN for that, but 0 for a box outside.
        sides = op.Sub(op.Slice(boxes, [2], [4], [1]), op.Slice(boxes, [0], [2], [1]))
        boxes = op.Where(op.Greater(op.ReduceMin(sides, [1]), 1e-3), boxes, [-2e3, -2e3, -1999.0, -1999.0])
    # 'half_pixel' is aligned=True, and a ratio of 0 takes more samples from a larger box, as in mmcv.
    options = {'output_height': size[0], 'output_width': size[1], 'sampling_ratio': samples, 'mode': 'avg'}
    options['coordinate_transformation_mode'] = 'half_pixel'
    for index, (level, scale) in enumerate(zip(maps, scales, strict=True)):
        order.append(chosen := op.Reshape(op.NonZero(op.Equal(levels, index)), [-1]))
        own = op.Reshape(op.Gather(boxes, chosen), [-1, 4])  # OpenVINO must see the 4.
        pooled.append(op.RoiAlign(level, own, op.Mul(chosen, 0), spatial_scale=scale, **options))
    return op.Gather(op.Concat(*pooled, axis=0), _inverse(op.Concat(*order, axis=0), _side(rois, 0)))
