import os
from pathlib import Path

import pytest


@pytest.fixture(scope='session')
def shared():
    """Real data and recorded reference outputs, which may not be redistributed with the project."""
    folder = Path(os.environ.get('SWIN_DENSE_SHARED', Path(__file__).parents[2] / 'shared'))
    if not (folder / 'golden').is_dir():
        pytest.skip(f'no reference data in {folder}; set SWIN_DENSE_SHARED')
    return folder
