"""Holding a reader to less memory than its data takes, the page cache included. Linux only."""

import ctypes
import errno
import os
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import psutil

_MADV_PAGEOUT = 21


@contextmanager
def memory_group(parent: Path | None, limit: int) -> Iterator[Path | None]:
    """A new cgroup below `parent`. Its limit covers the page cache, as `ulimit` does not."""
    if parent is None:
        yield None
        return
    group = parent / f"lazyds-benchmark-{os.getpid()}"
    group.mkdir()
    try:
        name = "memory.max" if (group / "memory.max").exists() else "memory.limit_in_bytes"
        (group / name).write_text(str(limit))
        yield group
    finally:
        group.rmdir()


@contextmanager
def simulated_limit(data: Path, limit: int) -> Iterator[None]:
    """Report `limit` bytes of memory, and drop the data's pages each time that many were read."""
    me, done = psutil.Process(), threading.Event()
    memory = psutil.virtual_memory()._replace(total=limit, available=limit)

    def reclaim() -> None:
        before = me.io_counters().read_bytes
        while not done.wait(0.01):
            if (now := me.io_counters().read_bytes) - before > limit:
                before = now
                _page_out(data)

    with ThreadPoolExecutor(1) as pool, mock.patch("psutil.virtual_memory", lambda: memory):
        reclaiming = pool.submit(reclaim)
        try:
            yield
        finally:
            done.set()
        reclaiming.result()


def _page_out(data: Path) -> None:
    """Have the kernel reclaim the pages of these files that this process has read through maps.

    Pages that are on their way to the reader stay, as they would under a real limit.
    """
    madvise = ctypes.CDLL(None, use_errno=True).madvise
    madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    for line in Path("/proc/self/maps").read_text().splitlines():
        if f" {data.resolve()}/" in line:
            low, high = (int(each, 16) for each in line.split()[0].split("-"))
            failed, code = madvise(low, high - low, _MADV_PAGEOUT), ctypes.get_errno()
            # That is the error for a map that has ended meanwhile.
            if failed and code != errno.ENOMEM:
                raise OSError(code, os.strerror(code))
