"""Decoding JPEG so that damage is an error. libjpeg only warns of it, and Pillow and OpenCV go on with wrong pixels."""

import re

import numpy as np
import simplejpeg

_SPARE_BYTES = re.compile(r'(\d+) extraneous bytes before marker')
_CAMERA_SLACK = 7  # Many webcams leave a few bytes before a marker. Damage leaves whole blocks.


def decode_jpeg(content: bytes, is_cmyk: bool) -> np.ndarray | None:
    """(H, W, 3) RGB, or None for a file that is unusual but not known to be damaged. Raises OSError for damage."""
    try:
        simplejpeg.decode_jpeg_header(content)
    except (ValueError, KeyError):
        return None
    try:
        pixels = simplejpeg.decode_jpeg(content, 'CMYK' if is_cmyk else 'RGB', strict=True)
    except ValueError as warning:
        if 'Corrupt JPEG data' in str(warning) and not _is_padding(str(warning), content):
            raise OSError(str(warning)) from None
        return None
    return None if is_cmyk else pixels


def _is_padding(warning: str, content: bytes) -> bool:
    if not (spare := _SPARE_BYTES.search(warning)):
        return False
    count, end = int(spare[1]), content.rfind(b'\xff\xd9')
    return count <= _CAMERA_SLACK or (warning.endswith('0xd9') and len(set(content[end - count : end])) == 1)
