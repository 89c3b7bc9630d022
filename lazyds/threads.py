"""Work that runs ahead of its use, on the cores that this process may use."""

import os
import sys
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import TYPE_CHECKING, TypeVar

from lazyds.progress import progress

T = TypeVar("T")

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
    pool = ThreadPoolExecutor(threads, thread_name_prefix="lazyds-read-ahead")
    pending: deque[Future[T]] = deque()
    try:
        for job in jobs:
            pending.append(pool.submit(job))
            if len(pending) > ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def map_files(work: Callable[[int], T], count: int, description: str) -> Iterator[T]:
    """The result for each of so many files, in order, with a progress report."""
    threads = usable_cores(16)
    jobs = (partial(list[T], map(work, range(count)[at : at + 32])) for at in range(0, count, 32))
    with progress(description, count, unit=" files") as advance:
        for results in read_ahead(jobs, threads, 2 * threads):
            advance(len(results))
            yield from results
