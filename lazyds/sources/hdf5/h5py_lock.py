"""h5py's global lock, and how to wait for other threads while holding it.

h5py holds the lock while it reads from a file object, and takes it to free any of its objects. If
the garbage collector finds one on a thread that serves such a read, as fsspec's does, then each
thread waits for the other for ever.
"""

import contextlib
import gc
import os
import time
import weakref
from collections.abc import Iterator

import h5py

# It is reentrant. h5py's manual offers it under this name, on the page about threads.
H5PY_LOCK: contextlib.AbstractContextManager[object] = h5py._objects.phil

# The share of the time that full collections may take. With torch imported, one takes 0.2 s.
_FULL_COLLECTIONS_SHARE = 0.02

_next_full_collection = 0.0
_pauses: set[object] = set()
# False too where the user has turned the collector off.
_is_paused = False


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """No thread collects garbage unasked during the block. Call `collect_if_due` in it."""
    global _is_paused
    pause = object()
    try:
        with H5PY_LOCK:
            _pauses.add(pause)
            if gc.isenabled():
                _is_paused = True
                gc.disable()
        while _is_paused and _is_collecting():
            time.sleep(0.001)
        yield
    finally:
        with H5PY_LOCK:
            _pauses.discard(pause)
            if not _pauses:
                _resume()


def collect_if_due() -> None:
    """Stand in for the collector, since the pauses of several threads may overlap for hours."""
    global _next_full_collection
    young, middle, old = (
        _is_paused and 0 < most < count
        for count, most in zip(gc.get_count(), gc.get_threshold(), strict=True)
    )
    if old and (start := time.monotonic()) >= _next_full_collection:
        gc.collect()
        _next_full_collection = start + (time.monotonic() - start) / _FULL_COLLECTIONS_SHARE
    elif young or middle:
        gc.collect(1 if middle else 0)


class _Cycle:
    def __init__(self) -> None:
        self.itself = self


def _is_collecting() -> bool:
    """Whether another thread is within a collection, since `gc.collect` then does nothing."""
    garbage = weakref.ref(_Cycle())
    gc.collect(0)
    return garbage() is not None


def _resume() -> None:
    global _is_paused
    _pauses.clear()
    if _is_paused:
        gc.enable()
        _is_paused = False


if hasattr(os, "register_at_fork"):
    # The threads that paused it do not exist in the child.
    os.register_at_fork(after_in_child=_resume)
