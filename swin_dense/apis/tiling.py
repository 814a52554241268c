"""Prediction on a large image, in overlapping tiles.

An object on a seam is seen in pieces. Two pieces are one object when they agree in the strip that both tiles see.
Judging by that strip alone joins objects of any size, and keeps neighbours apart. A detector outlines a whole object
better than its pieces, so an object that no tile saw whole gets a further tile, centred on it.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise, product
from numbers import Real
from typing import Any

import numpy as np

from swin_dense.data.bands import Reader
from swin_dense.data.images import Source
from swin_dense.errors import UserError
from swin_dense.inference.result import Result
from swin_dense.rle import Rle, decode_crop, encode_crop

_MIN_TILE = 32
_SAME_OBJECT = 0.5  # IoU inside the shared strip
_EDGE = 0.02  # a box that ends within this share of the tile from a seam is taken to be cut by it
_WORTH_A_TILE = 0.2  # the score from which a cut object gets a further tile
_LARGEST_TILE = 2  # how far a further tile may grow to hold its object, as a multiple of the tile size

Predict = Callable[[Iterable[np.ndarray]], Iterator[Result]]  # which may take its images in batches


@dataclass(eq=False)
class _Tile:
    window: np.ndarray  # x1, y1, x2, y2 in the image
    clear: np.ndarray  # the window less a margin along its seams: a box inside it is seen whole
    pieces: list['_Piece']


@dataclass(eq=False)
class _Piece:
    tile: _Tile
    box: np.ndarray  # in the image's pixels
    score: float
    label: int
    rle: Rle | None  # in the tile's pixels

    def paste(self, canvas: np.ndarray, left: int, top: int) -> np.ndarray:
        """Add the mask to a canvas whose corner lies at (left, top) in the image."""
        assert self.rle is not None
        mask, x, y = decode_crop(self.rle)
        x, y = x + self.tile.window[0] - left, y + self.tile.window[1] - top
        target = canvas[max(y, 0) : max(y + mask.shape[0], 0), max(x, 0) : max(x + mask.shape[1], 0)]
        target |= mask[max(-y, 0) :, max(-x, 0) :][: target.shape[0], : target.shape[1]]
        return canvas


def check_tiling(size: int | None, overlap: float = 0.25) -> None:
    if size is not None and size < _MIN_TILE:
        raise UserError(f'A tile of {size} pixels is too small. Give --tile at least {_MIN_TILE}; 800 is typical.')
    if not (isinstance(overlap, Real) and 0.05 <= overlap <= 0.5):
        raise UserError(f'--tile-overlap is a share of the tile, from 0.05 to 0.5, but is {overlap!r}.')


def predict_tiled(model: Any, image: Source, size: int, overlap: float = 0.25) -> Result:
    """`model(image, tile=size)`, also for a plain function from an RGB array to a `Result`."""
    check_tiling(size, overlap)
    if hasattr(model, 'stream'):
        return model(image, tile=size, tile_overlap=overlap)
    image = Reader().read(image)
    return replace(join_tiles(partial(map, model), image, size, overlap), image=image)


def join_tiles(predict: Predict, image: np.ndarray, size: int, overlap: float) -> Result:
    """Predict square tiles of an image that share at least `overlap` of their side, and join the results."""
    height, width = image.shape[:2]
    if max(height, width) <= size:
        return next(predict([image]))
    label_map = None
    tiles, capped, uncertainty = [], False, 0.0
    places = list(product(_spans(height, size, overlap), _spans(width, size, overlap)))
    results = predict(image[y : y + size, x : x + size].copy() for (y, _), (x, _) in places)
    for ((y, own_y), (x, own_x)), result in zip(places, results, strict=True):
        if result.label_map is None:
            capped |= result.capped
            tiles.append(_make_tile(result, np.array([x, y, min(x + size, width), min(y + size, height)]), image))
            continue
        if label_map is None:
            label_map = np.empty((height, width), np.min_scalar_type(len(result.class_names)))
        inside = slice(own_y.start - y, own_y.stop - y), slice(own_x.start - x, own_x.stop - x)
        label_map[own_y, own_x] = result.label_map[inside]
        uncertainty += result.uncertainty / len(places)
    if label_map is not None:
        return Result(class_names=result.class_names, label_map=label_map, uncertainty=uncertainty)

    tiles += _further_tiles(predict, image, size, tiles)
    objects = sorted(_objects(tiles), key=_score, reverse=True)
    return Result(
        class_names=result.class_names,
        boxes=np.array([_hull(pieces) for pieces in objects], np.float32).reshape(-1, 4),
        scores=np.array([_score(pieces) for pieces in objects], np.float32),
        labels=np.array([pieces[0].label for pieces in objects], np.int64),
        rles=None if result.rles is None else [_join_masks(pieces, height, width) for pieces in objects],
        capped=capped,
    )


def _spans(length: int, size: int, overlap: float) -> list[tuple[int, slice]]:
    """Where each tile starts along one side, and the pixels that are nearer its middle than any other tile's."""
    slack = max(length - size, 0)
    starts = np.linspace(0, slack, math.ceil(slack / (size * (1 - overlap))) + 1).round().astype(int).tolist()
    borders = [0, *((first + size + second) // 2 for first, second in pairwise(starts)), length]
    return [(start, slice(*own)) for start, own in zip(starts, pairwise(borders), strict=True)]


def _clear(window: np.ndarray, image: np.ndarray) -> np.ndarray:
    margin = _EDGE * (window[2:] - window[:2]).max()
    is_seam = window != [0, 0, image.shape[1], image.shape[0]]
    return window + np.where(is_seam, margin, -np.inf) * [1, 1, -1, -1]


def _make_tile(result: Result, window: np.ndarray, image: np.ndarray) -> _Tile:
    tile = _Tile(window, _clear(window, image), [])
    for index, box in enumerate(result.boxes + np.tile(window[:2], 2)):
        rle = None if result.rles is None else result.rles[index]
        tile.pieces.append(_Piece(tile, box, float(result.scores[index]), int(result.labels[index]), rle))
    return tile


def _further_tiles(predict: Predict, image: np.ndarray, size: int, grid: list[_Tile]) -> list[_Tile]:
    """Look again at the objects that were seen only in pieces, the surest first, with at most as many tiles again."""
    windows: list[np.ndarray] = []
    clear: list[np.ndarray] = []
    limits = np.array(image.shape[1::-1])
    for pieces in sorted(_objects(grid), key=_score, reverse=True):
        if _score(pieces) < _WORTH_A_TILE or len(windows) == len(grid):
            break
        hull = _hull(pieces)
        side = max(size, round(1.2 * (hull[2:] - hull[:2]).max()))
        if side > _LARGEST_TILE * size or any(_within(hull, view) for view in [pieces[0].tile.clear, *clear]):
            continue
        corner = np.clip((hull[:2] + hull[2:] - side) // 2, 0, np.maximum(limits - side, 0)).astype(int)
        windows.append(np.concatenate([corner, np.minimum(corner + side, limits)]))
        clear.append(_clear(windows[-1], image))
    results = predict(image[top:bottom, left:right].copy() for left, top, right, bottom in windows)
    return [_make_tile(result, window, image) for result, window in zip(results, windows, strict=True)]


def _objects(tiles: list[_Tile]) -> Iterator[list[_Piece]]:
    """Yield, for each object, the pieces that make it up."""
    windows = np.array([tile.window for tile in tiles])
    neighbours, links = {}, []
    for index, tile in enumerate(tiles):
        around = np.flatnonzero(((windows[:, :2] < tile.window[2:]) & (windows[:, 2:] > tile.window[:2])).all(axis=1))
        neighbours[tile] = [tiles[other] for other in around]
        links += [link for other in around if other > index for link in _links(tile, tiles[other])]

    groups = {piece: [piece] for tile in tiles for piece in tile.pieces}
    for _, first, second in sorted(links, key=lambda link: -link[0]):
        # What one tile saw as two objects stays two.
        if {piece.tile for piece in groups[first]}.isdisjoint(piece.tile for piece in groups[second]):
            joined = groups[first] + groups[second]
            groups.update(dict.fromkeys(joined, joined))

    for piece, group in groups.items():
        if piece is not group[0]:
            continue
        hull = _hull(group)
        whole = [member for member in group if _within(hull, member.tile.clear)]
        if whole:
            yield [_consensus(whole)]
        # A cut piece is a false alarm if a tile that had the whole place in view found no such thing.
        elif not any(_within(hull, tile.clear) for tile in neighbours[piece.tile]):
            yield group


def _consensus(views: list[_Piece]) -> _Piece:
    """Average several whole views of one object, trusting the sure and central ones. The best view gives the mask."""
    boxes, windows = np.array([view.box for view in views]), np.array([view.tile.window for view in views])
    offsets = (boxes - windows).reshape(-1, 2, 2).sum(axis=1) / (windows[:, 2:] - windows[:, :2])  # -1 to 1
    scores = np.array([view.score for view in views])
    trust = scores * (1 - np.abs(offsets).max(axis=1)) ** 2 + 1e-9
    # Averaged as changes to the best box, so that views which agree give exactly that box.
    best = views[trust.argmax()]
    return replace(best, box=best.box + np.average(boxes - best.box, 0, trust), score=scores.mean())


def _links(first: _Tile, second: _Tile) -> Iterator[tuple[float, _Piece, _Piece]]:
    """Yield the pairs of pieces that may be one object, each with a strength that favours close and sure pairs."""
    if not (first.pieces and second.pieces):
        return
    low, high = np.maximum(first.window, second.window)[:2], np.minimum(first.window, second.window)[2:]
    ours, theirs = (
        np.clip([piece.box for piece in tile.pieces], np.tile(low, 2), np.tile(high, 2)) for tile in (first, second)
    )
    common = _area(np.dstack([np.maximum(ours[:, None], theirs)[..., :2], np.minimum(ours[:, None], theirs)[..., 2:]]))
    box_ious = common / np.maximum(_area(ours)[:, None] + _area(theirs) - common, 1e-6)
    for i, j in np.argwhere(box_ious > 0):
        one, other, iou = first.pieces[i], second.pieces[j], box_ious[i, j]
        if one.label != other.label:
            continue
        if one.rle is not None:
            # The boxes of a slanted object differ in the strip, as each takes in a part that the other tile lacks.
            left, top = np.minimum(ours[i], theirs[j])[:2].astype(int)
            right, bottom = np.ceil(np.maximum(ours[i], theirs[j])[2:]).astype(int)
            a, b = (piece.paste(np.zeros((bottom - top, right - left), bool), left, top) for piece in (one, other))
            if union := np.count_nonzero(a | b):
                iou = np.count_nonzero(a & b) / union
        if iou >= _SAME_OBJECT:
            yield iou * math.sqrt(one.score * other.score), one, other


def _join_masks(pieces: list[_Piece], height: int, width: int) -> Rle:
    # Pasted masks may pass their boxes by a pixel.
    left, top, right, bottom = _hull(pieces).astype(int) + np.array([-2, -2, 3, 3])
    canvas = np.zeros((bottom - top, right - left), bool)
    for piece in pieces:
        piece.paste(canvas, left, top)
    return encode_crop(canvas, left, top, height, width)


def _score(pieces: list[_Piece]) -> float:
    """The mean score, in which a tile counts by how much of the object it saw."""
    return float(np.average([piece.score for piece in pieces], weights=[_area(piece.box) + 1 for piece in pieces]))


def _hull(pieces: list[_Piece]) -> np.ndarray:
    boxes = np.array([piece.box for piece in pieces])
    return np.concatenate([boxes[:, :2].min(axis=0), boxes[:, 2:].max(axis=0)])


def _area(boxes: np.ndarray) -> np.ndarray:
    return (boxes[..., 2:] - boxes[..., :2]).clip(0).prod(axis=-1)


def _within(box: np.ndarray, window: np.ndarray) -> bool:
    return bool((box[:2] >= window[:2]).all() and (box[2:] <= window[2:]).all())
