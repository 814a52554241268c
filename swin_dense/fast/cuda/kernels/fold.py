"""A convolution's weights with a batch norm folded in, channels-last and in the type of the product."""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=['channels'])
def fold(
    weight, bias, gain, offset, mean, variance, new_weight, new_bias, channels, eps,
    TAPS: tl.constexpr, SLOTS: tl.constexpr, LANES: tl.constexpr,
):  # fmt: skip
    """A program takes LANES input channels of one output channel. SLOTS is the power of two that holds TAPS."""
    parts = (channels + LANES - 1) // LANES
    row, first = tl.program_id(0) // parts, tl.program_id(0) % parts * LANES
    lanes, taps = first + tl.arange(0, LANES)[:, None], tl.arange(0, SLOTS)[None, :]
    start, inside = row * channels * TAPS, (lanes < channels) & (taps < TAPS)
    scale = tl.load(gain + row) * tl.rsqrt(tl.load(variance + row).to(tl.float32) + eps)
    values = tl.load(weight + start + lanes * TAPS + taps, inside)
    tl.store(new_weight + start + taps * channels + lanes, values * scale, inside)
    shift = -tl.load(mean + row).to(tl.float32)
    if bias is not None:
        shift += tl.load(bias + row)
    tl.store(new_bias + row, tl.load(offset + row) + shift * scale, first == 0)
