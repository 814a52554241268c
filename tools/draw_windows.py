#!/usr/bin/env python3
"""Draw docs/images/windows.png from the geometry that the backbone uses."""

from pathlib import Path

import matplotlib.pyplot as plt
import torch
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap

from swin_dense.ops.windows import partition, shift_regions, unpartition

HEIGHT, WIDTH, WINDOW, TOKEN = 12, 14, 4, (4, 7)


def draw(axes: Axes, shift: int) -> None:
    numbers = partition(torch.zeros(1, HEIGHT, WIDTH, 1), WINDOW, shift)
    regions = shift_regions(HEIGHT, WIDTH, WINDOW, shift, numbers.device)
    # Two tokens attend to each other when they share a window and the mask does not part them.
    groups = 4 * torch.arange(len(numbers))[:, None] + regions
    groups = unpartition(groups[..., None], HEIGHT, WIDTH, WINDOW, shift)[0, ..., 0]
    shades = (groups == groups[TOKEN]).long()
    shades[TOKEN] = 2
    axes.pcolormesh(shades, cmap=ListedColormap(['#eef0f3', '#9cc3ec', '#d1495b']), edgecolors='white', linewidth=0.5)
    for y, x in (groups[:, 1:] != groups[:, :-1]).nonzero().tolist():
        axes.plot([x + 1, x + 1], [y, y + 1], color='#222')
    for y, x in (groups[1:] != groups[:-1]).nonzero().tolist():
        axes.plot([x, x + 1], [y + 1, y + 1], color='#222')
    title = 'Odd blocks: shifted windows' if shift else 'Even blocks: regular windows'
    axes.set(title=title, aspect='equal', xticks=[], yticks=[], ylim=(HEIGHT, 0))


if __name__ == '__main__':
    figure, panels = plt.subplots(1, 2, figsize=(8, 3.8), layout='constrained')
    draw(panels[0], 0)
    draw(panels[1], WINDOW // 2)
    figure.savefig(Path(__file__).parents[1] / 'docs/images/windows.png', dpi=100)
