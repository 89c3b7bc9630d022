"""Columns that read records' values by the byte offsets in the index."""

import copy
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import h5py
import numpy as np
from h5py import h5d, h5s

from lazyds.errors import SourceError
from lazyds.fetch.in_place import SourceFile
from lazyds.model.arrays import MemoryColumn, NpyColumn
from lazyds.model.column import TEXT, Array, Column, RunColumn, SliceView
from lazyds.model.runs import Rows, cut_runs, group_by, merge_runs, offsets_of
from lazyds.sources.dtypes import decode_strings
from lazyds.sources.hdf5.h5py_lock import H5PY_LOCK
from lazyds.sources.hdf5.handles import opened
from lazyds.sources.hdf5.records.images import read_image_bytes
from lazyds.sources.hdf5.records.keys import IN_ATTR, IN_RECORD
from lazyds.sources.variable_names import name_text
from lazyds.storage.ranges import Range
from lazyds.threads import cached_property

HeldArray: TypeAlias = MemoryColumn | NpyColumn
# The rows of a table of pieces. It has a column for each piece, and one more for the last bound.
BOUND, FILE, RECORD, OFFSET, DTYPE, SKIP = range(6)


class SteppedColumn(Column):
    """Integers that rise evenly within each run of samples: starts, counts and record numbers.

    The three rows of `table` are the bounds of the runs, their first values and their steps.
    """

    def __init__(self, table: HeldArray) -> None:
        self.inputs, self.table = [table], table
        self.shape, self.dtype = (int(table.array[0, -1]),), np.dtype(np.int64)

    def take(self, rows: Rows) -> Array:
        bounds, first, step = self.table.array
        runs = np.searchsorted(bounds, rows, "right") - 1
        values: Array = first[runs] + (rows - bounds[runs]) * step[runs]
        return values


class RepeatedColumn(Column):
    """Values that are stored once per record, for each sample."""

    def __init__(self, column: Column, owners: Column, first_owner: int = 0) -> None:
        self.inputs = self.column, self.owners = column, owners
        self.first_owner = first_owner
        self.shape, self.dtype = (len(owners), *column.shape[1:]), column.dtype

    @cached_property
    def string_bytes(self) -> int:
        return self.column.string_bytes

    def take(self, rows: Rows) -> Array:
        owners, repeats = np.unique(self.owners.take(rows), return_inverse=True)
        return self.column.take(owners - self.first_owner)[repeats]

    def part(self, start: int, stop: int) -> Column:
        if start == stop:
            return MemoryColumn(self.empty(0))
        first, last = self.owners.take(np.array([start, stop - 1])).tolist()
        column = self.column.part(first - self.first_owner, last + 1 - self.first_owner)
        return RepeatedColumn(column, self.owners.part(start, stop), first)


@dataclass(frozen=True)
class KeyLocation:
    """Where a variable is within each record, and where the records are.

    Attributes:
        stored: The dtypes that the key has in the files, which pieces refer to by number.
        row_elements: How many of a dataset's elements make a row.
        group_bytes: The paths of the records' groups, and then of those above them, end to end.
        is_image: Whether its elements are the bytes of image files, however those are stored.
    """

    path: bytes
    field: tuple[str, ...]
    stored: tuple[np.dtype[Any], ...]
    row_elements: int
    group_bytes: HeldArray
    group_bounds: HeldArray
    is_image: bool

    def group(self, record: int) -> bytes:
        start, stop = self.group_bounds.array[record : record + 2]
        return self.group_bytes.array[start:stop].tobytes()

    def dataset(self, read: "_Read") -> bytes:
        return self.group(read.record) + (b"" if read.offset == IN_RECORD else b"/" + self.path)

    def label(self, read: "_Read", file: SourceFile) -> str:
        return f"{name_text(self.dataset(read))} in {file.label}"


class _Read(NamedTuple):
    """Consecutive elements of one dataset, and the stretch of the flat result that they fill."""

    record: int
    offset: int
    dtype: int
    skip: int
    elements: int
    begin: int
    end: int


