"""The tests in this folder run in a second process, which has the pretend device. Their fixtures are sent there."""

import gc
from concurrent.futures import ProcessPoolExecutor

import pytest

from tests.pretend.device import install
from tests.processes import CONTEXT


@pytest.fixture(scope='session', autouse=True)
def process():
    with ProcessPoolExecutor(1, CONTEXT, install) as executor:
        executor.submit(gc.freeze)
        yield executor


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    arguments = {name: pyfuncitem.funcargs[name] for name in pyfuncitem._fixtureinfo.argnames}
    pyfuncitem.funcargs['process'].submit(pyfuncitem.obj, **arguments).result()
    return True
