"""Window geometry: the one definition of padding, shift, partition, mask and relative position."""

import torch
from torch import Tensor
from torch.nn import functional as F

# The published models were trained with this finite value, not with minus infinity.
MASKED = -100.0


def padded_length(length: int, window_size: int) -> int:
    return (length + window_size - 1) // window_size * window_size


def partition(grid: Tensor, window_size: int, shift: int, fill: float = 0) -> Tensor:
    """Pad at the bottom and right, shift cyclically and cut into windows: (B, H, W, C) to (B * windows, N, C)."""
    batch, height, width, channels = grid.shape
    rows, columns = padded_length(height, window_size), padded_length(width, window_size)
    grid = F.pad(grid, (0, 0, 0, columns - width, 0, rows - height), value=fill)
    if shift:
        grid = grid.roll((-shift, -shift), (1, 2))
    grid = grid.reshape(batch, rows // window_size, window_size, columns // window_size, window_size, channels)
    return grid.transpose(2, 3).reshape(-1, window_size * window_size, channels)


def unpartition(windows: Tensor, height: int, width: int, window_size: int, shift: int) -> Tensor:
    """The inverse of `partition`: (B * windows, N, C) to (B, H, W, C)."""
    rows, columns, channels = padded_length(height, window_size), padded_length(width, window_size), windows.shape[-1]
    grid = windows.reshape(-1, rows // window_size, columns // window_size, window_size, window_size, channels)
    grid = grid.transpose(2, 3).reshape(-1, rows, columns, channels)
    if shift:
        grid = grid.roll((shift, shift), (1, 2))
    return grid[:, :height, :width]


def shift_regions(height: int, width: int, window_size: int, shift: int, device: torch.device) -> Tensor:
    """(windows, N) labels, equal for the tokens of a window that were neighbours before the cyclic shift.

    The shift carries the first `shift` rows and columns round to the far edge, beside tokens that they never touched.
    """
    wrapped_rows = torch.arange(padded_length(height, window_size), device=device) < shift
    wrapped_columns = torch.arange(padded_length(width, window_size), device=device) < shift
    regions = 2 * wrapped_rows.long()[:, None] + wrapped_columns.long()
    return partition(regions[None, :, :, None], window_size, shift)[..., 0]


def region_mask(regions: Tensor, dtype: torch.dtype) -> Tensor:
    """(windows, N, N) terms for the attention logits that keep the regions of each window apart."""
    return (regions[:, :, None] != regions[:, None, :]).to(dtype) * MASKED


def relative_position_index(window_size: int) -> Tensor:
    """(N, N) rows of the bias table, for each query and key of a window."""
    token = torch.arange(window_size * window_size)
    row, column = token // window_size, token % window_size
    row_offset = row[:, None] - row + window_size - 1
    column_offset = column[:, None] - column + window_size - 1
    return row_offset * (2 * window_size - 1) + column_offset