class RecordColumn(RunColumn):
    """Stretches of many datasets, end to end.

    Contiguous numbers are read with plain file reads, which are many times cheaper than h5py's
    and take no global lock. h5py reads the rest.
    """

    def __init__(
        self,
        files: Mapping[int, SourceFile],
        pieces: HeldArray,
        place: KeyLocation,
        row_shape: tuple[int, ...],
        dtype: np.dtype[Any],
    ) -> None:
        self.files, self.pieces, self.place = files, pieces, place
        self.inputs = pieces, place.group_bytes, place.group_bounds
        self.shape, self.dtype = (int(pieces.array[BOUND, -1]), *row_shape), dtype

    def runs(self, starts: Rows, counts: Rows) -> Array:
        out = self.empty(int(counts.sum()))
        flat = out.reshape(-1)
        for file, is_plain, reads in self._plan(starts, counts) if out.size else ():
            if is_plain:
                self._read_plain(file, reads, flat)
            else:
                with opened(file) as hdf5:
                    for read in reads:
                        # As `opened` does for our own handles, keep the user's from closing.
                        with H5PY_LOCK:
                            values = self._read_with_h5py(hdf5, read)
                        flat[read.begin : read.end] = self._cast(values, read, file)
        return out

    def _plan(
        self, starts: Rows, counts: Rows
    ) -> Iterator[tuple[SourceFile, bool, Iterator[_Read]]]:
        table, size = self.pieces.array, self.place.row_elements
        pieces, within, rows = cut_runs(table[BOUND], *merge_runs(starts, counts))
        found, edges = table[:, pieces], offsets_of(rows) * math.prod(self.shape[1:])
        found[SKIP] += within * size
        reads = np.vstack([found[RECORD:], rows * size, edges[:-1], edges[1:]]).T
        for way, at in group_by(2 * found[FILE] + (found[OFFSET] >= 0)):
            yield self.files[way // 2], bool(way % 2), (_Read(*read.tolist()) for read in reads[at])

    def _read_plain(self, file: SourceFile, reads: Iterator[_Read], flat: Array) -> None:
        others: list[tuple[_Read, Array]] = []

        def range_of(read: _Read) -> Range:
            stored, values = self.place.stored[read.dtype], flat[read.begin : read.end]
            if stored != self.dtype:
                others.append((read, values := np.empty(read.elements, stored)))
            return read.offset + read.skip * stored.itemsize, values.view(np.uint8).data

        file.read_into(map(range_of, reads))
        for read, values in others:
            flat[read.begin : read.end] = self._cast(values, read, file)

    def _read_with_h5py(self, hdf5: h5py.File, read: _Read) -> Array:
        place, first, stop = self.place, read.skip, read.skip + read.elements
        if place.is_image:
            return read_image_bytes(h5d.open(hdf5.id, place.dataset(read)), first, read.elements)
        if read.offset == IN_ATTR:
            attr = hdf5[place.group(read.record) or b"/"].attrs.get_id(place.path)
            values = np.zeros(attr.shape, attr.dtype)
            attr.read(values, h5py.h5t.py_create(attr.dtype))
            elements = math.prod(attr.shape)
        else:
            dataset = h5d.open(hdf5.id, place.dataset(read))
            shape, dtype = dataset.shape, dataset.dtype
            elements = math.prod(shape)
            if read.elements == elements:
                values = np.zeros(shape, dtype)
                dataset.read(h5s.ALL, h5s.ALL, values, h5py.h5t.py_create(dtype))
            else:
                step = elements // shape[0]
                low, high = first // step, -(-stop // step)
                values = h5py.Dataset(dataset)[low:high]
                first, stop, elements = first - low * step, stop - low * step, (high - low) * step
        for name in place.field:
            values = values[name]
        return values.reshape(elements, -1)[first:stop].reshape(-1)

    def _cast(self, values: Array, read: _Read, file: SourceFile) -> Array:
        if self.dtype == TEXT:
            return decode_strings(values, self.place.label(read, file))
        cast = values.astype(self.dtype, copy=False)
        if values.dtype.kind in "iu" and self.dtype.kind in "fc":
            # Promotion is exact, but for 64-bit integers that outgrow a float's mantissa.
            with np.errstate(invalid="ignore"):
                back = cast.real.astype(values.dtype)
            if ((back != values) | (cast.real >= np.iinfo(values.dtype).max + 1)).any():
                raise SourceError(
                    f"{self.place.label(read, file)} has integers that {self.dtype}, which "
                    "other records need, cannot hold exactly. Store it as one type in all records."
                )
        return cast

    def part(self, start: int, stop: int) -> Column:
        table = self.pieces.array
        pieces = cut_runs(table[BOUND], np.array([start]), np.array([stop - start]))[0]
        narrow = copy.copy(self)
        narrow.files = {each: self.files[each] for each in np.unique(table[FILE, pieces]).tolist()}
        return SliceView(narrow, start, stop)
