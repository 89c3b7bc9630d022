"""Writing an HDF5 file atomically, in bounded memory."""

import contextlib
import itertools
import json
import math
from collections.abc import Callable, Generator, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from lazyds.convert.blocks import read_edges
from lazyds.errors import DatasetError, LazydsError
from lazyds.export.outputs import Output
from lazyds.model.column import SLAB_BYTES, TEXT, Array
from lazyds.storage.store import replacing
from lazyds.threads import read_ahead, usable_cores

# A chunk is held whole while it is written.
_MOST_CHUNK_BYTES = 1 << 30
_READ_AHEAD_BYTES = 256 << 20
_MOST_THREADS = 16


@contextlib.contextmanager
def new_file(target: Path) -> Iterator[h5py.File]:
    """A new file that takes the place of `target` if the block ends well."""
    with contextlib.ExitStack() as stack:
        with _explained(target):
            draft = stack.enter_context(replacing(target))
            # Nobody else knows the name, and some file systems have no locks.
            file = h5py.File(draft, "x", locking=False, rdcc_nbytes=0, track_order=True)
        try:
            yield file
        except BaseException:
            # After a full disk, closing fails too, and would hide the cause.
            with contextlib.suppress(OSError, RuntimeError):
                file.close()
            raise
        with _explained(target):
            file.close()
            stack.close()


@contextlib.contextmanager
def _explained(target: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError) as error:
        raise LazydsError(
            f"Cannot write {target}: {error}. Free some space, or name a folder that you may write."
        ) from error
    except (ValueError, TypeError) as error:
        raise DatasetError(
            f"HDF5 cannot store the dataset in {target}: {error}. Choose or rename variables with "
            "keys=."
        ) from error


def write_dataset(
    file: h5py.File,
    name: str,
    output: Output,
    compression: str | None,
    target: Path,
    advance: Callable[[int], object],
) -> None:
    """Write one dataset, and call `advance` with the bytes of its column as they are done."""
    shape, options, unit = output.shape, {}, 1
    if output.chunk_rows and shape and all(shape):
        row_bytes = math.prod(shape[1:]) * output.dtype.itemsize
        unit = min(output.chunk_rows, shape[0], max(1, _MOST_CHUNK_BYTES // row_bytes))
        options = {"chunks": (unit, *shape[1:]), "compression": compression}
    dtype = h5py.string_dtype() if output.dtype == TEXT else output.dtype
    with _explained(target):
        # Tracking the order lifts HDF5's limit of 64 KiB on an attr.
        dataset = file.create_dataset(name, shape, dtype, track_order=True, **options)
        write_attrs(dataset, output.attrs)
    with contextlib.closing(_bands(output, unit)) as bands:
        for where, values in bands:
            with _explained(target):
                dataset[where] = values.astype(object) if values.dtype == TEXT else values
            advance(values.size * output.column.dtype.itemsize)


def write_attrs(obj: h5py.HLObject, attrs: Mapping[str, Any]) -> None:
    """Store attrs, as JSON text where HDF5 has no type for them."""
    for name, value in attrs.items():
        try:
            obj.attrs[str(name)] = value
        except (TypeError, ValueError):
            obj.attrs[str(name)] = json.dumps(value, default=str, skipkeys=True)


def _bands(output: Output, unit: int) -> Generator[tuple[Any, Array], None, None]:
    """Where and what to write, in whole chunks: HDF5 would encode a part-written one twice."""
    if not output.shape:
        yield (), output.column.load()
        return
    if not all(output.shape):
        return
    held: list[Array] = []
    start = stop = 0
    with contextlib.closing(_pieces(output)) as pieces:
        for piece in pieces:
            held.append(piece)
            stop += len(piece)
            end = stop if stop == output.shape[0] else stop - stop % unit
            if end > start:
                rows = held[0] if len(held) == 1 else np.concatenate(held)
                yield slice(start, end), rows[: end - start]
                held, start = [rows[end - start :].copy()] if end < stop else [], end


def _pieces(output: Output) -> Generator[Array, None, None]:
    """The rows in order, read ahead on threads, since a source may have to decode them."""
    column = output.column.for_storage()
    row_bytes = max(1, column.row_bytes)
    edges = read_edges(column, column.block_rows or max(1, SLAB_BYTES // row_bytes))
    threads, step = usable_cores(_MOST_THREADS), int(np.diff(edges).max(initial=1))
    ahead = max(1, min(4 * threads, _READ_AHEAD_BYTES // (step * row_bytes)))

    def read(start: int, stop: int) -> Array:
        rows = output.convert(column.read(start, stop))
        return np.ascontiguousarray(rows, output.dtype)

    return read_ahead((partial(read, *each) for each in itertools.pairwise(edges)), threads, ahead)
