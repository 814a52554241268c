"""The short log of a run, on the terminal and in log.txt."""

import logging
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from uuid import uuid4

from mmengine.dist import is_main_process
from mmengine.logging import MMLogger
from tqdm import tqdm

from swin_dense.compat.noise import is_news

logger = logging.getLogger('swin_dense')


class _Terminal(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        tqdm.write(self.format(record), file=sys.stdout)
        sys.stdout.flush()


@contextmanager
def logging_to(handler: logging.Handler | None = None) -> Iterator[None]:
    """Send the log to `handler`, or to the terminal. Only the first process reports anything but warnings."""
    handler = handler or _Terminal()
    handler.setLevel(logging.INFO if is_main_process() else logging.WARNING)
    level, propagate = logger.level, logger.propagate
    logger.setLevel(logging.INFO)
    logger.propagate = False
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        handler.close()
        logger.setLevel(level)
        logger.propagate = propagate


def quieten_mmengine() -> MMLogger:
    """Let mmengine speak only to warn. It logs through whichever of its loggers is the newest."""
    newest = MMLogger.get_instance(f'mmengine-{uuid4().hex[:8]}', log_level='WARNING')
    newest.addFilter(is_news)
    return newest


def log_file(work_dir: Path) -> logging.Handler:
    handler = logging.FileHandler(work_dir / 'log.txt', encoding='utf-8', errors='backslashreplace', delay=True)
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


def number(value: float | None) -> str:
    return 'n/a' if value is None else str(value) if isinstance(value, int) else f'{value:.3f}'


def table(rows: Mapping[str, Mapping[str, float | None]]) -> str:
    columns = list(next(iter(rows.values()), []))
    width = max(map(len, rows), default=0)
    lines = [['', *columns], *([name, *(number(row[column]) for column in columns)] for name, row in rows.items())]
    return '\n'.join(f'  {name:<{width}}' + ''.join(f'{cell:>11}' for cell in cells) for name, *cells in lines)
