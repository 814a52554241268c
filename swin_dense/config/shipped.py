"""Finding a config file by path or name. Standard library only, so that a wrong name fails at once."""

from difflib import get_close_matches
from importlib.resources import files
from os import PathLike
from pathlib import Path

from swin_dense.errors import UserError


def shipped_configs() -> dict[str, Path]:
    folder = Path(str(files('swin_dense.configs')))
    paths = [*sorted(folder.glob('*.py')), *sorted(folder.glob('ablations/*.py'))]
    return {path.stem: path for path in paths if not path.stem.startswith('_')}


def find_config(config: str | PathLike[str]) -> Path:
    path = Path(config).expanduser()
    if path.is_file():
        return path
    shipped, name = shipped_configs(), path.name.removesuffix('.py')
    if name in shipped and path.parent.as_posix() in ('.', 'ablations'):
        return shipped[name]
    hint = ''.join(f' Did you mean {match}?' for match in get_close_matches(name, shipped, n=1))
    raise UserError(f'There is no config {config}.{hint} `swin-dense config` lists the shipped ones.')
