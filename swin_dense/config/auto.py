"""The rules that choose a recipe from the data and the hardware, where no config is given."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from swin_dense.config.recipe import Recipe
from swin_dense.data.bands import fit_reader
from swin_dense.data.spec import DatasetSpec
from swin_dense.data.statistics import finest_detail

Reasons = Iterator[tuple[str, str]]  # the name of a choice, and what was chosen and why


class Budget(NamedTuple):
    """What a kind of device can afford."""

    config: str
    start: str | None  # a trained model of the zoo to start from
    pixels: int  # in one training input
    longest: int  # side of an image that is predicted whole
    steps: tuple[int, int]  # fewest and most


_BUDGETS = {
    ('cpu', 'objects'): Budget('cascade_swin_t_lite', None, 384**2, 1400, (600, 2000)),
    ('cpu', 'semantic'): Budget('upernet_swin_t_lite', None, 320**2, 1400, (600, 2000)),
    ('gpu', 'objects'): Budget('cascade_swin_t_coco', 'cascade_swin_t_coco', 896**2, 2000, (1000, 20000)),
    ('gpu', 'semantic'): Budget('upernet_swin_t_ade20k', 'upernet_swin_t_ade20k', 512**2, 2000, (1000, 20000)),
}
# The pixels that the finest detail should span: an object's side, or the width of a thin class. A token spans four.
_ENOUGH = {'objects': 16, 'semantic': 4}
_BYTES_PER_PIXEL = {'objects': 5000, 'semantic': 12000}  # generous estimates of a training step's memory
_PASSES = 20  # over the training pixels


@dataclass(frozen=True)
class Hardware:
    free_bytes: int | None = None  # on the GPU; None for a CPU
    cores: int = 1


def choose_recipe(spec: DatasetSpec, hardware: Hardware) -> tuple[Recipe, dict[str, str]]:
    """The recipe, and the reason for each choice."""
    kind, device = 'semantic' if spec.task == 'semantic' else 'objects', 'gpu' if hardware.free_bytes else 'cpu'
    budget = _BUDGETS[device, kind]
    recipe = Recipe(budget.config, start=budget.start)
    why = 'narrow heads, for a CPU' if device == 'cpu' else 'the full model, for a GPU'
    reasons = [('Model', f'{budget.config}, since the labels are {spec.task}; {why}.')]
    reasons += _choose_size(recipe, spec, budget, kind)
    reasons += _choose_for_objects(recipe, spec) if kind == 'objects' else ()
    reasons += _cheapen_steps(recipe, spec) if (device, kind) == ('cpu', 'objects') else ()
    reasons += _choose_batch_and_length(recipe, spec, budget, hardware, kind)
    return recipe, dict(reasons)


def _median_size(spec: DatasetSpec) -> tuple[float, float]:
    long, short = np.median([sorted((sample.width, sample.height), reverse=True) for sample in spec.splits['train']], 0)
    return float(long), float(short)


def _choose_size(recipe: Recipe, spec: DatasetSpec, budget: Budget, kind: str) -> Reasons:
    """Shrink images to the budget, but no further than their finest detail allows. Crop what is then too large."""
    (long, short), detail = _median_size(spec), finest_detail(spec)
    affordable, needed = math.sqrt(budget.pixels / (long * short)), _ENOUGH[kind] / (detail * long)
    # A label map costs as much whole as in crops, so there the budget holds for the short side.
    affordable *= math.sqrt(long / short) * 1.125 if kind == 'semantic' else 1
    # Enlarging adds nothing to see, but gives a small thing more tokens.
    factor = max(min(affordable, 1), min(needed, max(1, min(affordable, 2))))
    things = 'the thinnest class is' if kind == 'semantic' else 'small objects are'
    seen = f'images are about {long:.0f}x{short:.0f}, and {things} {detail * long:.0f} pixels across'
    side = 32 * round(math.sqrt(budget.pixels) / 32)
    if factor * long > budget.longest:
        recipe.crop, recipe.tile = side, 2 * side
        yield 'Size', f'crops of {side} at full resolution, and prediction in tiles of {recipe.tile}, since {seen}.'
        return
    if kind == 'objects' and 1 > factor > 1.15 * needed and factor * short > 256:
        factor = 32 * (factor * short // 32) / short  # Inputs are padded to a multiple of 32, which costs as pixels do.
    recipe.scale = (round(1.25 * factor * long), round(factor * short))
    if kind == 'semantic' or factor**2 * long * short > 1.5 * budget.pixels:
        recipe.crop = min(side, 32 * math.ceil(factor * short / 32))
    crops = f', in crops of {recipe.crop} that seek out each class' if recipe.crop else ''
    yield 'Size', f'{factor * long:.0f}x{factor * short:.0f}{crops}, since {seen}.'


def _choose_for_objects(recipe: Recipe, spec: DatasetSpec) -> Reasons:
    long, short = _median_size(spec)
    small = finest_detail(spec) * long * (recipe.scale[1] / short if recipe.scale else 1)
    if small < 28:
        # An anchor is this many strides wide, and the finest stride is 4.
        recipe.anchors = [max(2, round(small / 4)), 8][: 1 if recipe.start else 2]  # A trained head has one size.
        yield 'Anchors', f'from {4 * recipe.anchors[0]} pixels and not 32, since small objects span {small:.0f}.'
    most = max(len(sample.instances) for samples in spec.splits.values() for sample in samples)
    if most > 66:
        recipe.max_detections = 50 * math.ceil(1.5 * most / 50)
        yield 'Detections', f'up to {recipe.max_detections}, since an image holds up to {most} objects.'


def _cheapen_steps(recipe: Recipe, spec: DatasetSpec) -> Reasons:
    """On a CPU, a detector gains more from further steps than from further layers."""
    recipe.box_convs = 2
    # ImageNet's first stages suit photographs. Other bands or depths have to be learnt there.
    if not fit_reader([sample.path for sample in spec.splits['train']]).scaling:
        recipe.frozen_stages = 2
        yield 'Frozen', 'the first two stages of the backbone, which leaves time for more steps.'


def _choose_batch_and_length(
    recipe: Recipe, spec: DatasetSpec, budget: Budget, hardware: Hardware, kind: str
) -> Reasons:
    images, (long, short) = len(spec.splits['train']), _median_size(spec)
    pixels = long * short * (recipe.scale[1] / short if recipe.scale else 1) ** 2
    if hardware.free_bytes:
        fitting = int(
            0.8 * hardware.free_bytes / (_BYTES_PER_PIXEL[kind] * (recipe.crop**2 if recipe.crop else pixels))
        )
        recipe.batch_size, recipe.with_cp = max(2, min(fitting, 8, images // 4)), fitting < 2
        recipe.workers = min(hardware.cores - 1, 4)
        saving = ', recomputing activations' if recipe.with_cp else ''
        yield 'Batch', f'{recipe.batch_size}{saving}, for {hardware.free_bytes / 2**30:.0f} GiB and {images} images.'
    else:
        yield 'Batch', '2 in float32, since a CPU gains little from a larger one, and its fast paths are for float32.'
    inputs = images * max(1, pixels / recipe.crop**2 if recipe.crop else 1)
    recipe.steps = int(np.clip(round(_PASSES * inputs / recipe.batch_size, -2), *budget.steps))
    yield 'Length', f'{recipe.steps} steps for {images} images. --minutes sets another.'
