"""TIFF files with any bands, depth and layout, and their georeferencing."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import tifffile
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC

# Pixel scale, tie points, transformation, the three tags of the coordinate system, and rational polynomials.
_GEO_TAGS = (33550, 33922, 34264, 34735, 34736, 34737, 50844)
_ORIENTATION, _GDAL_NO_DATA = 274, 42113
_ALPHAS = (EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA)
_DEFLATE = (COMPRESSION.ADOBE_DEFLATE, COMPRESSION.DEFLATE)

Tags = list[tuple[int, int, int, Any, bool]]  # as `tifffile.imwrite` takes them


class Tiff:
    """An open file as one image, whose bands are the samples of all its pages. Overviews are left out."""

    def __init__(self, file: tifffile.TiffFile) -> None:
        self._file = file
        every = [series for series in file.series if not (series.keyframe.is_reduced or series.keyframe.is_mask)]
        every = every or list(file.series)
        self._page: Any = every[0].keyframe
        self.height, self.width = _size(every[0])
        self._series = [series for series in every if _size(series) == (self.height, self.width)]
        self.dtype = np.result_type(*(series.dtype for series in self._series))
        self.samples = sum(series.size for series in self._series) // (self.height * self.width)
        # Beside a colour photograph, smaller pages are previews. Elsewhere they may be bands.
        is_photograph = self._page.samplesperpixel >= 3 and self.dtype == np.uint8
        levels = [level for series in every for level in series.levels if not level.keyframe.is_reduced]
        self.has_other_pages = any(
            not is_photograph or math.prod(_size(level)) >= self.height * self.width
            for level in levels
            if _size(level) != (self.height, self.width)
        )
        tag = self._page.tags.valueof(_ORIENTATION, 1)
        self.orientation = int(tag) if tag in range(1, 9) else 1

    @property
    def alpha(self) -> int | None:
        """The position of the sample that the file calls alpha."""
        extra = self._page.extrasamples
        found = [index for index, kind in enumerate(extra, self._page.samplesperpixel - len(extra)) if kind in _ALPHAS]
        return found[0] if len(found) == 1 and self.samples == self._page.samplesperpixel else None

    @property
    def is_picture(self) -> bool:
        """Whether it is one page of grey levels or colours in at most 8 bits, or of a palette's colours or inks."""
        page = self._page
        if self.samples != page.samplesperpixel or page.imagelength != self.height:
            return False
        if page.photometric in (PHOTOMETRIC.PALETTE, PHOTOMETRIC.SEPARATED):
            return self.dtype.itemsize == 1
        return self.dtype in (np.uint8, np.bool_) and self.samples - (self.alpha is not None) in (1, 3)

    @property
    def holds_levels(self) -> bool:
        """Whether the stored bytes are the brightness, with no table or colour space in between."""
        return self._page.photometric in (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.RGB) and self._page.bitspersample == 8

    @property
    def misleads_pillow(self) -> bool:
        """Whether Pillow or OpenCV could return wrong pixels without an error."""
        page, series = self._page, self._series[0]
        planar = page.samplesperpixel > 1 and page.planarconfig == tifffile.PLANARCONFIG.SEPARATE
        # libtiff stops reading before a strip's checksum.
        unchecked = page.compression in _DEFLATE and self.is_picture and self.holds_levels and self.alpha is None
        if page.samplesperpixel > 6:  # It gives up, with a line on standard error.
            return True
        return unchecked or (planar and self.dtype != np.uint8) or _axes(series) != _stated_axes(series)

    @property
    def no_data(self) -> float | None:
        text = self._page.tags.valueof(_GDAL_NO_DATA)
        return float(text.replace(',', '.')) if text else None

    @property
    def georeferencing(self) -> Tags:
        tags = [tag for tag in self._page.tags if tag.code in _GEO_TAGS]
        return [tag.astuple() if tag.dtype == 2 else (tag.code, tag.dtype, tag.count, tag.value, True) for tag in tags]

    def check_whole(self) -> None:
        """Find a truncated file without decoding it."""
        for page in (page for series in self._series for page in series):
            ends = map(sum, zip(page.dataoffsets, page.databytecounts, strict=True)) if page else [math.inf]
            if max(ends) > self._file.filehandle.size:
                raise OSError('it ends before its pixels do')

    def read(self) -> np.ndarray:
        """(H, W, samples), as stored."""
        self.check_whole()
        parts = [
            np.moveaxis(series.asarray(), _axes(series), (0, 1)).reshape(self.height, self.width, -1)
            for series in self._series
        ]
        pixels = parts[0] if len(parts) == 1 else np.dstack(parts)
        inverted = self._page.photometric == PHOTOMETRIC.MINISWHITE and pixels.dtype.kind == 'u'
        return (2**self._page.bitspersample - 1) - pixels if inverted else pixels


def is_tiff(path: str | Path) -> bool:
    with open(path, 'rb', buffering=0) as file:
        return file.read(4) in (b'II*\0', b'MM\0*', b'II+\0', b'MM\0+')


@contextmanager
def open_tiff(path: str | Path) -> Iterator[Tiff]:
    # An OME file may name others as its parts. Those are images of their own here.
    with tifffile.TiffFile(path, _multifile=False) as file:
        yield Tiff(file)


def write_geotiff(file: BinaryIO, labels: np.ndarray, georeferencing: Tags, palette: np.ndarray) -> None:
    """Write (H, W) labels, with the (256, 3) colours in which a viewer is to show them."""
    colours = palette.T.astype(np.uint16) * 257 if labels.dtype == np.uint8 else None
    tifffile.imwrite(file, labels, colormap=colours, compression='zlib', extratags=georeferencing, metadata=None)


def _axes(series: Any) -> tuple[int, int]:
    """Where the rows and the columns are in a series' array."""
    if series.kind == 'shaped' and series.axes == 'QYX':
        # Given an (H, W, bands) array and no more, tifffile writes a page for each row, and notes only the shape.
        first, second, last = series.shape
        if last < min(first, second) or last != first == second > 32:
            return 0, 1
    return _stated_axes(series)


def _stated_axes(series: Any) -> tuple[int, int]:
    return series.axes.index('Y'), series.axes.index('X')


def _size(series: Any) -> tuple[int, int]:
    rows, columns = _axes(series)
    return series.shape[rows], series.shape[columns]
