"""How long the command takes to answer when it has nothing to compute."""

import subprocess
import sys
import time
from collections.abc import Iterator
from statistics import median

from swin_dense.benchmark.timing import Settings

_COMMANDS = {
    'train --help': ['-m', 'swin_dense', 'train', '--help'],
    'train with a wrong path': ['-m', 'swin_dense', 'train', 'cascade_swin_t_lite', '--data', 'no/such/folder'],
    "what mmdet's train.py imports before --help": ['-c', 'import mmengine.runner, mmdet.utils'],
}


def startup(settings: Settings) -> Iterator[dict]:
    times: dict[str, list[float]] = {name: [] for name in _COMMANDS}
    for _ in range(settings.rounds):
        for name, arguments in _COMMANDS.items():
            started = time.perf_counter()
            subprocess.run([sys.executable, *arguments], capture_output=True, check='wrong' not in name)
            times[name].append(time.perf_counter() - started)
    print('\nStart-up, in seconds')
    for name, seconds in times.items():
        print(f'  {name:46}{median(seconds):.3f} ({min(seconds):.3f} to {max(seconds):.3f})')
    yield {'title': 'Start-up', 'contenders': {name: {'seconds': seconds} for name, seconds in times.items()}}
