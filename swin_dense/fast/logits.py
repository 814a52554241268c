"""Labels and losses from coarse logits, tile by tile: at full size, 150 classes would take gigabytes."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from swin_dense.fast.resample import resize_grid, support, taps, tiles

# The pixels that are compared at a time, and the logits that are computed at a time.
_BAND_PIXELS, _EDGE_VALUES = 2**18, 2**20


class CoarseLogits(NamedTuple):
    """Logits, with the matrices that resize them to the image."""

    grid: Tensor  # (h, w, classes)
    rows: Tensor  # (H, h)
    columns: Tensor  # (W, w)

    def tile(self, down: slice, across: slice) -> Tensor:
        rows, columns = self.rows[down], self.columns[across]
        y, x = support(rows), support(columns)
        return resize_grid(self.grid[y, x], rows[:, y], columns[:, x])


def label_map(views: Sequence[CoarseLogits]) -> Tensor:
    """(H, W) labels: the most probable class, averaged over the views of one image."""
    grid, rows, columns = views[0]
    if len(views) == 1 and grid.is_cpu and len(rows) >= len(grid):
        return _labels_from_edges(views[0])
    labels = torch.empty(len(rows), len(columns), dtype=torch.int32, device=grid.device)
    with torch.autocast(grid.device.type, enabled=False):
        for tile in tiles(len(labels), labels.shape[1], grid.shape[2], grid.device):
            scores = views[0].tile(*tile)
            if len(views) > 1:
                scores = sum((view.tile(*tile).softmax(-1) for view in views[1:]), scores.softmax(-1))
            labels[tile] = _argmax(scores)
    return labels


def _labels_from_edges(logits: CoarseLogits) -> Tensor:
    """A class that wins in all the cells that a pixel mixes wins there too. Only the other pixels need their logits."""
    (down, y), (across, x) = taps(logits.rows), taps(logits.columns)
    table = logits.grid.flatten(0, 1).contiguous()
    coarse = _argmax(table).int().view(logits.grid.shape[:2])
    least, most = coarse[:, x].aminmax(dim=2)
    labels = torch.empty(len(y), len(x), dtype=torch.int32)
    for band in torch.arange(len(y)).split(_BAND_PIXELS // len(x) + 1):
        labels[band] = agreed = least[y[band]].amin(1)
        for places in (agreed != most[y[band]].amax(1)).nonzero().split(_EDGE_VALUES // table.shape[1] + 1):
            row, column = band[places[:, 0]], places[:, 1]
            cells = (y[row, :, None] * coarse.shape[1] + x[column, None]).flatten(1)
            weights = (down[row, :, None] * across[column, None]).flatten(1).to(table.dtype)
            labels[row, column] = _argmax(F.embedding_bag(cells, table, mode='sum', per_sample_weights=weights)).int()
    return labels


def _argmax(scores: Tensor) -> Tensor:
    # NumPy's is vectorised, and PyTorch's for the CPU is not.
    return torch.from_numpy(scores.numpy().argmax(-1)) if scores.is_cpu else scores.argmax(-1)


def summed_cross_entropy(logits: CoarseLogits, labels: Tensor, ignore_index: int) -> tuple[Tensor, Tensor]:
    """The loss summed over the pixels of (H, W) `labels`, and how many of them are predicted correctly.

    Each tile's gradient is carried back to the coarse grid at once, so that no tile outlives its turn.
    """
    grid = logits.grid.detach()
    total, correct, gradient = grid.new_zeros(()), labels.new_zeros(()), torch.zeros_like(grid)
    for down, across in tiles(len(labels), labels.shape[1], grid.shape[2], grid.device):
        rows, columns, truth = logits.rows[down], logits.columns[across], labels[down, across, None]
        y, x = support(rows), support(columns)
        counts = truth != ignore_index
        truth, weight = truth * counts, counts.to(grid.dtype)
        scores = resize_grid(grid[y, x], rows[:, y], columns[:, x])
        top, of_truth = scores.amax(-1, keepdim=True), scores.gather(-1, truth)
        exponentials = scores.sub_(top).exp_()
        sums = exponentials.sum(-1, keepdim=True)
        total += ((sums.log() + top - of_truth) * weight).sum()
        correct += ((of_truth == top) & counts).sum()
        grads = exponentials.mul_(weight / sums).scatter_add_(-1, truth, -weight)
        narrowed = (rows[:, y].T.to(grid) @ grads.flatten(1)).view(-1, *grads.shape[1:])
        gradient[y, x] += columns[:, x].T.to(grid) @ narrowed
    # A term that is zero in value and has the gradient found above.
    return total + ((logits.grid - grid) * gradient).sum(), correct
