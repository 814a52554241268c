"""The child process of the trial: it runs each row's cases with the kernels on and off, and compares the two."""

import faulthandler
import json
import math
import os
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from importlib import import_module
from pathlib import Path

import torch
from filelock import FileLock, Timeout
from torch import Tensor

from swin_dense.fast.choose import SWITCH
from swin_dense.fast.cuda.launch import count_launches
from swin_dense.fast.trial.children import BOUND, PASSED, POSTPONED, SLOWER, Verdict
from swin_dense.fast.trial.verdicts import ROWS
from swin_dense.ops.tf32 import true_float32

Work = Callable[[], Sequence[Tensor]]  # gives values and gradients
Cases = Iterable[tuple[str, Work]]  # by name. The first is of an ordinary size, and is timed.

# A kernel may be this many times as far from float32 as the other path is in its type, and a little more.
_FACTOR, _SLACK = 3, {torch.float32: 1e-3, torch.float16: 3e-3, torch.bfloat16: 2e-2}
_ROUNDS, _ROUND_SECONDS, _MOST_CALLS = 5, 0.02, 50


def judge(cases: Cases, device: torch.device, dtype: torch.dtype, turn: FileLock) -> Verdict:
    ordinary, worst = None, 0.0
    for name, work in cases:
        ordinary, launches = ordinary or work, count_launches()
        exact, plain = _results(work, device, torch.float32, False), _results(work, device, dtype, False)
        # The second call finds used memory where the first found zeros, and shows a race that the first did not.
        for found in (_results(work, device, dtype, True), _results(work, device, dtype, True)):
            for index, (ours, theirs, truth) in enumerate(zip(found, plain, exact, strict=True)):
                error, allowed = _error(ours, truth), _FACTOR * _error(theirs, truth) + _SLACK[dtype]
                if not error <= allowed < math.inf:
                    return Verdict('wrong', f'{name}: result {index} is off by {error:.1e}, {allowed:.1e} is allowed')
                worst = max(worst, error)
        if count_launches() == launches:
            return Verdict('failed', f'{name}: no kernel ran')
    assert ordinary
    with suppress(Timeout):  # The child whose turn it is may hang.
        turn.acquire(timeout=10)
    try:
        rounds = [[_seconds(ordinary, device, dtype, on) for on in (True, False)] for _ in range(_ROUNDS)]
    finally:
        turn.release()
    ours, theirs = (1000 * min(times) for times in zip(*rounds, strict=True))
    return Verdict(PASSED if ours < theirs else SLOWER, f'{ours:.3f} ms against {theirs:.3f} ms, error {worst:.0e}')


def _switch(device: torch.device, dtype: torch.dtype, on: bool) -> torch.autocast:
    os.environ[SWITCH] = str(int(on))
    narrow = dtype != torch.float32
    return torch.autocast(device.type, dtype if narrow else None, narrow, cache_enabled=False)


def _results(work: Work, device: torch.device, dtype: torch.dtype, on: bool) -> list[Tensor]:
    torch.manual_seed(0)  # for stochastic depth
    with _switch(device, dtype, on):
        return [x.detach().cpu() for x in work()]


def _error(found: Tensor, truth: Tensor) -> float:
    """The largest difference as a share of the largest value, or the share of the labels that differ."""
    if found.shape != truth.shape:
        return math.inf
    if not truth.is_floating_point():
        return (found != truth).float().mean().item()
    return ((found.float() - truth.float()).abs().max() / truth.float().abs().max().clamp(min=1e-6)).item()


def _seconds(work: Work, device: torch.device, dtype: torch.dtype, on: bool) -> float:
    """Of one call among several in a row, the host's part included, since that is what a small kernel costs."""
    wait = torch.cuda.synchronize if device.type == 'cuda' else list
    with _switch(device, dtype, on):
        wait()
        start, calls = time.perf_counter(), 0
        while not calls or (calls < _MOST_CALLS and time.perf_counter() - start < _ROUND_SECONDS):
            work()
            calls += 1
        wait()
    return (time.perf_counter() - start) / calls


def _verdict(row: str, module: str, name: str, turn: FileLock) -> Verdict:
    (operation, dtype), has_device = ROWS[row], False
    try:
        cases = import_module(module).CASES[operation]
    except Exception as error:
        return Verdict('failed', _in_short(error))
    try:
        device = torch.empty(1, device=name).device
        if device.type == 'cuda':
            torch.cuda.set_device(device)
            torch.cuda.empty_cache()
        has_device = True
        torch.manual_seed(0)
        with true_float32(device):
            return judge(cases(device), device, dtype, turn)
    except Exception as error:
        # A card that is full, or that admits one process only, says nothing about the kernel.
        is_busy = not has_device or isinstance(error, MemoryError) or 'out of memory' in str(error)
        return Verdict(POSTPONED if is_busy else 'failed', _in_short(error))


def _in_short(error: Exception) -> str:
    return f'{type(error).__name__}: {" ".join(str(error).split())}'[:300]


def main(module: str, device: str, answer: str) -> None:
    # Should the parent be killed, a kernel that hangs must not keep the card for ever.
    faulthandler.dump_traceback_later(BOUND + 10, exit=True)
    os.environ[SWITCH] = '0'
    turn, partial = FileLock(Path(answer).with_name('timing.lock')), Path(f'{answer}.partial')
    for row in sys.stdin:
        partial.write_text(json.dumps(_verdict(row.strip(), module, device, turn)))
        partial.replace(answer)


if __name__ == '__main__':
    main(*sys.argv[1:])
