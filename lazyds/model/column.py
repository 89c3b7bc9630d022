"""The reader behind one variable."""

import math
import uuid
from collections.abc import Iterator
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from lazyds.digests import digest_arrays
from lazyds.model.provenance import Known, Provenance, Root
from lazyds.model.runs import Rows, expand_runs, merge_runs, offsets_of

Array: TypeAlias = NDArray[Any]
# The dtype that stock xarray gives Zarr's `string` type.
TEXT = np.dtypes.StringDType()
SLAB_BYTES = 8 << 20
# Past this many rows to a run, a read for each run beats listing every row.
_LONG_RUN = 256


class Column:
    """An array that is read along its first axis. A subclass sets `shape` and `dtype`, and `take`.

    Every read returns a new, writable, C-ordered array in native byte order. Callers pass only
    rows that are in range. A column must be safe to use from several threads and after a fork,
    and its pickle must be small and hold no handle.

    Attributes:
        block_rows: How many rows to read at once, where rows cost much more than their bytes.
        grain: How many rows are stored together, so that reading one fetches them all.
    """

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    block_rows: int | None = None
    grain: int = 1

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def take(self, rows: Rows) -> Array:
        """Some rows, in any order and with repeats."""
        raise NotImplementedError

    def read(self, start: int, stop: int) -> Array:
        """A stretch of rows."""
        return self.take(np.arange(start, stop))

    def runs(self, starts: Rows, counts: Rows) -> Array:
        """Several stretches of rows, end to end."""
        if counts.sum() <= _LONG_RUN * len(counts):
            return self.take(expand_runs(starts, counts))
        return self.long_runs(starts, counts)

    def long_runs(self, starts: Rows, counts: Rows) -> Array:
        """`runs`, for stretches too long to list each of their rows."""
        starts, counts = merge_runs(starts, counts)
        offsets = offsets_of(counts).tolist()
        out = self.empty(offsets[-1])
        for start, begin, end in zip(starts.tolist(), offsets, offsets[1:], strict=False):
            out[begin:end] = self.read(start, start + end - begin)
        return out

    def load(self) -> Array:
        """All the values. This is the only read that a column without dimensions has."""
        out = self.empty(len(self))
        for start, slab in self.slabs():
            out[start : start + len(slab)] = slab
        return out

    def slabs(self) -> Iterator[tuple[int, Array]]:
        """All the rows in bounded pieces, each with the number of its first row."""
        step = max(1, SLAB_BYTES // max(1, self.row_bytes))
        for start in range(0, len(self), step):
            yield start, self.read(start, min(start + step, len(self)))

    def empty(self, rows: int) -> Array:
        """Room for some rows."""
        return np.empty((rows, *self.shape[1:]), self.dtype)

    def part(self, start: int, stop: int) -> "Column":
        """A stretch of rows for a task to carry. Override it to leave out what only others need."""
        return Stretch(self, start, stop)

    def pick(self, rows: Rows) -> "Column":
        """Like `part`, for chosen rows."""
        return Picked(self, rows)

    def for_storage(self) -> "Column":
        """The column as a build reads it. Override it to add checks too slow for training."""
        return self

    def storage_rows(self) -> Rows | None:
        """Where each row lies in storage, if the rows may be out of their stored order."""
        return None

    def release(self) -> None:
        """Close any file that is held open. A later read opens it again."""

    @cached_property
    def provenance(self) -> Provenance:
        """Where the values come from. Where nothing more is known, the values themselves."""
        return Content(self)


class RunColumn(Column):
    """A column for which stretches are the natural read. A subclass defines `runs`."""

    def take(self, rows: Rows) -> Array:
        return self.runs(rows, np.ones(len(rows), np.int64))

    def read(self, start: int, stop: int) -> Array:
        return self.runs(np.array([start], np.int64), np.array([stop - start], np.int64))

    def runs(self, starts: Rows, counts: Rows) -> Array:
        raise NotImplementedError


class Stretch(Column):
    """Consecutive rows of another column."""

    def __init__(self, column: Column, start: int, stop: int) -> None:
        self.column, self.start = column, start
        self.shape, self.dtype = (stop - start, *column.shape[1:]), column.dtype
        self.block_rows = column.block_rows

    def take(self, rows: Rows) -> Array:
        return self.column.take(rows + self.start)

    def read(self, start: int, stop: int) -> Array:
        return self.column.read(self.start + start, self.start + stop)

    def runs(self, starts: Rows, counts: Rows) -> Array:
        return self.column.runs(starts + self.start, counts)

    def for_storage(self) -> Column:
        return Stretch(self.column.for_storage(), self.start, self.start + len(self))

    def release(self) -> None:
        self.column.release()


class Picked(Column):
    """Chosen rows of another column."""

    def __init__(self, column: Column, rows: Rows) -> None:
        self.column, self.rows = column, rows
        self.shape, self.dtype = (len(rows), *column.shape[1:]), column.dtype

    def take(self, rows: Rows) -> Array:
        return self.column.take(self.rows[rows])

    def for_storage(self) -> Column:
        return Picked(self.column.for_storage(), self.rows)


class Content(Root):
    """The root of values that only a hash of them all can identify."""

    def __init__(self, column: Column) -> None:
        self.token = uuid.uuid4().hex
        self._column = column
        self._key: str | None = None

    def key(self) -> str:
        # Hashed afresh, since a view shares the memory of an array that may be edited in place.
        column = self._column
        slabs = (slab for _, slab in column.slabs()) if column.nbytes and column.shape else None
        self._key = digest_arrays(slabs or [column.load()])
        return self._key

    def __reduce__(self) -> tuple[type[Known], tuple[str, str]]:
        # Every task of a variable carries its provenance, and must not carry all its values.
        return Known, (self.token, self._key or self.key())
