"""Running the trial in child processes, where a kernel may crash or hang without harm."""

import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import torch

BOUND = 120  # seconds for the whole trial
PATIENCE = 100  # seconds for one row, with its child's start and its compiling
CASES = 'swin_dense.fast.trial.cases'

PASSED, SLOWER, POSTPONED = 'passed', 'slower', 'postponed'
# These hold until the machine changes. What is postponed is tried again by the next run.
FINAL = (PASSED, SLOWER, 'wrong', 'failed', 'crashed', 'hung')


class Verdict(NamedTuple):
    outcome: str
    detail: str


def try_rows(rows: Sequence[str], device: torch.device, count: int) -> Iterator[tuple[str, Verdict]]:
    """Yield verdicts as `count` children reach them, until time is up."""
    waiting, end = list(rows), time.monotonic() + BOUND - 3  # stopping the children takes a moment too
    with TemporaryDirectory(prefix='swin_dense-', ignore_cleanup_errors=True) as folder, ExitStack() as stack:
        children = [_Child(Path(folder), number, device) for number in range(count)]
        for child in children:
            stack.callback(child.stop)
        while (waiting or any(child.row for child in children)) and time.monotonic() < end:
            for child in children:
                if child.row and (verdict := child.verdict()):
                    yield child.row, verdict
                    child.row = None
                    if verdict.outcome not in (PASSED, SLOWER):  # A CUDA error spoils all that follows it.
                        child.stop()
                if waiting and not child.row:
                    child.ask(waiting.pop(0))
            time.sleep(0.05)


class _Child:
    """It reads rows from a pipe and answers in a file, so that nothing here can block, whatever it does or prints."""

    def __init__(self, folder: Path, number: int, device: torch.device) -> None:
        self.answer, self.log, self.device = folder / f'{number}.json', folder / f'{number}.log', device
        self.process: subprocess.Popen | None = None
        self.row: str | None = None

    def ask(self, row: str) -> None:
        self.answer.unlink(missing_ok=True)
        self.row, self.asked = row, time.monotonic()
        if not self.process or self.process.poll() is not None:
            self.stop()
            self.process = self._start()
        assert self.process.stdin
        with suppress(OSError):  # `verdict` will find it dead
            self.process.stdin.write(f'{row}\n'.encode())

    def _start(self) -> subprocess.Popen:
        """A new interpreter, not `multiprocessing`, which would run the user's script again."""
        command = [sys.executable, '-P', '-m', 'swin_dense.fast.trial.judge', CASES, str(self.device), str(self.answer)]
        settings = {'PYTHONPATH': os.pathsep.join(os.path.abspath(entry) for entry in sys.path), 'OMP_NUM_THREADS': '1'}
        with self.log.open('wb') as log:
            # In a session of its own, a Ctrl-C cannot make it look as if a kernel had crashed.
            options = dict(env=os.environ | settings, bufsize=0, start_new_session=True)
            return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=log, stderr=log, **options)  # type: ignore[call-overload]

    def verdict(self) -> Verdict | None:
        assert self.process
        status = self.process.poll()
        if self.answer.exists():
            return Verdict(*json.loads(self.answer.read_bytes()))
        if status is None:
            return Verdict('hung', f'no answer in {PATIENCE} s') if time.monotonic() - self.asked > PATIENCE else None
        ending = (signal.strsignal(-status) if status < 0 else None) or f'exit status {status}'
        last_line = self.log.read_text(errors='replace').strip().rpartition('\n')[2][:200]
        # A kill from outside, as for lack of memory, is not the kernel's fault.
        return Verdict(POSTPONED if status in (-9, -15) else 'crashed', f'{ending}. {last_line}'.strip())

    def stop(self) -> None:
        process, self.process = self.process, None
        if process and process.stdin:
            process.stdin.close()
            process.kill()
            with suppress(subprocess.TimeoutExpired):  # stuck in the driver
                process.wait(0.7)
