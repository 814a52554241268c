"""The rules that choose a recipe from the data and the hardware, where no config is given."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from swin_dense.config.mirror import mirrored_classes
from swin_dense.config.recipe import Recipe
from swin_dense.data.bands import fit_reader
from swin_dense.data.spec import DatasetSpec
from swin_dense.data.statistics import finest_detail

Reasons = Iterator[tuple[str, str]]  # the name of a choice, and what was chosen and why


class Budget(NamedTuple):
    """What a kind of device can afford."""

    config: str
    start: str | None  # a trained model of the zoo to start from
    pixels: int  # in an image, once it is resized
    crop: int
    tile: int
    longest: int  # side of an image that is predicted whole
    steps: tuple[int, int]  # fewest and most


_BUDGETS = {
    ('cpu', 'objects'): Budget('cascade_swin_t_lean', None, 300**2, 288, 768, 1400, (600, 2000)),
    ('cpu', 'semantic'): Budget('upernet_swin_t_lean', None, 320**2, 224, 640, 1400, (800, 2000)),
    ('gpu', 'objects'): Budget('cascade_swin_t_coco', 'cascade_swin_t_coco', 896**2, 896, 1792, 2000, (1000, 20000)),
    ('gpu', 'semantic'): Budget(
        'upernet_swin_t_ade20k', 'upernet_swin_t_ade20k', 512**2, 512, 1024, 2000, (1000, 20000)
    ),
}
_STEP_PIXELS = 400**2  # on a CPU
# The pixels that the finest detail should span: an object's side, or the width of a thin class. A token spans four.
_ENOUGH = {'objects': 16, 'semantic': 6}
_ENLARGED = {'objects': 1, 'semantic': 4 / 3}  # if need be, whatever the budget: crops cost the same at any scale
_BYTES_PER_PIXEL = {'objects': 5000, 'semantic': 12000}  # generous estimates of a training step's memory
_CACHE_MB = 900
_PASSES = 20  # over the training pixels


@dataclass(frozen=True)
class Hardware:
    free_bytes: int | None = None  # on the GPU; None for a CPU
    cores: int = 1
    native_bf16: bool = False


def choose_recipe(spec: DatasetSpec, hardware: Hardware) -> tuple[Recipe, dict[str, str]]:
    """The recipe, and the reason for each choice."""
    kind, device = 'semantic' if spec.task == 'semantic' else 'objects', 'gpu' if hardware.free_bytes else 'cpu'
    budget = _BUDGETS[device, kind]
    recipe = Recipe(budget.config, start=budget.start)
    why = 'narrow heads, for a CPU' if device == 'cpu' else 'the full model, for a GPU'
    reasons = [('Model', f'{budget.config}, since the labels are {spec.task}; {why}.')]
    detail = finest_detail(spec) * _median_size(spec)[0]  # in pixels
    reasons += _choose_size(recipe, spec, budget, kind, detail)
    reasons += _choose_flips(recipe, spec)
    reasons += _choose_detection_cap(recipe, spec) if kind == 'objects' else ()
    if device == 'cpu':
        reasons += _choose_heads(recipe, spec, detail)
        reasons += _cheapen_steps(recipe, spec, hardware)
    elif kind == 'objects':
        reasons += _choose_anchors(recipe, spec, detail)
    reasons += _choose_batch_and_length(recipe, spec, budget, hardware, kind)
    return recipe, dict(reasons)


def _median_size(spec: DatasetSpec) -> tuple[float, float]:
    long, short = np.median([sorted((sample.width, sample.height), reverse=True) for sample in spec.splits['train']], 0)
    return float(long), float(short)


def _zoom(recipe: Recipe, spec: DatasetSpec) -> float:
    return recipe.scale[1] / _median_size(spec)[1] if recipe.scale else 1


def _pixels(recipe: Recipe, spec: DatasetSpec) -> tuple[float, float]:
    """In a resized image, and in the input that training takes from it."""
    whole = math.prod(_median_size(spec)) * _zoom(recipe, spec) ** 2
    return whole, min(whole, recipe.crop**2) if recipe.crop else whole


def _choose_size(recipe: Recipe, spec: DatasetSpec, budget: Budget, kind: str, detail: float) -> Reasons:
    """Shrink images to the budget, but no further than their finest detail allows. Crop what is then too large."""
    long, short = _median_size(spec)
    affordable, needed = math.sqrt(budget.pixels / (long * short)), _ENOUGH[kind] / detail
    # A label map costs as much whole as in crops, so there the budget holds for the short side.
    affordable *= math.sqrt(long / short) * 1.125 if kind == 'semantic' else 1
    # Enlarging adds nothing to see, but gives a small thing more tokens.
    factor = max(min(affordable, 1), min(needed, max(_ENLARGED[kind], min(affordable, 2))))
    factor = min(factor, max(1, budget.longest / long))  # Enlarging is not worth tiles.
    things = 'the thinnest class is' if kind == 'semantic' else 'small objects are'
    seen = f'images are about {long:.0f}x{short:.0f}, and {things} {detail:.0f} pixels across'
    if round(factor * long) > budget.longest:
        recipe.crop, recipe.tile = budget.crop, budget.tile
        yield (
            'Size',
            f'crops of {recipe.crop} at full resolution, and prediction in tiles of {recipe.tile}, since {seen}.',
        )
        return
    if kind == 'objects' and 1 > factor > 1.15 * needed and factor * short > 256:
        factor = 32 * (factor * short // 32) / short  # Inputs are padded to a multiple of 32, which costs as pixels do.
    recipe.scale = (round(1.25 * factor * long), round(factor * short))
    if kind == 'semantic' or factor**2 * long * short > 2 * budget.pixels:
        recipe.crop = min(budget.crop, 32 * math.ceil(factor * short / 32))
    crops = f', in crops of {recipe.crop} that seek out each class' if recipe.crop else ''
    yield 'Size', f'{factor * long:.0f}x{factor * short:.0f}{crops}, since {seen}.'


def _choose_flips(recipe: Recipe, spec: DatasetSpec) -> Reasons:
    why = mirrored_classes(spec.classes)
    recipe.flip = not why
    yield 'Flips', f'none, since {why}.' if why else "left to right, since no class is named as another's mirror image."


def _choose_detection_cap(recipe: Recipe, spec: DatasetSpec) -> Reasons:
    most = max(len(sample.instances) for samples in spec.splits.values() for sample in samples)
    if most > 66:
        recipe.max_detections = 50 * math.ceil(1.5 * most / 50)
        yield 'Detections', f'up to {recipe.max_detections}, since an image holds up to {most} objects.'


def _choose_anchors(recipe: Recipe, spec: DatasetSpec, detail: float) -> Reasons:
    if (small := detail * _zoom(recipe, spec)) < 28:
        # An anchor is this many strides wide, and the finest stride is 4. A trained head has one size.
        recipe.anchors = [max(2, round(small / 4))]
        yield 'Anchors', f'from {4 * recipe.anchors[0]} pixels and not 32, since small objects span {small:.0f}.'


def _choose_heads(recipe: Recipe, spec: DatasetSpec, detail: float) -> Reasons:
    if spec.task != 'semantic':
        whole, seen = _pixels(recipe, spec)
        count = seen / whole * np.mean([len(sample.instances) for sample in spec.splits['train']])
        recipe.rois = int(np.clip(16 * math.ceil(count / 4), 48, 128))
        yield 'RoIs', f'{recipe.rois} in a training input, which holds about {max(count, 1):.0f} objects.'
    elif (width := detail * _zoom(recipe, spec)) < 8:
        recipe.fine = True
        yield 'Logits', f'one for 2x2 pixels and not 4x4, since the thinnest class spans {width:.0f}.'


def _cheapen_steps(recipe: Recipe, spec: DatasetSpec, hardware: Hardware) -> Reasons:
    """On a CPU, further steps gain more than further layers or digits."""
    # ImageNet's first stages suit photographs. Other bands or depths have to be learnt there.
    if not fit_reader([sample.path for sample in spec.splits['train']]).scaling:
        recipe.frozen_stages = 2
        yield 'Frozen', 'the first two stages of the backbone, which leaves time for more steps.'
    whole, seen = math.prod(_median_size(spec)), _pixels(recipe, spec)[1]
    if whole > 4 * seen:
        recipe.cache_mb = _CACHE_MB
        yield 'Loading', f'up to {_CACHE_MB} MB of images stay decoded, since each is {whole / seen:.0f} inputs large.'
    recipe.bf16 = hardware.native_bf16
    yield 'Precision', 'bf16, which this CPU computes faster.' if recipe.bf16 else 'fp32, as this CPU lacks bf16.'


def _choose_batch_and_length(
    recipe: Recipe, spec: DatasetSpec, budget: Budget, hardware: Hardware, kind: str
) -> Reasons:
    images, (whole, seen) = len(spec.splits['train']), _pixels(recipe, spec)
    if hardware.free_bytes:
        fitting = int(0.8 * hardware.free_bytes / (_BYTES_PER_PIXEL[kind] * seen))
        recipe.batch_size, recipe.with_cp = max(2, min(fitting, 8, images // 4)), fitting < 2
        recipe.workers = min(hardware.cores - 1, 4)
        saving = ', recomputing activations' if recipe.with_cp else ''
        yield 'Batch', f'{recipe.batch_size}{saving}, for {hardware.free_bytes / 2**30:.0f} GiB and {images} images.'
    else:
        fewest = 2 if kind == 'semantic' else 1  # for its batch norms
        recipe.batch_size = int(np.clip(round(_STEP_PIXELS / seen), fewest, 4))
        yield 'Batch', f'{recipe.batch_size}, since a CPU gains more from further steps than from larger ones.'
    recipe.steps = int(np.clip(round(_PASSES * images * whole / seen / recipe.batch_size, -2), *budget.steps))
    yield 'Length', f'{recipe.steps} steps for {images} images. --minutes sets another.'
