"""How a model reads images: as 8-bit RGB, or as bands with a scaling that was fitted on its training set."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from swin_dense.data.images import MAX_VALUES, Header, ImageError, Raster, Source, read_header, read_image, read_raster
from swin_dense.errors import UserError

_FITTED_IMAGES, _FITTED_PIXELS = 64, 16384  # and pixels in each
_LARGEST_VALUE = 1e30  # Beyond it lie infinity and float32's limits, which stand for no data.
_TAIL, _TAIL_LIMIT = 64, 768  # on the scale of 0 to 255: where the logarithm bends, and where it ends
_ROWS = 256  # that are scaled at once, which bounds the temporary arrays
_FRACTIONS, _COUNTS = 2, 16  # Values up to the first are not in the units of values that pass the second.


class Scaling(msgspec.Struct, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """Each band's `low` becomes 0 and its `high` 255. Values beyond them are compressed, and keep their order."""

    dtype: str  # of the training images
    low: list[float]
    high: list[float]
    no_data: float | None = None  # for arrays, and files that state none
    alpha_is_band: bool = False

    def __post_init__(self) -> None:
        if len(self.low) != len(self.high) or not self.low or not np.less(self.low, self.high).all():
            raise ValueError('`low` and `high` need a number for each band, and `low` the smaller')

    def __call__(self, values: np.ndarray, bands: slice = slice(None)) -> np.ndarray:
        """(H, W, bands) float32, with 0 where there are no data."""
        low, high, values = np.array(self.low[bands]), np.array(self.high[bands]), values[..., bands]
        scaled = np.empty(values.shape, np.float32)
        exact = np.result_type(values.dtype, np.float32)
        for top in range(0, len(values), _ROWS):
            part = values[top : top + _ROWS]
            missing = _missing(part)
            levels = np.subtract(np.ma.getdata(part), low.astype(exact), dtype=exact)
            levels[missing] = 0
            levels *= (255 / (high - low)).astype(exact)
            inside = levels.clip(0, 255)
            outside = levels != inside
            excess = levels[outside] - inside[outside]
            inside[outside] += np.copysign(np.minimum(_TAIL * np.log1p(np.abs(excess) / _TAIL), _TAIL_LIMIT), excess)
            scaled[top : top + _ROWS] = inside
        return scaled

    def suits(self, other: 'Scaling') -> bool:
        """Whether it also serves images for which `other` was fitted."""
        if (self.dtype, len(self.low), self.alpha_is_band) != (other.dtype, len(other.low), other.alpha_is_band):
            return False
        shared = np.minimum(self.high, other.high) - np.maximum(self.low, other.low)
        return bool((4 * shared >= np.maximum(self.high, other.high) - np.minimum(self.low, other.low)).all())


