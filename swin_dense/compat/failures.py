"""Errors from deep inside PyTorch, mmdet and mmseg that have one cause and a known remedy."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

from swin_dense.errors import UserError

# The words in an error, and the package that it asks for.
_PACKAGES = {
    'sklearn': 'scikit-learn',
    'skimage': 'scikit-image',
    'albumentations': 'albumentations',
    'instaboostfast': 'instaboostfast',
    'mmpretrain': 'mmpretrain',
}
_MISTAKES = (TypeError, ValueError, KeyError, AssertionError, ImportError)


@contextmanager
def blaming(part: str, *more: type[Exception]) -> Iterator[None]:
    """Blame a wrong name or argument on the `part` of the config that is being built."""
    try:
        yield
    except UserError:
        raise
    except _MISTAKES + more as error:
        raise UserError(f'Cannot build {part}: {str(error).split(" More details")[0]}') from error


@contextmanager
def explain_model_failures() -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except (ValueError, ImportError, RuntimeError, KeyError) as error:
        if 'Expected more than 1 value per channel when training' in str(error):
            raise UserError(
                'This model cannot train on one image at a time: it batch-normalises a map that is pooled to 1x1. Use '
                'a batch of 2, saving memory with --cfg-options model.backbone.with_cp=True, or change that part to '
                'GroupNorm, as with --cfg-options model.decode_head.norm_cfg.type=GN '
                'model.decode_head.norm_cfg.num_groups=32'
            ) from error
        for module, package in _PACKAGES.items():
            if module in str(error) and not find_spec(module):
                raise UserError(f'This config needs another package: pip install {package}') from error
        raise
