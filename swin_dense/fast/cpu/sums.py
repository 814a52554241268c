"""Sparse matrix products on a CPU. RoIAlign, resizing and Winograd's transforms are all weighted sums of pixels."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F


class Sums(NamedTuple):
    """Sum i adds up `weights[k] * matrix[rows[k]]` for k from `starts[i]` to the next start."""

    rows: Tensor
    starts: Tensor
    weights: Tensor

    @classmethod
    def of(cls, rows: Tensor, weights: Tensor, count: int = 1, stride: int = 0) -> 'Sums':
        """From (sums, taps) tables, whose zero weights are dropped, repeated `count` times `stride` rows apart."""
        used = weights != 0
        sizes, repeat = used.sum(1), torch.arange(count)[:, None]
        starts = sizes.cumsum(0) - sizes + repeat * sizes.sum()
        return cls((rows[used] + repeat * stride).flatten().int(), starts.flatten().int(), weights[used].repeat(count))

    def __call__(self, matrix: Tensor) -> Tensor:
        """(sums, C), without gradients."""
        weights = self.weights.to(matrix.dtype)
        return F.embedding_bag(self.rows, matrix.detach(), self.starts, mode='sum', per_sample_weights=weights)

    def transposed(self) -> tuple[Tensor, 'Sums']:
        """The rows of the matrix that are read, and the sums that carry gradients back to them."""
        sizes = self.starts.diff(append=self.starts.new_tensor([len(self.rows)]))
        rows, order = self.rows.sort(stable=True)
        rows, uses = rows.unique_consecutive(return_counts=True)
        return rows.long(), Sums(
            torch.repeat_interleave(sizes)[order], (uses.cumsum(0) - uses).int(), self.weights[order]
        )
