"""Turning what a file stores into a variable's values."""

from dataclasses import replace

import h5py
import numpy as np

from lazyds.errors import SourceError
from lazyds.fetch.workspace import Workspace
from lazyds.model.arrays import NpyColumn
from lazyds.model.column import SLAB_BYTES, TEXT, Array, Column, RunColumn, SliceView
from lazyds.model.crops import Shape
from lazyds.model.runs import Rows, group_by, offsets_of
from lazyds.model.table import Ragged
from lazyds.model.text import LONG_STRING_BYTES
from lazyds.progress import progress
from lazyds.sources.arrays.ragged import runs_in_rows
from lazyds.sources.dtypes import decode_strings
from lazyds.sources.hdf5.arrays.h5py_reads import h5py_column
from lazyds.sources.hdf5.arrays.offsets import offset_column
from lazyds.sources.hdf5.arrays.variables import FileVariable
from lazyds.sources.hdf5.handles import opened
from lazyds.sources.hdf5.types import is_verbatim, native_rows

_COUNTING_ROWS = 1024


class ConvertedColumn(Column):
    """One variable out of stored rows: a compound's field, text, or numbers in native order."""

    def __init__(self, rows: Column, variable: FileVariable) -> None:
        self.rows, self.fields, self.label = rows, variable.fields, variable.storage.label
        self.inputs, self.shape, self.block_rows = [rows], variable.shape, rows.block_rows
        self.dtype = np.dtype(object) if variable.is_ragged else variable.dtype
        stored = variable.stored_dtype
        self.base = np.dtype(h5py.check_vlen_dtype(stored)) if variable.is_ragged else None
        if self.dtype == TEXT and stored.kind == "S" and stored.itemsize <= LONG_STRING_BYTES:
            self.string_bytes = stored.itemsize
        # A narrow field of a wide compound is read in bounded steps, each of whole chunks.
        unit = rows.block_rows or 1
        self.step = unit * max(1, SLAB_BYTES // max(1, unit * rows.row_bytes))

    def take(self, rows: Rows) -> Array:
        if len(rows) <= self.step or not self.fields:
            return self._convert(self.rows.take(rows))
        out = self.empty(len(rows))
        for _, at in group_by(rows // self.step):
            out[at] = self._convert(self.rows.take(rows[at]))
        return out

    def read(self, start: int, stop: int) -> Array:
        if stop - start <= self.step or not self.fields:
            return self._convert(self.rows.read(start, stop))
        return self._in_steps(start, stop)

    def crops(self, rows: Rows, corners: Rows, shape: Shape) -> Array:
        if self.fields or self.shape != self.rows.shape:
            return super().crops(rows, corners, shape)
        return self._convert(self.rows.crops(rows, corners, shape))

    def load(self) -> Array:
        if self.shape:
            return self._in_steps(0, len(self))
        return self._convert(self.rows.read(0, 1)).reshape(())

    def _in_steps(self, start: int, stop: int) -> Array:
        out = self.empty(stop - start)
        for edge in range(start - start % self.step, stop, self.step):
            begin, end = max(edge, start), min(edge + self.step, stop)
            out[begin - start : end - start] = self._convert(self.rows.read(begin, end))
        return out

    def _convert(self, values: Array) -> Array:
        for name in self.fields:
            values = values[name]
        if values.dtype.kind in "SV" and self.dtype == np.uint8:
            return values.copy()[..., None].view(np.uint8)
        if self.base is not None:
            return native_rows(values, self.base)
        if self.dtype != TEXT:
            # The view sheds h5py's metadata, which dtypes are equal without.
            return np.ascontiguousarray(values, self.dtype).view(self.dtype)
        return decode_strings(values, self.label)

    def for_storage(self) -> Column:
        return _SequentialView(self, self.read_rows) if self.block_rows and self.shape else self


class _SequentialView(SliceView):
    """A column for one writer, whose reads follow each other but end within chunks.

    Each read goes on to the end of its chunk, and keeps the rest for the next.
    """

    def __init__(self, column: Column, block_rows: int) -> None:
        super().__init__(column, 0, len(column))
        self.unit = block_rows
        self.kept: dict[int, Array] = {}

    def read(self, start: int, stop: int) -> Array:
        rows = self.kept.pop(start, self.empty(0))
        if start + len(rows) < stop:
            more = self.column.read(start + len(rows), min(stop + -stop % self.unit, len(self)))
            rows = np.concatenate([rows, more]) if len(rows) else more
        self.kept = {stop: rows[stop - start :]}
        return rows[: stop - start]


def variable_column(workspace: Workspace, variable: FileVariable) -> Column:
    """The fastest reader of a variable. A ragged one's gives an array of arrays."""
    storage = variable.storage
    with opened(storage.file, ask_server=False) as root:
        dataset = root[storage.path]
        direct = None
        if is_verbatim(dataset.id.get_type()) and storage.may_list_chunks:
            direct = offset_column(workspace, storage, dataset, storage.dtype)
        rows = h5py_column(storage, dataset) if direct is None else direct
    if variable.shape and not storage.shape:
        return _ArrayTypeColumn(
            ConvertedColumn(rows, replace(variable, shape=(1, *variable.shape)))
        )
    return ConvertedColumn(rows, variable)


class _ArrayTypeColumn(Column):
    """The array that a scalar dataset holds in its type."""

    def __init__(self, row: Column) -> None:
        self.inputs, self.shape, self.dtype = [row], row.shape[1:], row.dtype

    def take(self, rows: Rows) -> Array:
        return np.take(self.inputs[0].read(0, 1)[0], rows, axis=0)


class VlenColumn(RunColumn):
    """The values of a column of arrays, end to end. Row `i` starts at `offsets[i]`."""

    def __init__(self, rows: Column, offsets: NpyColumn, variable: FileVariable) -> None:
        self.inputs = self.rows, self.offsets = rows, offsets
        self.label = variable.storage.label
        self.shape, self.dtype = (int(offsets.array[-1]),), variable.dtype

    def runs(self, starts: Rows, counts: Rows) -> Array:
        pieces = runs_in_rows(self.rows.take, self.offsets.array, starts, counts)
        values = np.concatenate([self.empty(0), *pieces])
        if len(values) != counts.sum():
            raise SourceError(f"{self.label} has rows shorter than it says. Copy the file again.")
        return values.view(self.dtype)


def ragged_columns(workspace: Workspace, variable: FileVariable) -> tuple[Column, Ragged]:
    """The values, starts and counts of a variable whose rows vary in length."""
    rows = variable_column(workspace, variable)

    def measure() -> dict[str, Rows]:
        counts = _counts(workspace, variable, rows)
        return {"counts": counts, "offsets": offsets_of(counts)}

    index = variable.storage.index(workspace, ["lengths", variable.fields], measure)
    offsets, counts = index.column("offsets"), index.column("counts")
    return VlenColumn(rows, offsets, variable), Ragged(SliceView(offsets, 0, len(counts)), counts)


def _counts(workspace: Workspace, variable: FileVariable, column: Column) -> Rows:
    storage = variable.storage
    if not variable.fields:
        with opened(storage.file) as root:
            # The format stores a row as its length, a heap's address and an index in that heap.
            address, _ = root.id.get_create_plist().get_sizes()
            entry = np.dtype([("length", "<u4"), ("place", f"V{address + 4}")])
            entries = offset_column(workspace, storage, root[storage.path], entry)
        if entries is not None:
            return entries.load()["length"].astype(np.int64)
    counts = np.empty(len(column), np.int64)
    with progress(f"Measuring {storage.label}", len(column), unit=" rows") as advance:
        for start in range(0, len(column), _COUNTING_ROWS):
            rows = column.read(start, min(start + _COUNTING_ROWS, len(column)))
            counts[start : start + len(rows)] = [len(row) for row in rows]
            advance(len(rows))
    return counts
