"""Labels and losses from coarse logits, tile by tile: at full size, 150 classes would take gigabytes."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from swin_dense.fast.resample import resize_grid, support, tiles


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
    labels = torch.empty(len(rows), len(columns), dtype=torch.int32, device=grid.device)
    with torch.autocast(grid.device.type, enabled=False):
        for tile in tiles(len(labels), labels.shape[1], grid.shape[2], grid.device):
            scores = views[0].tile(*tile)
            if len(views) > 1:
                scores = sum((view.tile(*tile).softmax(-1) for view in views[1:]), scores.softmax(-1))
            labels[tile] = _argmax(scores)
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
