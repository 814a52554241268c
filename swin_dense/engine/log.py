"""The short log of a run, on the terminal and in log.txt."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from uuid import uuid4

from mmengine.dist import is_main_process
from mmengine.logging import MMLogger
from tqdm import tqdm

from swin_dense.compat.noise import is_news
from swin_dense.errors import logger
from swin_dense.files import OutputFolder


class _Terminal(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        tqdm.write(self.format(record), file=sys.stdout)
        sys.stdout.flush()


class _File(logging.FileHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        if not isinstance(sys.exception(), OSError):  # A full disk is reported once, by the next file to be written.
            super().handleError(record)

    def close(self) -> None:
        with suppress(OSError):
            super().close()


class _Forward(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        logger.handle(record)


@contextmanager
def logging_to(handler: logging.Handler | None = None, level: int | str | None = None) -> Iterator[None]:
    """Send the log to `handler`, or to the terminal. Only the first process reports anything but warnings."""
    handler = handler or _Terminal()
    handler.setLevel((level or logging.INFO) if is_main_process() else logging.WARNING)
    before = logger.level, logger.propagate
    logger.setLevel(logging.DEBUG)
    logger.propagate = False
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        handler.close()
        logger.setLevel(before[0])
        logger.propagate = before[1]


def quieten_mmengine(level: int | str = 'WARNING') -> MMLogger:
    """Let mmengine speak from `level` on, in our log if that is open. It uses whichever of its loggers is newest."""
    newest = MMLogger.get_instance(f'mmengine-{uuid4().hex[:8]}', log_level=level)
    newest.addFilter(is_news)
    if logger.handlers:
        newest.handlers[:] = [_Forward(level)]
    return newest


def log_file(work_dir: Path) -> logging.Handler:
    path = OutputFolder(work_dir).log('log.txt') if is_main_process() else work_dir / 'log.txt'
    handler = _File(path, encoding='utf-8', errors='backslashreplace', delay=True)
    handler.setFormatter(logging.Formatter('%(asctime)s %(message)s', '%Y-%m-%d %H:%M:%S'))
    return handler


def progress_bar(label: str, total: int, **options: Any) -> tqdm:
    """A bar on a terminal. In a file it would only be clutter between the log's lines."""
    return tqdm(desc=label, total=total, leave=False, disable=None if is_main_process() else True, **options)


def duration(seconds: float) -> str:
    for unit, name in ((86400, 'days'), (3600, 'h'), (60, 'min')):
        if seconds >= 2 * unit:
            return f'{seconds / unit:.1f} {name}'
    return f'{seconds:.0f} s'
