"""Pasting predicted masks on a GPU. Only the places where a run ends travel to the CPU."""

import torch
from torch import Tensor

from swin_dense.rle import Rle, encode_ends

_MOST_PIXELS = 2**27  # pasted at a time


def paste_and_encode(masks: Tensor, boxes: Tensor, threshold: float, height: int, width: int) -> list[Rle]:
    """`ops.paste.paste` of (N, h, w) probabilities, as run-length masks."""
    rles, area = [], height * width
    count = max(_MOST_PIXELS // area, 1)
    with torch.autocast(masks.device.type, enabled=False):
        for part, (x1, y1, x2, y2) in zip(masks.split(count), boxes.T[..., None].split(count, 1), strict=True):
            rows, columns = _spread(y1, y2, part.shape[1], height), _spread(x1, x2, part.shape[2], width)
            pixels = (columns @ part.mT @ rows.mT).flatten(1) >= threshold  # column by column, as runs go
            ends = pixels.new_ones(len(part), area + 1)
            ends[:, 0] = pixels[:, 0]
            torch.ne(pixels[:, 1:], pixels[:, :-1], out=ends[:, 1:-1])
            rles += encode_ends((ends.flatten().nonzero()[:, 0] % (area + 1)).cpu().numpy(), height, width)
    return rles


def _spread(start: Tensor, end: Tensor, cells: int, length: int) -> Tensor:
    """(N, length, cells) bilinear weights."""
    pixels = torch.arange(0.5, length, device=start.device)
    share = ((pixels - start) / (end - start)).nan_to_num_(0.5, 0.5, 0.5)
    near = (pixels > start.floor() - 1) & (pixels < end.ceil() + 1)
    positions = torch.where(near, share * cells, -1)[..., None]
    return (1 - (positions - torch.arange(0.5, cells, device=start.device)).abs_()).clamp_(min=0)
