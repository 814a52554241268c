"""Generated 16-bit scenes in which only the absolute value of the last band shows the class.

python tests/scenes.py DIR [SEED]
"""

import sys
from pathlib import Path

import cv2
import numpy as np
import tifffile
from PIL import Image

LEVELS = np.array([1000, 1600, 2200, 2800])


def patches(random, size, count):
    """Smooth regions, numbered below `count`."""
    return np.argmax(
        [cv2.resize(random.normal(size=(4, 4)), size[::-1], interpolation=cv2.INTER_CUBIC) for _ in range(count)],
        axis=0,
    )


def scene(random, size, bands=5):
    """Each scene lacks some classes, so neither contrast nor a scaling of its own could tell them apart."""
    present = random.permutation(len(LEVELS))[: random.integers(2, 4)]
    labels = present[patches(random, size, len(present))]
    decoys = [random.uniform(500, 9000, 3)[patches(random, size, 3)] for _ in range(bands - 1)]
    values = np.dstack([*decoys, LEVELS[labels]]) + random.normal(0, 100, (*size, bands))
    if random.random() < 0.3:
        values[random.integers(size[0]), random.integers(size[1])] = 65535
    return values.clip(0).astype(np.uint16), labels.astype(np.uint8)


def write_scenes(root, seed=0, train=64, val=16, size=(256, 256), bands=5):
    random = np.random.default_rng(seed)
    for split, count in (('train', train), ('val', val)):
        for kind in ('images', 'masks'):
            (root / kind / split).mkdir(parents=True)
        for index in range(count):
            values, labels = scene(random, size, bands)
            layout = dict(photometric='minisblack', planarconfig='contig' if bands > 1 else None)
            tifffile.imwrite(root / f'images/{split}/{split}{index}.tif', values.squeeze(), **layout)
            Image.fromarray(labels).save(root / f'masks/{split}/{split}{index}.png')
    (root / 'classes.txt').write_text(''.join(f'{label} level_{level}\n' for label, level in enumerate(LEVELS)))
    return root


if __name__ == '__main__':
    write_scenes(Path(sys.argv[1]), *map(int, sys.argv[2:]))
