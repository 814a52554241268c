"""Class colours, and the name tags that are written on pictures."""

import colorsys
from collections.abc import Iterable, Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

Colour = tuple[int, int, int]

_FIRST_COLOURS = (
    (0, 158, 255), (255, 122, 0), (46, 204, 96), (240, 50, 110), (160, 100, 255), (255, 214, 0),
    (0, 214, 204), (255, 140, 220), (170, 220, 40), (176, 106, 56), (50, 70, 220), (200, 30, 30),
)  # fmt: skip


def colour(index: int) -> Colour:
    """A colour that is the same for `index` in every picture, and unlike those of its neighbours."""
    if index < len(_FIRST_COLOURS):
        return _FIRST_COLOURS[index]
    red, green, blue = colorsys.hsv_to_rgb(index * 0.618034 % 1, (0.9, 0.55)[index % 2], (1, 0.8, 0.62)[index % 3])
    return round(red * 255), round(green * 255), round(blue * 255)


def text_size(image: np.ndarray) -> int:
    """A letter height that stays readable when the whole image is fitted to a screen."""
    return max(10, round((image.shape[0] * image.shape[1]) ** 0.5 / 48))


@lru_cache(maxsize=256)
def _font_file(letters: frozenset[str]) -> str:
    """Matplotlib's DejaVu, or an installed font for the scripts that DejaVu lacks, such as Chinese."""
    import matplotlib

    default = str(Path(matplotlib.get_data_path(), 'fonts', 'ttf', 'DejaVuSans.ttf'))
    if not letters:
        return default
    from matplotlib.font_manager import fontManager, get_font

    installed = sorted(fontManager.ttflist, key=lambda font: (font.style != 'normal', font.weight != 400, font.fname))
    for file in [default, *(font.fname for font in installed if 'Last Resort' not in font.name)]:
        if Path(file).is_file() and all(get_font(file).get_char_index(ord(letter)) for letter in letters):
            return file
    return default


_font = lru_cache(maxsize=32)(ImageFont.truetype)


@lru_cache(maxsize=256)
def render_tag(text: str, size: int, background: Colour, max_width: int) -> np.ndarray:
    """One line of text on a coloured strip, shortened in the middle to fit `max_width`."""
    # File names that are not valid Unicode reach here with surrogates in them.
    text = ' '.join(text.encode(errors='replace').decode().split())
    font = _font(_font_file(frozenset(letter for letter in text if not letter.isascii())), size)
    margin = max(2, size // 4)
    shown, kept = text, min(len(text) // 2, max_width // 4)
    while kept > 1 and font.getlength(shown) + 2 * margin > max_width:
        kept -= 1
        shown = f'{text[:kept]}…{text[-kept:]}'
    tag = Image.new('RGB', (round(font.getlength(shown)) + 2 * margin, round(size * 1.35)), background)
    ink = 'black' if np.dot(background, (0.299, 0.587, 0.114)) > 135 else 'white'
    ImageDraw.Draw(tag).text((margin, tag.height / 2), shown, ink, font, anchor='lm')
    return np.asarray(tag)[:, :max_width]


class Tagger:
    """Writes tags on a picture so that none hides another."""

    def __init__(self, picture: np.ndarray) -> None:
        self.picture = picture
        self.size = text_size(picture)
        self.taken = np.zeros((0, 4), int)

    def write(self, text: str, background: Colour, spots: Iterable[Sequence[float]], size: int | None = None) -> bool:
        """Put the tag at the first free spot, if any. A spot (x, y, a, b) pins fractions (a, b) of it to (x, y)."""
        height, width = self.picture.shape[:2]
        tag = render_tag(text, size or self.size, background, width)
        rows, columns = tag.shape[:2]
        if rows > height:
            return False
        for x, y, across, down in spots:
            left = min(max(round(x - across * columns), 0), width - columns)
            top = min(max(round(y - down * rows), 0), height - rows)
            box = np.array([left, top, left + columns, top + rows])
            if not ((self.taken[:, :2] < box[2:]) & (self.taken[:, 2:] > box[:2])).all(axis=1).any():
                self.picture[top : top + rows, left : left + columns] = tag
                self.taken = np.vstack([self.taken, box])
                return True
        return False
