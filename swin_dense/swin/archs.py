"""The paper's four sizes."""

from typing import NamedTuple

from swin_dense.errors import UserError


class Arch(NamedTuple):
    embed_dims: int
    depths: tuple[int, ...]
    num_heads: tuple[int, ...]


ARCHS = {
    'tiny': Arch(96, (2, 2, 6, 2), (3, 6, 12, 24)),
    'small': Arch(96, (2, 2, 18, 2), (3, 6, 12, 24)),
    'base': Arch(128, (2, 2, 18, 2), (4, 8, 16, 32)),
    'large': Arch(192, (2, 2, 18, 2), (6, 12, 24, 48)),
}


def find_arch(name: str) -> Arch:
    """The size called `name`, in full or by its initial."""
    for full_name, arch in ARCHS.items():
        if name.lower() in (full_name, full_name[0]):
            return arch
    raise UserError(f'Unknown Swin size arch={name!r}. Choose one of {", ".join(ARCHS)}.')
