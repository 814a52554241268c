"""Work that goes on beside the model. Each thread ends with the loop that started it, and nothing piles up."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from itertools import repeat

import numpy as np

HELD_BYTES = 2**28  # of images that wait at any one stage, unless a single one is larger


def thread_count(ahead: int) -> int:
    """For a stage that may hold `ahead` images."""
    return min(ahead, 8, max(1, (os.cpu_count() or 1) // 2))


def room_for(image: np.ndarray | None, most: int) -> int:
    """How many images like this one a stage may hold."""
    return most if image is None else max(1, min(most, HELD_BYTES // image.nbytes))


def mapped[Item, Made](
    function: Callable[[Item], Made], items: Iterable[Item], threads: int, ahead: Callable[[Made], int]
) -> Generator[Made, None, None]:
    """`map` on other threads. From the latest result, `ahead` says how many more may be under way or waiting."""
    pool, pending, limit = ThreadPoolExecutor(threads, 'swin_dense'), deque[Future[Made]](), 1
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            while len(pending) > limit:
                made = pending.popleft().result()
                limit = ahead(made)
                yield made
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def prefetched[Item](items: Generator[Item, None, None], ahead: Callable[[Item], int]) -> Generator[Item, None, None]:
    """Run a generator, which never yields None, on another thread."""
    steps = mapped(lambda _: next(items, None), repeat(0), 1, lambda item: 0 if item is None else ahead(item))
    with closing(items), closing(steps):
        while (item := next(steps)) is not None:
            yield item
