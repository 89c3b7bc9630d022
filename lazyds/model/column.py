"""The reader behind one variable."""

import copy
import json
import math
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import xxhash
from numpy.typing import NDArray

from lazyds.digests import digest_arrays
from lazyds.errors import LazydsError
from lazyds.model.crops import Shape, crop_array
from lazyds.model.provenance import ChunksRoot, KnownRoot, Provenance, Root, without_chunks
from lazyds.model.runs import Rows, expand_runs, group_by, merge_runs, offsets_of
from lazyds.model.text import LONG_STRING_BYTES, sampled_string_bytes
from lazyds.threads import cached_property

Array: TypeAlias = NDArray[Any]
# The dtype that stock xarray gives Zarr's `string` type.
TEXT = np.dtypes.StringDType()
SLAB_BYTES = 8 << 20
# Past this many rows to a run, a read for each run beats listing every row.
_LONG_RUN = 256


@dataclass
class Allowance:
    """The bytes that some columns may still keep between reads. A race overdraws it by a chunk."""

    left: int

    def claim(self, size: int) -> bool:
        if granted := size <= self.left:
            self.left -= size
        return granted


class Column:
    """An array that is read along its first axis. A subclass sets `shape` and `dtype`, and `take`.

    Every read returns a new, writable, C-ordered array in native byte order. Callers pass only
    rows that are in range. A column must be safe to use from several threads and after a fork,
    and its pickle must be small and hold no handle.

    Attributes:
        inputs: The columns that it reads through.
        uses_dask: Whether a read runs a dask graph, which takes milliseconds however small it is.
        block_rows: How many rows to read at once, where rows cost much more than their bytes.
        grain: How many rows are stored together, so that reading one fetches them all.
        has_chunk_key: Whether keys need its `chunk_key`, since its source's leaves its chunks out.
    """

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    inputs: Sequence["Column"] = ()
    uses_dask: bool = False
    block_rows: int | None = None
    grain: int = 1
    has_chunk_key: bool = False

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.item_bytes

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.item_bytes

    @property
    def item_bytes(self) -> int:
        """The size of a value: its dtype's, or for long text that of its mean string."""
        return self.string_bytes if self.has_long_text else self.dtype.itemsize

    @property
    def has_long_text(self) -> bool:
        is_text = self.dtype.kind == "T" and bool(self.shape) and math.prod(self.shape) > 0
        return is_text and self.string_bytes > LONG_STRING_BYTES

    @cached_property
    def string_bytes(self) -> int:
        """The mean size of a string, in a column that has some. The same data gives the same size.

        Override it where that can be told without reading a sample.
        """
        try:
            return sampled_string_bytes(self.take, self.shape)
        except LazydsError:
            # That is for a read of those rows to report.
            return 0

    @property
    def read_rows(self) -> int:
        """`block_rows`, which is set before any string is seen, cut to a slab of long text."""
        rows = self.block_rows or 1
        return min(rows, max(1, SLAB_BYTES // self.row_bytes)) if self.has_long_text else rows

    def take(self, rows: Rows) -> Array:
        """Some rows, in any order and with repeats."""
        raise NotImplementedError

    def bounded(self, room: int) -> "Column | None":
        """A twin whose `take_into` holds about `room` bytes for any rows, if there can be one."""
        return None

    def take_into(self, rows: Rows, out: Array) -> None:
        """`take`, into some of `empty`'s rows. Override it where that spares a copy."""
        out[...] = self.take(rows)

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

    def crops(self, rows: Rows, corners: Rows, shape: Shape) -> Array:
        """A box of one shape out of each of some rows. Override it to read less than the rows.

        `corners` has, for each row, where its box starts along each later axis.
        """
        out = np.empty((len(rows), *shape), self.dtype)
        unit = max(self.grain, self.block_rows or 1)
        distinct, inverse = np.unique(rows, return_inverse=True)
        # Rows are read a slab at a time, and those of one chunk together.
        bands = np.searchsorted(distinct // unit, distinct // unit)
        slabs = bands // max(1, SLAB_BYTES // max(1, self.row_bytes))
        for slab, at in group_by(slabs[inverse]):
            low, high = np.searchsorted(slabs, [slab, slab + 1])
            out[at] = crop_array(
                self.take(distinct[low:high]), inverse[at] - low, corners[at], shape
            )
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
        return SliceView(self, start, stop)

    def pick(self, rows: Rows) -> "Column":
        """Like `part`, for chosen rows."""
        return RowsView(self, rows)

    def for_storage(self) -> "Column":
        """The column as a build reads it. Override it to add checks too slow for training."""
        return self

    def keeping(self, allowance: Allowance) -> "Column":
        """The column for a reader with a budget. Override it if reads keep what they decode."""
        return self

    def joint_reader(self, columns: Sequence["Column"]) -> "Column | None":
        """These columns end to end, if its class can read them faster than one after another."""
        return None

    def chunk_key(self) -> str:
        """A digest of the stored chunks that it reads, or that the part over it does."""
        raise NotImplementedError

    def chunk_keyed(self) -> Iterator["Column"]:
        """The columns with a `chunk_key` that it is, or reads through."""
        pending = [self]
        for column in pending:
            if column.has_chunk_key:
                yield column
            pending += column.inputs

    def release(self) -> None:
        """Close any file that is held open. A later read opens it again."""
        for column in self.inputs:
            column.release()

    @cached_property
    def provenance(self) -> Provenance:
        """Where the values come from. Where nothing more is known, the values themselves."""
        return ContentRoot(self)


class RunColumn(Column):
    """A column for which stretches are the natural read. A subclass defines `runs`."""

    def take(self, rows: Rows) -> Array:
        return self.runs(rows, np.ones(len(rows), np.int64))

    def read(self, start: int, stop: int) -> Array:
        return self.runs(np.array([start], np.int64), np.array([stop - start], np.int64))

    def runs(self, starts: Rows, counts: Rows) -> Array:
        raise NotImplementedError


class ColumnView(Column):
    """Rows of other columns. It passes every hook on, so a subclass only says which rows it has."""

    def __init__(self, inputs: Sequence[Column], length: int | None = None) -> None:
        self.inputs, self.dtype, shape = tuple(inputs), inputs[0].dtype, inputs[0].shape
        self.shape = shape if length is None else (length, *shape[1:])
        self.uses_dask = any(each.uses_dask for each in inputs)
        self.block_rows = min((each.block_rows for each in inputs if each.block_rows), default=None)
        self.grain = max(each.grain for each in inputs)

    @property
    def column(self) -> Column:
        """The input of a view that has only one."""
        return self.inputs[0]

    def apply(self, *arrays: Any) -> Any:
        """The view of whole arrays that stand for its inputs, such as dask's."""
        raise NotImplementedError

    def for_storage(self) -> Column:
        view = copy.copy(self)
        view.inputs = tuple(column.for_storage() for column in self.inputs)
        return view

    def keeping(self, allowance: Allowance) -> Column:
        view = copy.copy(self)
        view.inputs = tuple(column.keeping(allowance) for column in self.inputs)
        return view

    @cached_property
    def string_bytes(self) -> int:
        filled = [each for each in self.inputs if len(each) > 0]
        total = sum(len(each) * each.string_bytes for each in filled)
        return math.ceil(total / max(1, sum(map(len, filled))))


class SliceView(ColumnView):
    """Consecutive rows of another column."""

    def __init__(self, column: Column, start: int, stop: int) -> None:
        super().__init__([column], stop - start)
        self.start = start

    def take(self, rows: Rows) -> Array:
        return self.column.take(rows + self.start)

    def read(self, start: int, stop: int) -> Array:
        return self.column.read(self.start + start, self.start + stop)

    def runs(self, starts: Rows, counts: Rows) -> Array:
        return self.column.runs(starts + self.start, counts)

    def crops(self, rows: Rows, corners: Rows, shape: Shape) -> Array:
        return self.column.crops(rows + self.start, corners, shape)

    def apply(self, *arrays: Any) -> Any:
        return arrays[0][self.start : self.start + len(self)]

    def part(self, start: int, stop: int) -> Column:
        return self.column.part(self.start + start, self.start + stop)


class RowsView(ColumnView):
    """Chosen rows of another column."""

    def __init__(self, column: Column, rows: Rows) -> None:
        if isinstance(column, RowsView):
            rows, column = column.rows[rows], column.column
        super().__init__([column], len(rows))
        self.rows: Rows = rows

    def take(self, rows: Rows) -> Array:
        return self.column.take(self.rows[rows])

    def crops(self, rows: Rows, corners: Rows, shape: Shape) -> Array:
        return self.column.crops(self.rows[rows], corners, shape)

    def apply(self, *arrays: Any) -> Any:
        return arrays[0][self.rows]

    def part(self, start: int, stop: int) -> Column:
        return self.column.pick(self.rows[start:stop])

    def pick(self, rows: Rows) -> Column:
        return self.column.pick(self.rows[rows])

    @cached_property
    def provenance(self) -> Provenance:
        below = without_chunks(self.column.provenance)
        own = () if below is self.column.provenance else (ChunksRoot(self),)
        return ("rows", below, digest_arrays([self.rows]), *own)


class ContentRoot(Root):
    """The root of values that only a hash of them all can identify."""

    def __init__(self, column: Column) -> None:
        self.token = uuid.uuid4().hex
        self._column = column
        self._key: str | None = None

    def key(self) -> str:
        # Hashed afresh, since a view shares the memory of an array that may be edited in place.
        column = self._column
        if column.has_long_text:
            self._key = _digest_long_text(column)
            return self._key
        slabs = (slab for _, slab in column.slabs()) if column.nbytes and column.shape else None
        self._key = digest_arrays(slabs or [column.load()])
        return self._key

    def __reduce__(self) -> tuple[type[KnownRoot], tuple[str, str]]:
        # Every task of a variable carries its provenance, and must not carry all its values.
        return KnownRoot, (self.token, self._key or self.key())


def _digest_long_text(column: Column) -> str:
    """What `digest_arrays` gives for slabs cut as for short text, without holding one.

    So a key does not depend on how long the strings were found to be.
    """
    digest = xxhash.xxh3_128()
    step = max(1, SLAB_BYTES // (math.prod(column.shape[1:]) * TEXT.itemsize))
    for start, slab in column.slabs():
        for row, values in enumerate(slab.tolist(), start):
            shape = (min(step, len(column) - row), *column.shape[1:])
            before = ", " if row % step else f"{']' * (row > 0)}{TEXT}{shape}["
            digest.update((before + json.dumps(values)).encode())
    digest.update(b"]")
    return digest.hexdigest()
