import os
import subprocess
import sys

COMMAND = """
import os, time
from swin_dense.cli import doctor
from swin_dense.cli.main import main

def rename_and_linger(*paths, rename=os.rename):
    rename(*paths)
    print(flush=True)
    time.sleep(1)

os.rename = rename_and_linger
doctor.run = lambda args: print(__import__('yapf').__name__)
main(['doctor'])
"""


def start(cache, rank):
    environment = os.environ | {'XDG_CACHE_HOME': str(cache), 'SWIN_DENSE_CACHE': '', 'LOCAL_RANK': str(rank)}
    return subprocess.Popen([sys.executable, '-c', COMMAND], env=environment, stdout=subprocess.PIPE, text=True)


def test_a_process_waits_while_another_writes_yapfs_cache(tmp_path):
    first = start(tmp_path, 0)
    assert first.stdout.readline() == '\n'
    second = start(tmp_path, 1)
    assert [process.communicate()[0].split() for process in (first, second)] == [['yapf']] * 2


def test_a_cache_that_cannot_be_written_stops_nothing(tmp_path):
    (tmp_path / 'file').touch()
    assert start(tmp_path / 'file', 0).communicate()[0] == 'yapf\n'
