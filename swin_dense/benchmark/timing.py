"""Running contenders in turn on the same inputs, each in a process of its own so that its peak memory is its own."""

import gc
import resource
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager, redirect_stdout
from dataclasses import dataclass, field
from io import StringIO
from multiprocessing import get_context
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch

from swin_dense.compat.noise import hide_known_warnings

OURS = 'swin_dense'


@dataclass(frozen=True)
class Settings:
    scratch: Path
    device: str
    precision: str
    rounds: int
    batch: int | None
    sizes: list[tuple[int, int]] | None
    models: list[str]
    coco: Path
    ade: Path
    images: int | None
    also: tuple[str, ...] = ()
    arch: str = 'tiny'
    window: int = 7
    vary: bool = False
    compile: bool = False
    backward: bool = False
    steps: int = 40


@dataclass
class Work:
    """Only `run` is timed. `prepare` makes its input for a round, and `digest` makes arrays of its output."""

    run: Callable[[Any], Any]
    prepare: Callable[[int], Any] = lambda number: None
    digest: Callable[[Any], Any] = lambda output: None
    steps: int = 1  # that `run` takes. The time is given for one.
    seconds: Callable[[Any], float] | None = None  # from the output, where `run` times only a part of itself


@dataclass
class Entry:
    seconds: list[float] = field(default_factory=list)
    peak_gb: float = 0
    ratios: list[float] = field(default_factory=list)  # its time over ours, round by round
    agreement: str = ''


def relative_error(ours: list, theirs: list) -> str:
    """Both hold a list of arrays for each round."""
    pairs = [pair for both in zip(ours, theirs, strict=True) for pair in zip(*both, strict=True)]
    error = max(np.abs(a - b).max(initial=0) / np.abs(b).max(initial=1e-30) for a, b in pairs)
    return f'{error:.0e} relative'


_kept: list[dict[str, ProcessPoolExecutor]] = []


@contextmanager
def _processes() -> Iterator[dict[str, ProcessPoolExecutor]]:
    with ExitStack() as stack:
        yield defaultdict(lambda: stack.enter_context(ProcessPoolExecutor(1, get_context('spawn'))))


@contextmanager
def keeping_processes() -> Iterator[None]:
    """Give each contender one process for all its benchmarks. On a GPU the peak of memory can be counted afresh."""
    with _processes() as processes:
        _kept.append(processes)
        try:
            yield
        finally:
            _kept.clear()


def time_in_turn(
    title: str,
    contenders: Mapping[str, Callable[[], Work]],
    rounds: int,
    agreement: Callable[[list, list], str] = relative_error,
    warm_up: bool = True,
) -> dict[str, Any]:
    """Print and return the times. The first contender is the one that the others are compared with."""
    entries = {name: Entry() for name in contenders}
    digests: dict[str, list] = {name: [] for name in contenders}
    with ExitStack() as stack:
        processes = _kept[0] if _kept else stack.enter_context(_processes())
        pools = {name: processes[name] for name in contenders}
        for ready in [pools[name].submit(_set_up, make) for name, make in contenders.items()]:
            ready.result()
        for number in range(-warm_up, rounds):
            for name, entry in entries.items():
                seconds, entry.peak_gb, digest = pools[name].submit(_run_round, number).result()
                if number >= 0:
                    entry.seconds.append(seconds)
                    digests[name].append(digest)
        if _kept:
            for pool in pools.values():
                pool.submit(_clear).result()
    first, *others = entries
    for name in others:
        entries[name].ratios = [a / b for a, b in zip(entries[name].seconds, entries[first].seconds, strict=True)]
        if digests[name][0] is not None:
            entries[name].agreement = agreement(digests[first], digests[name])
    _print(title, entries)
    return {'title': title, 'contenders': {name: vars(entry) for name, entry in entries.items()}}


def _print(title: str, entries: Mapping[str, Entry]) -> None:
    def spread(values: list[float], form: str) -> str:
        return f'{median(values):{form}} ({min(values):{form}} to {max(values):{form}})' if values else ''

    print(f'\n{title}\n  {"":23}{"seconds":28}{"time / ours":24}{"peak GB":9}agreement')
    for name, entry in entries.items():
        times, ratios = spread(entry.seconds, '.3g'), spread(entry.ratios, '.2f')
        print(f'  {name:23}{times:28}{ratios:24}{entry.peak_gb:<9.2f}{entry.agreement}', flush=True)


_work: list[Work] = []  # in a contender's process


def _set_up(make: Callable[[], Work]) -> None:
    hide_known_warnings()
    with redirect_stdout(StringIO()):
        _work.append(make())


def _clear() -> None:
    _work.clear()
    gc.collect()
    torch.backends.cudnn.benchmark = False
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()


def _run_round(number: int) -> tuple[float, float, Any]:
    (work,) = _work
    with redirect_stdout(StringIO()):
        inputs = work.prepare(number)
        started = clock()
        output = work.run(inputs)
        seconds = work.seconds(output) if work.seconds else clock() - started
        peak = torch.cuda.max_memory_allocated() if torch.cuda.is_initialized() else _peak_resident_bytes()
        digest = work.digest(output)
    _wait_until_idle()
    return seconds / work.steps, peak / 1e9, digest


def _wait_until_idle() -> None:
    """Thread pools spin for a while after their work, which would take cores from the next contender."""
    for _ in range(100):
        used = time.process_time()
        time.sleep(0.05)
        if time.process_time() - used < 0.005:
            return


def clock() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def _peak_resident_bytes() -> int:
    if sys.platform == 'linux':  # where ru_maxrss would carry over the peak of the parent process
        return 1024 * int(Path('/proc/self/status').read_text().split('VmHWM:')[1].split()[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
