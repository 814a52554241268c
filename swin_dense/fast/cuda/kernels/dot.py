"""The matrix product that the kernels share."""

import triton
import triton.language as tl


@triton.jit
def dot(left, right, start=None):
    """`start + left @ right` in float32. Three TF32 products are as exact as a float32 one; a single one is not."""
    return tl.dot(left.to(right.dtype), right, start, input_precision='tf32x3')
