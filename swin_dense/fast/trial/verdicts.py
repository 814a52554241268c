"""Each card's verdicts: where they are kept, when the trial is held, and what they allow."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, suppress
from functools import cache

import torch

from swin_dense.errors import logger
from swin_dense.fast.trial import children, machine
from swin_dense.fast.trial.children import FINAL, PASSED, POSTPONED, SLOWER, Verdict
from swin_dense.files import WriteError, cache_folder, write_atomically

_TYPES = {'bf16': torch.bfloat16, 'fp32': torch.float32, 'fp16': torch.float16}
# The operations that have a kernel, with the types in which it is tried. The others compute in float32 only.
_KERNELS = {
    'Swin blocks': _TYPES,
    'RoIAlign': _TYPES,
    'NMS': None,
    'box coding': None,
    'label maps': None,
    'batch norm folding': _TYPES,
}
# What matters most comes first, in case time runs out.
ROWS = {
    f'{operation}, {name}' if types else operation: (operation, dtype)
    for operation, types in _KERNELS.items()
    for name, dtype in (types or {'fp32': torch.float32}).items()
}
_ROW_OF = {(operation, dtype if _KERNELS[operation] else None): row for row, (operation, dtype) in ROWS.items()}
# Predicting a few images is quicker than the trial. The backbone asks five times for each batch.
_FREE_QUESTIONS = 500
_UNTRIED = 'the kernels are tried by training, testing, a long prediction or `swin-dense doctor`'


class Card:
    """What this process knows about the kernels on one device."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.setup = device, machine.describe(device)
        self.path = cache_folder() / 'kernels' / f'{hashlib.sha256(repr(self.setup).encode()).hexdigest()[:16]}.json'
        self.verdicts, self.questions, self.is_settled = self._read(), 0, False
        if self.verdicts.keys() == ROWS.keys():
            self.settle()

    def objection(self, operation: str, dtype: torch.dtype) -> str | None:
        """Why the kernel is not to run, or None if it is. Training, or much predicting, starts the trial."""
        if not self.is_settled:
            self.questions += operation == 'Swin blocks'
            if (torch.is_grad_enabled() or self.questions > _FREE_QUESTIONS) and not self._is_capturing():
                self.settle()
        if not (row := _ROW_OF.get((operation, dtype)) or _ROW_OF.get((operation, None))):
            return f'there is no trial of it in {dtype}'
        if not (verdict := self.verdicts.get(row)):
            return _UNTRIED
        return machine.triton_obstacle() if verdict.outcome == PASSED else f'its trial: {verdict.outcome}'

    def settle(self, again: bool = False) -> None:
        """Try what has no verdict yet, once in a process, and say in one line what cannot be used."""
        if self.is_settled and not again:
            return
        self.is_settled = True
        if obstacle := machine.triton_obstacle():
            self.verdicts = dict.fromkeys(ROWS, Verdict(POSTPONED, obstacle))
            logger.warning(f'Running without the GPU kernels: {obstacle}')
            return
        if again or self.verdicts.keys() != ROWS.keys():
            self._take_turn(again)
        late = Verdict(POSTPONED, 'not reached in time')
        self.verdicts = {row: self.verdicts.get(row, late) for row in ROWS}
        faults = [f'{row} ({way})' for row, (way, _) in self.verdicts.items() if way not in (PASSED, SLOWER)]
        if faults:
            logger.warning(f'Running without these GPU kernels: {"; ".join(faults)}. `swin-dense doctor` says why.')

    def agree(self, everyone: Iterable[Mapping[str, Verdict]]) -> None:
        """Keep only the kernels that passed in every process of the run."""
        for verdicts in everyone:
            for row in ROWS:
                if self.verdicts[row].outcome == PASSED:
                    self.verdicts[row] = verdicts.get(row, Verdict(POSTPONED, 'another process runs without it'))

    def _is_capturing(self) -> bool:
        return self.device.type == 'cuda' and torch.cuda.is_current_stream_capturing()

    def _take_turn(self, again: bool) -> None:
        """Of the processes that share the cache, one holds the trial, and the others take its verdicts."""
        from filelock import FileLock, Timeout

        lock = FileLock(self.path.with_suffix('.lock'))
        with ExitStack() as stack:
            try:
                self.path.parent.mkdir(parents=True, exist_ok=True)
                stack.enter_context(lock.acquire(timeout=0))
            except Timeout:
                logger.info('Waiting for another process, which is trying the GPU kernels.')
                with suppress(Timeout), lock.acquire(timeout=children.BOUND):
                    pass
                self.verdicts = self._read()
                return
            except (OSError, NotImplementedError):
                pass  # Without a cache or its locks, each process holds its own trial.
            self.verdicts = {} if again else self._read()
            self._hold_trial([row for row in ROWS if row not in self.verdicts])

    def _hold_trial(self, rows: list[str]) -> None:
        from tqdm import tqdm

        if not rows:
            return
        title = f'Trying the kernels on this {self.setup["card"]}, once, for at most 2 minutes'
        with tqdm(desc=title, total=len(rows), bar_format='{desc}: {n}/{total} [{elapsed}]') as bar:
            try:
                for row, verdict in children.try_rows(rows, self.device, machine.room_for_children(self.device)):
                    self.verdicts[row] = verdict
                    self._write()
                    bar.update()
            except OSError as error:  # no temporary folder, or no new processes
                self.verdicts = dict.fromkeys(rows, Verdict(POSTPONED, str(error))) | self.verdicts

    def _read(self) -> dict[str, Verdict]:
        try:
            stored = {row: Verdict(*verdict) for row, verdict in json.loads(self.path.read_bytes())['verdicts'].items()}
        except (OSError, ValueError, TypeError, KeyError, AttributeError):
            return {}
        return {row: verdict for row, verdict in stored.items() if row in ROWS and verdict.outcome in FINAL}

    def _write(self) -> None:
        with suppress(WriteError), write_atomically(self.path) as file:
            file.write(json.dumps({'setup': self.setup, 'verdicts': self.verdicts}, indent=1).encode())


card_of = cache(Card)