class Reader(msgspec.Struct, omit_defaults=True, forbid_unknown_fields=True):
    """The arguments of the `ReadImage` step that say how values are read. By default: grey or RGB, in 8 bits."""

    scaling: Scaling | None = None
    force_rgb: bool = False  # Take any image as `read_image` shows it, which is what checkpoints of format 1 do.

    @classmethod
    def of(cls, step: Any) -> 'Reader':
        """From the settings of a `ReadImage` step."""
        try:
            return msgspec.convert({key: step[key] for key in cls.__struct_fields__ if key in step}, cls)
        except msgspec.ValidationError as error:
            raise UserError(f'The settings of ReadImage are wrong: {error}.') from error

    @property
    def settings(self) -> dict[str, Any]:
        return msgspec.to_builtins(self)

    @property
    def channels(self) -> int:
        """Of the model's input. One band is repeated, as 8-bit grey is, so that any RGB model takes it."""
        return len(self.scaling.low) if self.scaling and len(self.scaling.low) > 1 else 3

    @property
    def kind(self) -> str:
        return _describe(len(self.scaling.low), self.scaling.dtype) if self.scaling else 'grey or RGB'

    def read(self, source: Source) -> np.ndarray:
        """The upright (H, W, bands) values, masked where there are no data. Any part of them can be read again."""
        if isinstance(source, np.ndarray) and not self.scaling:
            is_rgb = source.dtype == np.uint8 and source.shape[2:] == (3,) and source.size
            return source if is_rgb else read_image(source)
        if self.force_rgb:
            return read_image(source)
        name = 'the array' if isinstance(source, np.ndarray) else getattr(source, 'filename', source) or 'the image'
        raster = _as_raster(source) if isinstance(source, np.ndarray) else read_raster(source)
        if not self.scaling:
            self.check(name, raster.values.shape[2], raster.values.dtype.name)
            return read_image(raster.values if raster.alpha is None else np.dstack([raster.values, raster.alpha]))
        values = _masked(raster, self.scaling.no_data, self.scaling.alpha_is_band)
        if raster.alpha is not None and values.shape[2] == len(self.scaling.low) - 1:
            raise ImageError(name, f'calls a band alpha, but the model takes {self.kind}. Save it as a plain band.')
        self.check(name, values.shape[2], values.dtype.name)
        if (values.dtype.kind == 'f') != self.scaling.dtype.startswith('float'):
            _check_units(name, values, self.scaling)
        return values

    def check(self, name: object, bands: int, dtype: str) -> None:
        """Refuse an image whose values would not mean what those of the training images did."""
        if self.scaling:
            fits = bands == len(self.scaling.low) and (dtype == 'uint8') == (self.scaling.dtype == 'uint8')
        else:
            fits = self.force_rgb or bands in (1, 3)
        if not fits:
            remedy = 'Give it images like those it is trained on' + (
                ', as (H, W, bands).' if name == 'the array' else '.'
            )
            raise ImageError(name, f'holds {_describe(bands, dtype)}, but the model takes {self.kind}. {remedy}')

    def scale(self, values: np.ndarray) -> np.ndarray:
        """What `read` returned, as a pipeline's (H, W, channels) input: uint8 RGB, or float32 on the same scale."""
        if not self.scaling:
            return np.ascontiguousarray(values)
        scaled = self.scaling(values)
        return scaled.repeat(3, axis=2) if scaled.shape[2] == 1 else scaled

    def show(self, values: np.ndarray) -> np.ndarray:
        """What `read` returned, as uint8 RGB to draw on: the first three bands, or the first of fewer."""
        if not self.scaling:
            return values
        bands, picture = slice(3 if values.shape[2] >= 3 else 1), np.empty((*values.shape[:2], 3), np.uint8)
        for top in range(0, len(values), _ROWS):
            picture[top : top + _ROWS] = self.scaling(values[top : top + _ROWS], bands).clip(0, 255).round()
        return picture

    def picture(self, source: Source) -> np.ndarray:
        return self.show(self.read(source))

    def __str__(self) -> str:
        if not self.scaling:
            return self.kind
        ranges = [f'{low:g} to {high:g}' for low, high in zip(self.scaling.low, self.scaling.high, strict=True)]
        alpha = ' (the last is marked as alpha, but does not behave as one)' * self.scaling.alpha_is_band
        listed = ', '.join(ranges[:16] + ['...'] * (len(ranges) > 16))
        return f'{self.kind}{alpha}, scaled from {listed}'


def fit_reader(paths: Sequence[Path], images: int = _FITTED_IMAGES) -> Reader:
    """The reader for a training set, from some `images` spread evenly over it."""
    chosen = spread(paths, images)
    headers = [read_header(path) for path in chosen]
    for path, problem in odd_images(chosen, headers):
        raise ImageError(path, problem)
    bands, dtype = Counter(header[3:5] for header in headers).most_common(1)[0][0]
    # GDAL and tifffile mark a fourth band as alpha unless they are told not to.
    alpha_is_band = all(header.doubtful_alpha for header in headers) and not _is_transparency(chosen)
    if (bands, dtype) == (3, 'uint8') and not alpha_is_band:
        return Reader()
    random, samples, stated = np.random.default_rng(0), [], set()
    for raster in map(read_raster, chosen):
        values = _masked(raster, None, alpha_is_band)
        pixels = values[tuple(random.integers(side, size=_FITTED_PIXELS) for side in values.shape[:2])]
        samples.append(np.where(_missing(pixels), np.nan, np.ma.getdata(pixels).astype(float)))
        stated.add(raster.no_data if raster.no_data is None or abs(raster.no_data) < _LARGEST_VALUE else None)
    low, high = map(list, zip(*map(_usual_range, np.concatenate(samples).T), strict=True))
    no_data = stated.pop() if len(stated) == 1 else None
    return Reader(Scaling(dtype=dtype, low=low, high=high, no_data=no_data, alpha_is_band=alpha_is_band))


