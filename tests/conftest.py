import gc
import os
from pathlib import Path

import pytest
import yapf  # noqa: F401  Its first import writes a cache, which workers that start together would find empty.

gc.set_threshold(100_000)  # Importing and tracing make millions of objects that are not garbage.


@pytest.fixture(scope='module', autouse=True)
def quick_collections():
    """mmengine collects garbage for each data set, and would take a second over the libraries' objects every time."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope='session')
def shared():
    """Real data and recorded reference outputs, which may not be redistributed with the project."""
    folder = Path(os.environ.get('SWIN_DENSE_SHARED', Path(__file__).parents[2] / 'shared'))
    if not (folder / 'golden').is_dir():
        pytest.skip(f'no reference data in {folder}; set SWIN_DENSE_SHARED')
    return folder


@pytest.fixture(scope='session')
def tiny(tmp_path_factory):
    """For 'det' and 'seg': the options of `train` for a model that takes a step in a tenth of a second."""
    from swin_dense.data.synthetic import make_instances, make_semantic
    from tests.reduced import write_tiny_config

    folder = tmp_path_factory.mktemp('tiny')
    sizes = dict(train=10, val=5, size=(64, 96))
    return {
        'det': dict(
            config=write_tiny_config('cascade_swin_t_lite', folder),
            data=make_instances(folder / 'det', objects=(0, 3), **sizes),
        ),
        'seg': dict(
            config=write_tiny_config('upernet_swin_t_lite', folder), data=make_semantic(folder / 'seg', **sizes)
        ),
    }


@pytest.fixture(scope='session')
def trained(tiny, tmp_path_factory):
    """For 'det' and 'seg': the work directory of a finished run of four steps. Do not change it."""
    from swin_dense.apis.train import train

    folder = tmp_path_factory.mktemp('trained')
    for task, options in tiny.items():
        train(work_dir=folder / task, iters=4, device='cpu', **options)
    return {task: folder / task for task in tiny}


def pytest_sessionfinish():
    gc.unfreeze()  # or Triton reports leaks


def pytest_collection_modifyitems(items):
    """Hide the dependencies' routine warnings here as the commands do, so that new ones stand out."""
    from swin_dense.compat.noise import WARNINGS

    for item in items:
        item.add_marker(pytest.mark.filterwarnings(*(f'ignore:{pattern}' for pattern in WARNINGS)))
