"""Reading rows through h5py, and turning what a file stores into a variable's values."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import replace

import h5py
import numpy as np

from lazyds.errors import SourceError
from lazyds.files.workspace import Workspace
from lazyds.model.column import SLAB_BYTES, TEXT, Array, Column
from lazyds.model.runs import Rows, group_by
from lazyds.sources.hdf5.attrs import name_text
from lazyds.sources.hdf5.direct import direct_column
from lazyds.sources.hdf5.handles import opened
from lazyds.sources.hdf5.stored import Storage, Stored, is_verbatim

# Below this, opening the file and scheduling a task would cost more than decoding.
_BLOCK_BYTES = 1 << 20
_UNCHUNKED_BAND = 256
# h5py takes a list of rows in time that grows with its square.
_MOST_LISTED = 512
# How many of a virtual dataset's files a read holds open at once, if they are stacked by rows.
_MOST_BACKING = 32


class Decoded(Column):
    """A dataset's rows as h5py gives them, in the file's own dtype. A scalar has one row.

    The file is open only during a read. That costs little beside decoding a batch of chunks,
    and leaves the user free to write to the file at any other time.
    """

    def __init__(self, storage: Storage) -> None:
        self.storage = storage
        self.shape, self.dtype = (
            (*(storage.shape or (1,)), *storage.dtype.shape),
            storage.dtype.base,
        )
        if storage.is_filtered and (rows := storage.chunk_rows):
            self.block_rows = rows * math.ceil(_BLOCK_BYTES / max(1, rows * self.row_bytes))

    def read(self, start: int, stop: int) -> Array:
        if len(self.storage.backing) > _MOST_BACKING or not self.storage.shape or start == stop:
            return super().read(start, stop)
        with self._dataset(np.arange(start, stop if self.storage.backing else start)) as dataset:
            return self._rows(dataset, slice(start, stop), stop - start)

    def take(self, rows: Rows) -> Array:
        distinct, inverse = np.unique(rows, return_inverse=True)
        out = self.empty(len(distinct))
        if not out.size:
            return self.empty(len(rows))
        edges = np.unique([each.start for each in self.storage.backing])[::_MOST_BACKING]
        for _, part in group_by(np.searchsorted(edges, distinct, "right")):
            with self._dataset(distinct[part]) as dataset:
                if not self.storage.shape:
                    out[0] = dataset[()]
                    continue
                # One call for each band of chunks, so that none is decoded twice.
                bands = distinct[part] // (self.storage.chunk_rows or _UNCHUNKED_BAND)
                for _, band in group_by(bands):
                    at = part[band]
                    out[at[0] : at[-1] + 1] = self._band(dataset, distinct[at])
        return out if np.array_equal(distinct, rows) else out.take(inverse, axis=0)

    def _band(self, dataset: h5py.Dataset, rows: Rows) -> Array:
        low, span = int(rows[0]), int(rows[-1] - rows[0]) + 1
        if span == len(rows):
            return self._rows(dataset, slice(low, low + span), span)
        is_small = span * self.row_bytes <= _BLOCK_BYTES // 16 and not self.dtype.hasobject
        if (is_small or len(rows) > _MOST_LISTED) and not self.storage.backing:
            return self._rows(dataset, slice(low, low + span), span)[rows - low]
        return self._rows(dataset, rows, len(rows))

    def _rows(self, dataset: h5py.Dataset, index: slice | Rows, count: int) -> Array:
        return np.asarray(dataset[index]).reshape(count, *self.shape[1:])

    @contextlib.contextmanager
    def _dataset(self, rows: Rows) -> Iterator[h5py.Dataset]:
        """The dataset, with the files behind some sorted rows open too.

        HDF5 gives fill values for a source that it cannot open, so we open each one first.
        """
        with contextlib.ExitStack() as stack:
            for each in self.storage.backing:
                if np.diff(rows.searchsorted([each.start, each.stop]))[0]:
                    each.check()
                    stack.enter_context(opened(each.file, keep=False))
            yield stack.enter_context(opened(self.storage.file, keep=False))[self.storage.path]


class Converted(Column):
    """One variable out of stored rows: a compound's field, text, or numbers in native order."""

    def __init__(self, rows: Column, variable: Stored) -> None:
        self.rows, self.fields, self.label = rows, variable.fields, variable.storage.label
        self.shape, self.block_rows = variable.shape, rows.block_rows
        self.dtype = np.dtype(object) if variable.is_ragged else variable.dtype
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
        if values.dtype.kind == "V":
            return values.copy()[..., None].view(np.uint8)
        if self.dtype.kind == "O":
            return values
        if self.dtype != TEXT:
            # The view sheds h5py's metadata, which dtypes are equal without.
            return np.ascontiguousarray(values, self.dtype).view(self.dtype)
        try:
            texts = [each.decode() for each in values.ravel().tolist()]
        except UnicodeDecodeError as error:
            raise SourceError(
                f"{self.label} holds text that is not UTF-8: {error.object[:40]!r}. Store it as "
                "UTF-8, or as uint8 if it is not text, or leave it out with keys=."
            ) from None
        return np.array(texts, TEXT).reshape(values.shape)

    def release(self) -> None:
        self.rows.release()


def column_of(workspace: Workspace, variable: Stored) -> Column:
    """The fastest reader of a variable. A ragged one's gives an array of arrays."""
    storage = variable.storage
    with opened(storage.file, keep=False) as root:
        dataset = root[storage.path]
        _require_filters(dataset, storage)
        direct = None
        if is_verbatim(dataset):
            direct = direct_column(workspace, storage, dataset, storage.dtype)
    rows = Decoded(storage) if direct is None else direct
    if variable.shape and not storage.shape:
        return _Unpacked(Converted(rows, replace(variable, shape=(1, *variable.shape))))
    return Converted(rows, variable)


class _Unpacked(Column):
    """The array that a scalar dataset holds in its type."""

    def __init__(self, row: Column) -> None:
        self.row, self.shape, self.dtype = row, row.shape[1:], row.dtype

    def take(self, rows: Rows) -> Array:
        return np.take(self.row.read(0, 1)[0], rows, axis=0)


def _require_filters(dataset: h5py.Dataset, storage: Storage) -> None:
    # To leave the dataset out would make a cache's content depend on what is installed.
    properties = dataset.id.get_create_plist()
    for code, _, _, name in map(properties.get_filter, range(properties.get_nfilters())):
        if not h5py.h5z.filter_avail(code):
            raise SourceError(
                f"{storage.label} needs the HDF5 filter {code} ({name_text(name) or 'unnamed'}). "
                "Install hdf5plugin (the `hdf5-filters` extra), or put the filter on "
                "HDF5_PLUGIN_PATH, or leave the dataset out with keys=."
            )