def odd_images(paths: Sequence[Path], headers: Sequence[Header | None]) -> Iterator[tuple[Path, str]]:
    """The images that one model cannot read along with most of the others, each with the reason."""
    kinds = Counter(header[3:5] for header in headers if header)
    if len(kinds) < 2:
        return
    bands, dtype = kinds.most_common(1)[0][0]
    for path, header in zip(paths, headers, strict=True):
        if not header or ((bands, dtype) == (3, 'uint8') and header.bands in (1, 3)):
            continue
        if header.bands != bands or _number_kind(header.dtype) != _number_kind(dtype):
            found, usual = _describe(header.bands, header.dtype), _describe(bands, dtype)
            yield path, f'holds {found}, but most of the images hold {usual}. Convert or remove it.'


def spread(paths: Sequence[Path], count: int = _FITTED_IMAGES) -> list[Path]:
    return [paths[index * len(paths) // min(count, len(paths))] for index in range(min(count, len(paths)))]


def _usual_range(values: np.ndarray) -> tuple[float, float]:
    """The range of all but the outer hundredths, rounded to a thousandth of itself."""
    values = values[~np.isnan(values)]
    if not values.size:
        return 0.0, 1.0
    least, most = np.quantile(values, [0.001, 0.999], method='nearest')
    # Fill values that no tag declares, and saturated pixels, pile up at the very ends.
    between = values[(values > least) & (values < most)]
    ranges: list[Any] = (
        [np.quantile(between, [0.01, 0.99], method='nearest')] if between.size > values.size / 100 else []
    )
    ranges += [(least, most), (least, least + max(1, abs(least) / 1000))]
    low, high = next((float(low), float(high)) for low, high in ranges if low < high)
    digits = 2 - math.floor(math.log10(high - low))
    return round(low, digits), round(high, digits)


def _as_raster(array: np.ndarray) -> Raster:
    if array.ndim not in (2, 3) or not 0 < array.size <= MAX_VALUES or array.dtype.kind not in 'buif':
        limit = f'up to {MAX_VALUES:,} numbers'
        raise UserError(f'An image array holds {limit} as (H, W) or (H, W, bands), not {array.dtype} {array.shape}.')
    return Raster(array[..., None] if array.ndim == 2 else array)


def _masked(raster: Raster, no_data: float | None, alpha_is_band: bool) -> np.ndarray:
    values, alpha = raster.values, raster.alpha
    if alpha is not None and alpha_is_band:
        values, alpha = np.dstack([values, alpha]), None
    no_data = no_data if raster.no_data is None else raster.no_data
    if no_data is not None and abs(no_data) < _LARGEST_VALUE:
        values = np.ma.masked_array(values, np.ma.getdata(values) == no_data)
    if alpha is not None:
        values = np.ma.masked_array(values, (alpha == 0)[..., None].repeat(values.shape[2], axis=2))
    return values


def _missing(values: np.ndarray) -> np.ndarray:
    missing = np.ma.getmaskarray(values)
    if values.dtype.kind == 'f':
        return missing | ~(np.abs(np.ma.getdata(values)) < np.float32(_LARGEST_VALUE))
    return missing


def _is_transparency(paths: Sequence[Path]) -> bool:
    """Whether the band that is marked as alpha behaves as one: most of what it shows is opaque."""
    alphas = [np.asarray(read_raster(path).alpha) for path in spread(paths, 8)]
    full = (255, 1 if alphas[0].dtype.kind in 'fb' else np.iinfo(alphas[0].dtype).max)
    return bool(2 * sum(np.isin(alpha, full).sum() for alpha in alphas) >= sum(map(np.count_nonzero, alphas)))


def _check_units(name: object, values: np.ndarray, scaling: Scaling) -> None:
    """Whole numbers may be passed as floats. Reflectances from 0 to 1 may not stand in for counts, nor the reverse."""
    present = np.abs(np.ma.getdata(values)[~_missing(values)])
    largest, usual = float(present.max(initial=0)), max(map(abs, scaling.low + scaling.high))
    are_fractions = largest <= _FRACTIONS and (present % 1).any()  # not just a dark tile
    if (are_fractions and usual > _COUNTS) or (usual <= _FRACTIONS and largest > _COUNTS):
        problem = f'holds {values.dtype} up to {largest:g}, but the model takes {scaling.dtype} up to about {usual:g}.'
        raise ImageError(name, f'{problem} Give it values in the units that it is trained on.')


def _number_kind(dtype: str) -> str:
    return dtype if dtype == 'uint8' else 'float' if dtype.startswith('float') else 'integer'


def _describe(bands: int, dtype: str) -> str:
    return '8-bit grey or RGB' if (bands, dtype) == (3, 'uint8') else f'{bands} band{"s" * (bands > 1)} of {dtype}'
