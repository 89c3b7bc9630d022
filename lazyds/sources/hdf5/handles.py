"""Read-only h5py handles, in a bounded pool of each process's own."""

import contextlib
import functools
import os
import threading
from collections.abc import Iterator
from dataclasses import dataclass

import h5py

from lazyds.errors import LazydsError, SourceError
from lazyds.files.local import LocalFile, Stamp

MOST_OPEN = 32


@dataclass
class _Held:
    handle: h5py.File
    stamp: Stamp
    # The pool counts as one user, so a handle that leaves it is closed by its last reader.
    users: int = 1

    def leave(self) -> None:
        self.users -= 1
        if not self.users:
            self.handle.close()


class _Pool:
    """Handles by path, the least recently used first."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.held: dict[str, _Held] = {}

    def enter(self, file: LocalFile, keep: bool) -> _Held:
        with self.lock:
            if file.path in self.held and self.held[file.path].stamp != file.stamp:
                # HDF5 would give a new handle the metadata that the old one has cached.
                self.drop(file.path)
            held = self.held.pop(file.path, None)
            if held is None:
                held = _Held(_open(file), file.stamp)
                # HDF5 shares one open file among handles. To keep ours on one that the user is
                # writing would put off the end of their `close`.
                if not keep or held.handle.mode != "r":
                    return held
            held.users += 1
            self.held[file.path] = held
            if len(self.held) > MOST_OPEN:
                self.drop(next(iter(self.held)))
            return held

    def drop(self, path: str) -> None:
        with self.lock:
            if held := self.held.pop(path, None):
                held.leave()


_pools: dict[int, _Pool] = {}


def _pool() -> _Pool:
    pid = os.getpid()
    if pid not in _pools:
        # After a fork. The parent's lock may be held, and its handles close as they are dropped.
        _pools.setdefault(pid, _Pool())
        for other in set(_pools) - {pid}:
            _pools.pop(other, None)
    return _pools[pid]


@contextlib.contextmanager
def opened(file: LocalFile, *, keep: bool = True) -> Iterator[h5py.File]:
    """The file, read-only and with the chunk cache off. Keep no h5py object past the block.

    With `keep`, the handle stays open for the next read, until `release`. HDF5's read errors
    come out as `SourceError`, and so does a change to the file before or during the block.
    """
    pool = _pool()
    try:
        file.check()
    except LazydsError:
        pool.drop(file.path)
        raise
    held = pool.enter(file, keep)
    try:
        yield held.handle
    except Exception as error:
        # A change explains a failed read better than the failure does.
        file.check()
        if type(error) in (OSError, RuntimeError) and getattr(error, "errno", None) is None:
            raise unreadable(file, error) from error
        raise
    finally:
        with pool.lock:
            held.leave()
    file.check()


def release(file: LocalFile) -> None:
    """Close this process's handle on a file, as soon as no read is using it."""
    _pool().drop(file.path)


def flush_writers(path: str) -> None:
    """Put on disk what this process has written to a file that it still has open.

    Call it before the file is stamped or hashed: h5py would read edits that neither had seen.
    """
    for each in h5py.h5f.get_obj_ids(types=h5py.h5f.OBJ_FILE):
        # Another thread may close its file at any time, and a file object has no path.
        with contextlib.suppress(OSError, ValueError, RuntimeError):
            if each.get_intent() & h5py.h5f.ACC_RDWR and os.path.samefile(each.name, path):
                h5py.h5f.flush(each)


def unreadable(file: LocalFile, error: Exception) -> SourceError:
    """The error for an HDF5 file that the library gives up on."""
    if not _load_filters() and ("plugin" in str(error) or "filter" in str(error)):
        remedy = "It may need a compression filter: install hdf5plugin (the `hdf5-filters` extra)."
    else:
        remedy = "It is damaged, cut short or still being written. Copy or download it again."
    return SourceError(f"HDF5 cannot read {file.label}: {error}. {remedy}")


def _open(file: LocalFile) -> h5py.File:
    _load_filters()
    errors = []
    # Within a process, HDF5 refuses a second handle whose locking differs from the first's. So
    # the default comes first, for the user's later handles. No locking also serves where the
    # file system has no locks, or another process holds one: the stamp guards our reads.
    for locking in (None, False, True):
        try:
            return h5py.File(file.path, "r", locking=locking, rdcc_nbytes=0)
        except OSError as error:
            errors.append(error)
    with file.open() as handle:
        start = handle.read(8)
    if not h5py.is_hdf5(file.path):
        found = f"it starts with {start!r}" if start else "it is empty"
        raise SourceError(
            f"{file.label} is not an HDF5 file: {found}. Name an HDF5 or netCDF-4 file, or use "
            "lazyds.Images for a tar."
        )
    raise unreadable(file, errors[0]) from errors[0]


@functools.cache
def _load_filters() -> bool:
    try:
        import hdf5plugin  # noqa: F401
    except ImportError:
        return False
    return True
