"""Work that runs ahead of its use, on the cores that this process may use."""

import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from functools import partial
from typing import TYPE_CHECKING, TypeVar

from lazyds.progress import progress

T = TypeVar("T")

# On a thread of `read_ahead`, `ending` is a list that gets its pool once no more jobs will come.
_thread = threading.local()

if TYPE_CHECKING or sys.version_info >= (3, 12):
    from functools import cached_property as cached_property  # noqa: TID251
else:

    class cached_property:
        """Python 3.11's has one lock for all instances, which a fork can copy held."""

        def __init__(self, compute: Callable[[object], object]) -> None:
            self.compute, self.__doc__ = compute, compute.__doc__

        def __get__(self, instance: object, owner: type | None = None) -> object:
            if instance is None:
                return self
            # Of two threads that race, both get the first one's value.
            return vars(instance).setdefault(self.compute.__name__, self.compute(instance))


def usable_cores(most: int | None = None) -> int:
    """The cores that this process may run on, which a cluster's scheduler often limits."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, most or cores or 1)


def read_ahead(
    jobs: Iterable[Callable[[], T]], threads: int, ahead: int
) -> Generator[T, None, None]:
    """Each job's result in order, with `ahead` more under way. Closing this ends the threads."""
    if not threads:
        yield from (job() for job in jobs)
        return
    ending: list[Executor] = []
    pool = ThreadPoolExecutor(threads, "lazyds-read-ahead", setattr, (_thread, "ending", ending))
    pending: deque[Future[T]] = deque()
    try:
        for job in jobs:
            pending.append(pool.submit(job))
            if len(pending) > ahead:
                yield pending.popleft().result()
        if threads > 1:
            ending.append(pool)
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def map_with_idle_threads(work: Callable[[int], T], count: int) -> list[T]:
    """The result for each number. In the last jobs of `read_ahead`, its other threads help.

    They would otherwise wait for the slowest job. They do not help earlier, since threads that are
    idle then are ahead of their consumer, and would only compete with it for the GIL.
    """
    ending: list[Executor] = getattr(_thread, "ending", [])
    results: list[T] = []
    while len(results) < count and not ending:
        results.append(work(len(results)))
    # The others start from the far end, so that this thread meets them only once.
    rest = range(len(results), count)
    offered = {number: ending[0].submit(work, number) for number in reversed(rest)}
    return results + [work(n) if offered[n].cancel() else offered[n].result() for n in rest]


def map_files(work: Callable[[int], T], count: int, description: str) -> Iterator[T]:
    """The result for each of so many files, in order, with a progress report."""
    threads = usable_cores(16)
    jobs = (partial(list[T], map(work, range(count)[at : at + 32])) for at in range(0, count, 32))
    with progress(description, count, unit=" files") as advance:
        for results in read_ahead(jobs, threads, 2 * threads):
            advance(len(results))
            yield from results
