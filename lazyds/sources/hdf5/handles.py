"""Read-only h5py handles, each of which lasts only while it is read.

A handle that was kept would be inherited by forked workers, and would stop the user from writing
the file.
"""

import contextlib
import functools
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import h5py

from lazyds.errors import SourceError
from lazyds.fetch.in_place import SourceFile, buffered, refuse_compressed
from lazyds.fetch.locate import Checksums, File, Paths
from lazyds.fetch.workspace import Workspace
from lazyds.sources.hdf5.foreign import HEAD_BYTES, refuse_other_format
from lazyds.sources.hdf5.h5py_lock import H5PY_LOCK, collect_if_due, collector_paused
from lazyds.storage.local import LocalFile, Stamp
from lazyds.storage.remote_file import RemoteFile
from lazyds.storage.remote_handle import RemoteHandle

_SIGNATURE = b"\x89HDF\r\n\x1a\n"


@dataclass
class _SharedHandle:
    handle: h5py.File
    readers: int = 0


_shared: dict[tuple[str, Stamp], _SharedHandle] = {}


class _CollectingHandle(RemoteHandle):
    def readinto(self, buffer: Any) -> int:
        collect_if_due()
        return super().readinto(buffer)


@contextlib.contextmanager
def opened(file: SourceFile, *, ask_server: bool = True) -> Iterator[h5py.File]:
    """The file, read-only and with the chunk cache off. Keep no h5py object past the block.

    HDF5's read errors come out as `SourceError`, and so does a change to the file before or
    during the block.

    Args:
        ask_server: Whether a change to a remote file must show even if all that the block reads
            is in memory. Those bytes are of the right version either way.
    """
    access = _on_disk(file) if isinstance(file, LocalFile) else _on_server(file, ask_server)
    try:
        with access as handle:
            yield handle
    except RecursionError:
        raise SourceError(
            f"{file.label} has a type that is nested too deeply to read. Flatten it, or leave its "
            "dataset out with keys=."
        ) from None
    except (OSError, RuntimeError) as error:
        if type(error) in (OSError, RuntimeError) and getattr(error, "errno", None) is None:
            raise unreadable(file, error) from error
        raise


@contextlib.contextmanager
def _on_disk(file: LocalFile) -> Iterator[h5py.File]:
    file.check()
    with _sharing(file) as handle:
        try:
            yield handle
        except Exception:
            # A change explains a failed read better than the failure does.
            file.check()
            raise
    file.check()


@contextlib.contextmanager
def _sharing(file: LocalFile) -> Iterator[h5py.File]:
    """One handle for all the reads of a file that overlap in time.

    HDF5 ties an open dataset's type to the first handle that opened it. Once that one is closed,
    a read through any other crashes, if a compound or array type has a part of variable length
    (h5py issue 2920).
    """
    key = file.path, file.stamp
    with H5PY_LOCK:
        shared = _shared.get(key) or _shared.setdefault(key, _SharedHandle(_open(file)))
        shared.readers += 1
    try:
        yield shared.handle
    finally:
        with H5PY_LOCK:
            shared.readers -= 1
            if not shared.readers:
                _shared.pop(key).handle.close()


@contextlib.contextmanager
def _on_server(file: RemoteFile, ask_server: bool) -> Iterator[h5py.File]:
    _load_filters()
    reader = _CollectingHandle(file)
    try:
        with collector_paused():
            try:
                handle = h5py.File(reader, "r", rdcc_nbytes=0)
            except OSError as error:
                raise reader.failure or _not_opened(file, error) from None
            with handle:
                yield handle
    finally:
        # h5py, or whoever called it, may have taken a failed request for an absent object.
        if reader.failure:
            raise reader.failure from None
    if ask_server and not reader.requests:
        file.check()


def is_hdf5(file: SourceFile) -> bool:
    if isinstance(file, LocalFile):
        return bool(h5py.is_hdf5(file.path))
    if RemoteHandle(file).read(len(_SIGNATURE)) == _SIGNATURE:
        return True
    # A user block, as MATLAB writes, moves the signature to 512 times a power of two.
    starts = [512 << n for n in range(file.size.bit_length())]
    found = {at: bytearray(len(_SIGNATURE)) for at in starts if at + len(_SIGNATURE) <= file.size}
    file.read_into((at, memoryview(room)) for at, room in found.items())
    return bytearray(_SIGNATURE) in found.values()


def find_files(workspace: Workspace, path: Paths, *checksums: Checksums) -> list[File]:
    """`Workspace.find`, for files that this process may be writing."""
    files = workspace.find(path, *checksums)
    for file in files:
        flush_writers(file.location)
    return files


def flush_writers(path: str) -> None:
    """Put on disk what this process has written to a file that it still has open.

    Call it before the file is stamped or hashed: h5py would read edits that neither had seen.
    """
    for each in h5py.h5f.get_obj_ids(types=h5py.h5f.OBJ_FILE):
        # Another thread may close its file at any time, and a file object has no path.
        with contextlib.suppress(OSError, ValueError, RuntimeError):
            if each.get_intent() & h5py.h5f.ACC_RDWR and os.path.samefile(each.name, path):
                h5py.h5f.flush(each)


def unreadable(file: SourceFile, error: Exception) -> SourceError:
    """The error for an HDF5 file that the library gives up on."""
    if not _load_filters() and ("plugin" in str(error) or "filter" in str(error)):
        remedy = "It may need a compression filter: install hdf5plugin (the `hdf5-filters` extra)."
    elif "already open for write" in str(error):
        remedy = (
            "A SWMR writer has it open, or stopped without closing it. Once none is running, run "
            "`h5clear -s` on it, or copy its datasets out of h5py.File(path, swmr=True)."
        )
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
    raise _not_opened(file, errors[0]) from errors[0]


def _not_opened(file: SourceFile, error: OSError) -> SourceError:
    if is_hdf5(file):
        return unreadable(file, error)
    with buffered(file) as handle:
        start = handle.read(HEAD_BYTES)
    refuse_compressed(file, start)
    refuse_other_format(file.label, start)
    found = f"it starts with {start[:8]!r}" if start else "it is empty"
    return SourceError(
        f"{file.label} is not an HDF5 file: {found}. Name an HDF5 or netCDF-4 file, or use "
        "lazyds.Images for a tar."
    )


@functools.cache
def _load_filters() -> bool:
    try:
        import hdf5plugin  # noqa: F401
    except ImportError:
        return False
    return True
