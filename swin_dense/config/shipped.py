"""Finding a config file by path or name. Standard library only, so that a wrong name fails at once."""

from difflib import get_close_matches
from importlib.resources import files
from importlib.util import find_spec
from os import PathLike
from pathlib import Path

from swin_dense.errors import UserError

_LIBRARIES = ('mmdet', 'mmseg')


def shipped_configs() -> dict[str, Path]:
    folder = Path(str(files('swin_dense.configs')))
    paths = [*sorted(folder.glob('*.py')), *sorted(folder.glob('ablations/*.py'))]
    return {path.stem: path for path in paths if not path.stem.startswith('_')}


def find_config(config: str | PathLike[str]) -> Path:
    library, found, name = str(config).partition('::')
    if found:
        return _library_config(library, name)
    path = Path(config).expanduser()
    if path.is_file():
        return path
    shipped, name = shipped_configs(), path.name.removesuffix('.py')
    if name in shipped and path.parent.as_posix() in ('.', 'ablations'):
        return shipped[name]
    hint = ''.join(f' Did you mean {match}?' for match in get_close_matches(name, shipped, n=1))
    hint = ' That is a folder: name your images with --data.' if path.is_dir() else hint
    raise UserError(f'There is no config {config}.{hint} `swin-dense config` lists the shipped ones.')


def is_shipped(path: Path) -> bool:
    """Whether the file came with mmdet or mmseg, so that the user cannot be asked to correct it."""
    return '.mim' in path.parts


def _library_config(library: str, name: str) -> Path:
    spec = find_spec(library) if library in _LIBRARIES else None
    if not (spec and spec.origin):
        raise UserError(f'There is no config {library}::{name}. Only {" and ".join(_LIBRARIES)} can be named so.')
    folder, name = Path(spec.origin).parent / '.mim' / 'configs', name.removesuffix('.py') + '.py'
    if (folder / name).is_file():
        return folder / name
    names = [path.relative_to(folder).as_posix() for path in folder.rglob('*.py')]
    hint = ''.join(f' Did you mean {library}::{match}?' for match in get_close_matches(name, names, n=1))
    raise UserError(f'There is no config {library}::{name}.{hint} They are in {folder}.')
