"""Writing files so that nothing is lost: a crash leaves the old file or the new one, and the user's files stay."""

import hashlib
import json
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from swin_dense.errors import UserError

MANIFEST = '.swin_dense_outputs'
_APPENDED = 'log'  # in place of a digest: the file is only added to, so an edit to it is never lost

# Names the files in a folder that are evidently ours, though no manifest says so.
Recogniser = Callable[[Path], Iterable[str]]


class WriteError(UserError):
    """The file system refused. The OSError is its cause."""


@contextmanager
def write_atomically(path: Path, when_whole: Callable[[Path], object] | None = None) -> Iterator[BinaryIO]:
    """Yield a binary file that takes the place of `path`, whatever is there, once it is whole and on the disk."""
    partial = path.with_name(f'{path.name}.{os.getpid()}.partial')
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open('wb') as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            if when_whole:
                when_whole(partial)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise WriteError(f'Cannot write {path}: {error.strerror or error}. Any earlier copy is unchanged.') from error


def cache_folder() -> Path:
    """Where downloads and the kernels' verdicts are kept."""
    default = Path(os.environ.get('XDG_CACHE_HOME') or '~/.cache', 'swin_dense')
    return Path(os.path.expanduser(os.environ.get('SWIN_DENSE_CACHE') or default))


def make_folder(path: Path) -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise WriteError(f'Cannot create the folder {path}: {error.strerror}. Choose another.') from error


class OutputFolder:
    """A folder in which only those files are replaced that swin_dense wrote, and that nobody has changed since.

    A hidden manifest lists each such file's relative name and digest, so the folder may be moved or copied.
    """

    def __init__(self, path: Path, remedy: str = 'choose another place for the output') -> None:
        self.path, self.remedy = path, remedy
        self._digests = self._read_manifest()

    def claim(self, names: Iterable[str], recognise: Recogniser | None = None) -> None:
        """Refuse now, before any work is done, if writing one of `names` would be refused later."""
        nearest = next(path for path in (self.path, *self.path.absolute().parents) if os.path.lexists(path))
        if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
            problem = 'read-only' if nearest.is_dir() else 'a file'
            raise WriteError(f'Cannot write to {self.path}: {nearest} is {problem}. Change that, or {self.remedy}.')
        if recognise:
            self._adopt(recognise)
        self._refuse_foreign(names)

    def is_free(self, name: str) -> bool:
        """Whether writing `name` would lose nothing of the user's."""
        path = self.path / name
        if not os.path.lexists(path):
            return True
        if not (path.is_file() and os.access(path, os.R_OK)):
            return False
        if not path.stat().st_size or _APPENDED in self._digests.get(name, ()):
            return True
        digest = _digest(path)
        if digest not in self._digests.get(name, ()):
            self._digests = self._read_manifest()  # Another process of the same run may have written it.
        return digest in self._digests.get(name, ())

    def write(self, name: str) -> AbstractContextManager[BinaryIO]:
        """`write_atomically`, unless the user's file is in the way."""
        self._refuse_foreign([name])
        # Listed before it takes its place, so that the manifest is right on either side of a crash.
        return write_atomically(self.path / name, lambda whole: self._record(name, _digest(whole)))

    def log(self, name: str) -> Path:
        """The path of a file that will only be appended to."""
        self._refuse_foreign([name])
        make_folder(self.path)
        self._record(name, _APPENDED)
        return self.path / name

    def _refuse_foreign(self, names: Iterable[str]) -> None:
        for name in (name for name in names if not self.is_free(name)):
            why = 'has been changed since swin_dense wrote it' if name in self._digests else 'is not from swin_dense'
            raise UserError(f'{self.path / name} {why}, and would be replaced. Move it, or {self.remedy}.')

    def _adopt(self, recognise: Recogniser) -> None:
        """Take over the output of release 0.1, which kept no manifest, or a copy made without hidden files."""
        names = []
        with suppress(OSError, ValueError, LookupError, TypeError):  # Whatever cannot be read as ours is not ours.
            names = [name for name in recognise(self.path) if (self.path / name).is_file()]
        if self._digests.keys().isdisjoint(names):
            for name in names:
                self._record(name, _APPENDED if name == 'log.txt' else _digest(self.path / name))

    def _read_manifest(self) -> dict[str, set[str]]:
        digests: dict[str, set[str]] = {}
        with suppress(FileNotFoundError, NotADirectoryError):
            for line in (self.path / MANIFEST).read_bytes().splitlines():
                with suppress(ValueError, TypeError):  # a line that a full disk cut short
                    name, digest = json.loads(line)
                    digests.setdefault(name, set()).add(digest)
        return digests

    def _record(self, name: str, digest: str) -> None:
        if digest not in self._digests.get(name, ()):
            with (self.path / MANIFEST).open('a') as manifest:
                manifest.write(f'\n{json.dumps([name, digest])}')
            self._digests.setdefault(name, set()).add(digest)


def claim_output(path: Path, is_ours: Callable[[Path], bool] | None = None) -> None:
    """`OutputFolder.claim` for one file. `is_ours` recognises it where no manifest lists it."""
    OutputFolder(path.parent).claim([path.name], lambda _: [path.name] if is_ours and is_ours(path) else [])


def write_output(path: Path) -> AbstractContextManager[BinaryIO]:
    """`OutputFolder.write` for one file."""
    return OutputFolder(path.parent).write(path.name)


def _digest(path: Path) -> str:
    with path.open('rb') as file:
        return hashlib.file_digest(file, 'sha256').hexdigest()[:32]
