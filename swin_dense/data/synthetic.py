"""Generated scenes of discs, squares and stars, written as labelled data sets for the demo, tests and benchmarks."""

import colorsys
import json
from collections.abc import Iterator
from os import PathLike
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from PIL import Image

from swin_dense.rle import encode_crop

SHAPES = ('disc', 'square', 'star')
SEMANTIC_CLASSES = ('background', *SHAPES)

# Each outline as the radii of evenly spaced corners, and a hue per class, so that a hundred steps are enough to learn.
_RADII = ([0.85] * 48, [1.05] * 4, [1.15, 0.62] * 5)
_HUES = (0.57, 0.01, 0.13)
_MOST_HIDDEN = 0.25


def make_instances(
    root: str | PathLike[str],
    train: int = 64,
    val: int = 16,
    seed: int = 0,
    size: tuple[int, int] = (192, 256),
    *,
    objects: tuple[int, int] = (2, 5),
) -> Path:
    """Write a COCO-layout data set with masks, and return its folder. `size` is (height, width)."""
    root = Path(root)
    (root / 'annotations').mkdir(parents=True, exist_ok=True)
    categories = [{'id': label + 1, 'name': name} for label, name in enumerate(SHAPES)]
    for split, numbers in (('train2017', range(train)), ('val2017', range(train, train + val))):
        images: list[dict[str, Any]] = []
        annotations: list[dict[str, Any]] = []
        for path, owners, labels in _write_scenes(root / split, numbers, seed, size, objects):
            images.append({'id': int(path.stem), 'file_name': path.name, 'height': size[0], 'width': size[1]})
            for owner in np.unique(owners[owners > 0]):
                mask = owners == owner
                x, y, width, height = cv2.boundingRect(mask.view(np.uint8))
                annotations.append({
                    'id': len(annotations) + 1, 'image_id': int(path.stem), 'category_id': labels[owner - 1] + 1,
                    'bbox': [x, y, width, height], 'area': int(mask.sum()), 'iscrowd': 0,
                    'segmentation': encode_crop(mask[y : y + height, x : x + width], x, y, *size),
                })  # fmt: skip
        content = {'info': {}, 'images': images, 'annotations': annotations, 'categories': categories}
        (root / 'annotations' / f'instances_{split}.json').write_text(json.dumps(content))
    return root


def make_semantic(
    root: str | PathLike[str],
    train: int = 64,
    val: int = 16,
    seed: int = 0,
    size: tuple[int, int] = (192, 256),
    *,
    objects: tuple[int, int] = (2, 5),
) -> Path:
    """Write the same scenes in ADE20K's layout, where 0 means ignore and the background is class 1."""
    root = Path(root)
    for split, numbers in (('training', range(train)), ('validation', range(train, train + val))):
        (root / 'annotations' / split).mkdir(parents=True, exist_ok=True)
        for path, owners, labels in _write_scenes(root / 'images' / split, numbers, seed, size, objects):
            values = np.array([1, *(label + 2 for label in labels)], np.uint8)[owners]
            Image.fromarray(values).save(root / 'annotations' / split / f'{path.stem}.png')
    (root / 'classes.txt').write_text('\n'.join(SEMANTIC_CLASSES) + '\n')
    return root


def _write_scenes(
    folder: Path, numbers: range, seed: int, size: tuple[int, int], objects: tuple[int, int]
) -> Iterator[tuple[Path, np.ndarray, list[int]]]:
    folder.mkdir(parents=True, exist_ok=True)
    for number in numbers:
        image, owners, labels = make_scene(np.random.default_rng([seed, number]), size, objects)
        path = folder / f'{number + 1:06d}.jpg'
        Image.fromarray(image).save(path, quality=95, subsampling=0)
        yield path, owners, labels


