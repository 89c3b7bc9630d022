"""One pass over many files, on all cores."""

import os
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from lazyds.progress import progress

T = TypeVar("T")
_BATCH = 32
_MOST_THREADS = 16


def in_threads(work: Callable[[int], T], items: range, description: str) -> Iterator[T]:
    """The result for each item, in order. Few are held at once, which `Executor.map` would."""
    threads = min(_MOST_THREADS, os.cpu_count() or 1)
    running: deque[Future[list[T]]] = deque()
    batches = deque(items[start : start + _BATCH] for start in range(0, len(items), _BATCH))
    with (
        ThreadPoolExecutor(threads) as pool,
        progress(description, len(items), unit=" files") as advance,
    ):
        while batches or running:
            while batches and len(running) < 2 * threads:
                running.append(pool.submit(list, map(work, batches.popleft())))
            results = running.popleft().result()
            advance(len(results))
            yield from results
