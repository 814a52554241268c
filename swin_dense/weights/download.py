"""Downloading one file over HTTP, so that it appears whole or not at all."""

from collections.abc import Generator
from contextlib import closing
from http.client import HTTPException
from pathlib import Path
from urllib.request import urlopen

from tqdm import tqdm

from swin_dense.errors import UserError
from swin_dense.files import write_atomically

CHUNK_BYTES = 1 << 20
TIMEOUT_SECONDS = 60


def download(url: str, destination: Path) -> Path:
    """Fetch `url` into `destination`, with a progress bar. A failure leaves any earlier file as it was."""
    if not url.startswith(('http://', 'https://')):
        raise UserError(f'Cannot download {url}: give an http:// or https:// address.')
    with write_atomically(destination) as file, closing(_chunks(url, destination)) as chunks:
        file.writelines(chunks)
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