def make_scene(
    rng: np.random.Generator, size: tuple[int, int], objects: tuple[int, int] = (2, 5)
) -> tuple[np.ndarray, np.ndarray, list[int]]:
    """Return an RGB image, the object seen at each pixel (from 1; 0 is background) and each object's label."""
    count = int(rng.integers(objects[0], objects[1] + 1))
    # Classes are dealt like cards, so that even a few images show them all.
    labels = [int(label) for _ in range(count) for label in rng.permutation(len(SHAPES))][:count]
    image = _background(rng, size)
    owners = np.zeros(size, np.int32)
    areas: list[int] = []
    for owner, label in enumerate(labels, 1):
        radius = max(2, min(size) * rng.uniform(0.13, 0.24) * min(1, (5 / count) ** 0.5))
        window, cover = _place(rng, label, radius, owners, np.array(areas))
        _paint(rng, image[window], cover, label, radius)
        owners[window][cover > 0.5] = owner
        areas.append(int((cover > 0.5).sum()))
    return (image.clip(0, 1) * 255).astype(np.uint8), owners, labels


def _background(rng: np.random.Generator, size: tuple[int, int]) -> np.ndarray:
    """A wash of pale colours, with the mottle and grain of paper."""

    def stretch(values: np.ndarray) -> np.ndarray:
        return cv2.resize(values.astype(np.float32), size[::-1], interpolation=cv2.INTER_CUBIC)

    hues = rng.random() + rng.uniform(0, 0.25, (2, 3))
    wash = [[colorsys.hsv_to_rgb(hue % 1, *rng.uniform((0.08, 0.72), (0.25, 0.95))) for hue in row] for row in hues]
    texture = sum(stretch(rng.normal(0, 0.012, (size[0] // cell + 1, size[1] // cell + 1))) for cell in (2, 7, 24))
    return stretch(np.array(wash)) + np.atleast_3d(texture)


def _place(
    rng: np.random.Generator, label: int, radius: float, owners: np.ndarray, areas: np.ndarray
) -> tuple[tuple[slice, slice], np.ndarray]:
    """Find a place that leaves most of each earlier object in view. Return its window and the shape's opacity there."""
    radii = radius * np.array(_RADII[label])
    visible = np.bincount(owners.ravel(), minlength=len(areas) + 1)[1:]
    for _ in range(30):
        margin = min(0.8 * radius, min(owners.shape) / 2)
        y, x = rng.uniform(margin, np.array(owners.shape) - margin)
        top, left = max(0, int(y - 1.6 * radius)), max(0, int(x - 1.6 * radius))
        window = slice(top, int(y + 1.6 * radius) + 1), slice(left, int(x + 1.6 * radius) + 1)
        angles = 2 * np.pi * (rng.random() + np.arange(len(radii)) / len(radii))
        corners = np.column_stack([x - left + radii * np.cos(angles), y - top + radii * np.sin(angles)])
        cover = np.zeros(owners[window].shape, np.uint8)
        cv2.fillPoly(cover, [(corners * 16).astype(np.int32)], 255, cv2.LINE_AA, shift=4)
        hidden = np.bincount(owners[window][cover > 127], minlength=len(areas) + 1)[1:]
        if (visible - hidden >= (1 - _MOST_HIDDEN) * areas).all():
            break
    return window, cover.astype(np.float32) / 255


def _paint(rng: np.random.Generator, region: np.ndarray, cover: np.ndarray, label: int, radius: float) -> None:
    """Paint a shape lit from above, with a shadow and a darker rim that set it off from others of its colour."""
    soft = cv2.GaussianBlur(cover, (0, 0), radius / 14)
    drop = max(1, round(radius / 10))
    region[drop:, drop:] *= 1 - 0.35 * soft[:-drop, :-drop, None]
    paint = colorsys.hsv_to_rgb((_HUES[label] + rng.uniform(-0.025, 0.025)) % 1, *rng.uniform((0.6, 0.85), (0.85, 1)))
    light = np.linspace(1.12, 0.85, len(cover))[:, None] * (0.65 + 0.35 * soft)
    region += cover[..., None] * (light[..., None] * paint - region)
