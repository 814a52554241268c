"""Carrying the layers that depend on the classes over to another list of classes, by name.

A layer's shape with one class more shows which axes follow the classes, and how many entries each class has there.
The head that holds the layer tells their order.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

# A new class starts with about this score, as every class does in a head that trains with the focal loss.
_FIRST_SCORE = 0.01
# A head with one of these and no `loss_cls` describes an object whose class is known already.
_DESCRIBING_LOSSES = ('loss_mask', 'loss_iou', 'loss_point')


def match_classes(stored: Sequence[str], classes: Sequence[str]) -> list[int | None]:
    """Each class's position among the `stored` ones. Case counts only where it tells two classes apart."""
    old, new = ([name.strip() for name in names] for names in (stored, classes))
    spare = {name.casefold(): old.index(name) for name in old if name not in new}
    return [old.index(name) if name in old else spare.pop(name.casefold(), None) for name in new]


def carry_classes(
    model: nn.Module, key: str, stored: Tensor, wider: Sequence[int], old: Sequence[str], classes: Sequence[str]
) -> Tensor | None:
    """`stored`, which is for the `old` classes, rearranged for the model's. None if it is laid out in another way.

    `wider` is the shape of the model's `key` with one class more. The two lists must have a class in common.
    """
    origins, count = match_classes(old, classes), len(old)
    *path, name = key.split('.')
    owners = [model.get_submodule('.'.join(path[:depth])) for depth in range(len(path), -1, -1)]
    layer, head = owners[0], next((owner for owner in owners if hasattr(owner, 'num_classes')), None)
    own = getattr(layer, name).detach()
    steps = [more - size for more, size in zip(wider, own.shape, strict=True)]
    others = [size - step * len(origins) for size, step in zip(own.shape, steps, strict=True)]
    if min(others) < 0 or list(stored.shape) != [rest + step * count for rest, step in zip(others, steps, strict=True)]:
        return None

    new = [label for label, origin in enumerate(origins) if origin is None]
    kept = [label for label, origin in enumerate(origins) if origin is not None]
    background = [label for label in kept if classes[label].strip('_ ').casefold() == 'background']
    value = stored.to(own)
    for axis in reversed([axis for axis, step in enumerate(steps) if step]):
        is_input = axis == 1 and isinstance(layer, nn.Linear | nn.Conv1d | nn.Conv2d)
        # A dense head repeats all classes for each anchor. An RoI head keeps the four numbers of a class together.
        anchors, width = (steps[axis], 1) if hasattr(head, 'prior_generator') else (1, steps[axis])
        # The background follows the classes. PointRend's features and YOLO's box and objectness come before them.
        start = others[axis] // anchors if is_input or hasattr(head, 'num_attrib') else 0
        before, rows, after = _split(value, axis, anchors, start, count, width)
        rows = rows[:, [origin or 0 for origin in origins]]

        is_score = width == 1 and isinstance(getattr(layer, 'bias', None), Tensor) and _classifies(head)
        competes = bool(after.shape[1]) or hasattr(head, 'loss_decode')  # in a softmax
        if is_input:
            rows[:, new] = 0
        elif not isinstance(getattr(layer, name), nn.Parameter):  # a loss's count of what it has seen
            rows[:, new] = _split(own, axis, anchors, start, len(origins), width)[1][:, new]
        elif is_score and not competes:
            first = 0.1 * _split(own, axis, anchors, start, len(origins), width)[1][:, new]
            rows[:, new] = math.log(_FIRST_SCORE) if name == 'bias' else first
        elif is_score and new:
            # Its objects were background so far. From there it is learnt with the least change to the shared layers.
            # Without a background it starts from the mean, which is never above the best of the known classes.
            rival = after[:, None] if after.shape[1] == 1 else rows[:, background or kept].mean(1, keepdim=True)
            rows[:, new] = rival + (math.log(_FIRST_SCORE / len(new)) if name == 'bias' else 0)
        else:
            # This draws a sound box or mask at once, where random weights would send large errors into shared layers.
            rows[:, new] = rows[:, kept].mean(1, keepdim=True)
        value = torch.cat([before, rows.flatten(1, 2), after], 1).flatten(0, 1).movedim(0, axis)
    return value


def _split(value: Tensor, axis: int, anchors: int, start: int, count: int, width: int) -> tuple[Tensor, Tensor, Tensor]:
    """For each anchor: the entries before the classes, theirs as (anchors, count, width, ...), and those after."""
    before, rows, after = (
        value.movedim(axis, 0).unflatten(0, (anchors, -1)).tensor_split([start, start + count * width], 1)
    )
    return before, rows.unflatten(1, (count, width)), after


def _classifies(head: Any) -> bool:
    return hasattr(head, 'loss_cls') or not any(hasattr(head, loss) for loss in _DESCRIBING_LOSSES)
