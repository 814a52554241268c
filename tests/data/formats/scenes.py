"""Seeded random data sets, for each test to write as its tool does and to compare with what is read back."""

from dataclasses import dataclass

import numpy as np
from matplotlib.path import Path as Outline
from pycocotools import mask as coco_mask

from swin_dense.rle import to_rle
from tests.data.helpers import save

NAMES = ['cat', 'fire engine', 'čáp']  # in alphabetical order
SEEDS = range(4)


@dataclass
class Thing:
    name: str
    kind: str
    centre: np.ndarray
    half: np.ndarray  # the half width and half height before turning
    degrees: float
    points: np.ndarray  # (N, 2); the corners, unless it is a bitmap
    pixels: np.ndarray  # (H, W)

    @property
    def box(self):
        if self.kind != 'bitmap':
            return (*self.points.min(0).tolist(), *self.points.max(0).tolist())
        rows, columns = np.nonzero(self.pixels)
        return int(columns.min()), int(rows.min()), int(columns.max()) + 1, int(rows.max()) + 1

    @property
    def crop(self):
        x1, y1, x2, y2 = self.box
        return self.pixels[y1:y2, x1:x2]


@dataclass
class Scene:
    split: str
    stem: str
    size: tuple
    things: list

    def save(self, path, **options):
        seed = list(f'{self.split}{self.stem}'.encode())
        return save(path, np.random.default_rng(seed).integers(0, 256, (*self.size[::-1], 3), np.uint8), **options)

    def label_map(self):
        """0 for the background, and the classes from 1. Later things lie on top."""
        return np.array([0, *(NAMES.index(thing.name) + 1 for thing in self.things)], np.uint8)[self.object_map()]

    def object_map(self):
        owners = np.zeros(self.size[::-1], np.uint8)
        for number, thing in enumerate(self.things, 1):
            owners[thing.pixels] = number
        return owners


def make_scenes(seed, kinds, splits=('train', 'val')):
    """Three images in each split, of which the first has every class and kind, and the last no object."""
    rng, scenes = np.random.default_rng(seed), []
    for split in splits:
        for number, count in enumerate([max(3, len(kinds)), rng.integers(1, 4), 0]):
            size = tuple(rng.integers(90, 130, 2).tolist())
            cells = rng.permutation(9)[:count]  # apart, so that no thing hides another
            things = [_thing(rng, size, cell, NAMES[n % 3], kinds[n % len(kinds)]) for n, cell in enumerate(cells)]
            scenes.append(Scene(split, f'shot {len(scenes)}.{number}', size, things))
    return scenes


def _thing(rng, size, cell, name, kind):
    centre, half = np.array(divmod(cell, 3)) * 30 + rng.integers(14, 17, 2), rng.integers(5, 10, 2)
    half = half[[0, 0]] if kind == 'circle' else half
    degrees = float(rng.integers(1, 360)) if kind in ('turned', 'ellipse') else 0.0
    angles = np.linspace(0, 2 * np.pi, 360 if kind in ('circle', 'ellipse') else rng.integers(4, 8), endpoint=False)
    unit = np.exp(1j * angles) if kind not in ('box', 'turned') else np.array([-1 - 1j, 1 - 1j, 1 + 1j, -1 + 1j])
    turned = (unit.real * half[0] + 1j * unit.imag * half[1]) * np.exp(1j * np.radians(degrees))
    points = (np.column_stack([turned.real, turned.imag]) + centre).round(2)
    grid = np.indices(size[::-1])[::-1].reshape(2, -1).T + 0.5
    pixels = Outline(points).contains_points(grid).reshape(size[::-1])
    if kind == 'bitmap':
        pixels &= rng.random(pixels.shape) < 0.8
    return Thing(name, kind, centre, half, degrees, points, pixels)


def pixels_of(item, sample):
    return coco_mask.decode(to_rle(item.segmentation, sample.height, sample.width)).astype(bool)


def by_scene(spec, scenes):
    """Each scene with its sample, told by the image's size and split, so that no file name is trusted."""
    spec.raise_on_errors()
    samples = {(sample.width, sample.height, split): sample for split in spec.splits for sample in spec.splits[split]}
    assert len(samples) == len(scenes)
    if spec.made_split:
        samples = {key[:2]: sample for key, sample in samples.items()}
    return [(scene, samples[scene.size if spec.made_split else (*scene.size, scene.split)]) for scene in scenes]


def assert_same_objects(spec, scenes, task, classes=NAMES, made_split=False):
    assert (spec.task, spec.classes, spec.made_split) == (task, classes, made_split)
    for scene, sample in by_scene(spec, scenes):
        assert len(sample.instances) == len(scene.things)
        for thing in scene.things:
            item = min(sample.instances, key=lambda item: np.abs(np.subtract(item.box, thing.box)).sum())
            assert (spec.classes[item.label], item.crowd) == (thing.name, False)
            assert np.allclose(item.box, thing.box, atol=0.15 if thing.kind in ('circle', 'ellipse') else 0.02)
            if task == 'instances' and thing.kind in ('polygon', 'turned'):
                assert np.allclose(item.segmentation, [thing.points.ravel()], atol=0.02)
            elif task == 'instances':
                wrong = (pixels_of(item, sample) != thing.pixels).sum()
                assert wrong <= (0.08 * thing.pixels.sum() if thing.kind in ('circle', 'ellipse') else 0)


def assert_same_pixels(spec, scenes, background='background', made_split=False):
    assert (spec.task, spec.classes, spec.made_split) == ('semantic', [background, *NAMES], made_split)
    for scene, sample in by_scene(spec, scenes):
        assert np.array_equal(spec.label_mapping.read(sample.mask_path), scene.label_map())
        assert list(sample.mask_pixels) == np.unique(scene.label_map(), return_counts=True)[1].tolist()


def runs_of(values):
    """The lengths of the runs of 0 and of 1 in turn."""
    return np.diff(np.flatnonzero(np.diff(np.ravel(values).astype(int), prepend=0, append=2)), prepend=0).tolist()


def said(spec, *levels):
    return '\n'.join(
        f'{finding} {finding.places}' for finding in spec.findings if finding.level in levels or not levels
    )
