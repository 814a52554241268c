"""Downloading one file over HTTP, so that it appears whole or not at all."""

import hashlib
from collections.abc import Generator
from contextlib import closing
from http.client import HTTPException
from pathlib import Path
from urllib.request import urlopen

from tqdm import tqdm

from swin_dense.errors import UserError
from swin_dense.files import write_atomically
from swin_dense.weights.zoo import published_hash

CHUNK_BYTES = 1 << 20
TIMEOUT_SECONDS = 60


def download(url: str, destination: Path) -> Path:
    """Fetch `url` into `destination`, with a progress bar. A failure leaves any earlier file as it was."""
    if not url.startswith(('http://', 'https://')):
        raise UserError(f'Cannot download {url}: give an http:// or https:// address.')
    with write_atomically(destination) as file, closing(_chunks(url, destination)) as chunks:
        digest = hashlib.sha256()
        for chunk in chunks:
            file.write(chunk)
            digest.update(chunk)
        if not digest.hexdigest().startswith(expected := published_hash(url)):
            raise UserError(
                f'The download of {url} is damaged, or another file: its SHA-256 begins with {digest.hexdigest()[:8]}, '
                f'not {expected}. Try again, or fetch a copy that you trust and save it as {destination}.'
            )
    return destination


def _chunks(url: str, destination: Path) -> Generator[bytes, None, None]:
    """Yield the body. As a generator, this keeps network errors apart from the caller's disk errors."""
    try:
        with urlopen(url, timeout=TIMEOUT_SECONDS) as response:
            expected, received = response.length, 0
            with tqdm(desc=destination.name, total=expected, unit='B', unit_scale=True, disable=None) as bar:
                while chunk := response.read(CHUNK_BYTES):
                    received += len(chunk)
                    bar.update(len(chunk))
                    yield chunk
        if expected is not None and received != expected:
            raise HTTPException(f'the connection ended after {received} of {expected} bytes')
    except (OSError, HTTPException, ValueError) as error:
        raise UserError(
            f'Cannot download {url}: {error}. Check the address and the connection, '
            f'or fetch the file another way and save it as {destination}.'
        ) from error
