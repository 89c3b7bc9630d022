"""Reading rows through h5py, with each chunk decoded once."""

import contextlib
import itertools
import math
import zlib
from collections.abc import Iterator

import h5py
import numcodecs
import numpy as np

from lazyds.errors import SourceError
from lazyds.model.column import Array, Column
from lazyds.model.crops import Shape, crops_by_chunk
from lazyds.model.runs import Rows, group_by
from lazyds.sources.hdf5.arrays.variables import DatasetStorage
from lazyds.sources.hdf5.h5py_lock import H5PY_LOCK
from lazyds.sources.hdf5.handles import opened
from lazyds.sources.hdf5.types import is_verbatim
from lazyds.sources.variable_names import name_text

# Below this, opening the file and scheduling a task would cost more than decoding.
_BLOCK_BYTES = 1 << 20
_UNCHUNKED_BAND = 256
# h5py takes a list of rows in time that grows with its square.
_MOST_LISTED = 512
# How many of a virtual dataset's files a read holds open at once, if they are stacked by rows.
_MOST_BACKING = 32
# HDF5 goes through smaller chunks than this faster than a Python loop does.
_LEAST_INFLATED_BYTES = 16 << 10


class H5pyColumn(Column):
    """A dataset's rows as h5py gives them, in the file's own dtype. A scalar has one row.

    The file is open only during a read. That costs little beside decoding a batch of chunks,
    and leaves the user free to write to the file at any other time.
    """

    def __init__(self, storage: DatasetStorage) -> None:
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

    def crops(self, rows: Rows, corners: Rows, shape: Shape) -> Array:
        storage = self.storage
        if storage.axis or storage.backing or not storage.chunk_rows or storage.shape != self.shape:
            return super().crops(rows, corners, shape)
        out = np.empty((len(rows), *shape), self.dtype)
        with self._dataset(rows) as dataset:
            sizes = dataset.chunks
            for cell, pieces in crops_by_chunk(rows, corners, shape, sizes).items():
                spans = (
                    slice(n * size, (n + 1) * size) for n, size in zip(cell, sizes, strict=True)
                )
                chunk = dataset[tuple(spans)]
                for place, within in pieces:
                    out[place] = chunk[within]
        return out

    def _band(self, dataset: h5py.Dataset, rows: Rows) -> Array:
        low, span = int(rows[0]), int(rows[-1] - rows[0]) + 1
        if span == len(rows):
            return self._rows(dataset, slice(low, low + span), span)
        is_small = span * self.row_bytes <= _BLOCK_BYTES // 16 and not self.dtype.hasobject
        if (is_small or len(rows) > _MOST_LISTED) and not self.storage.backing:
            return self._rows(dataset, slice(low, low + span), span)[rows - low]
        return self._rows(dataset, rows, len(rows))

    def _rows(self, dataset: h5py.Dataset, index: slice | Rows, count: int) -> Array:
        if axis := self.storage.axis:
            return np.ascontiguousarray(
                np.moveaxis(dataset[(slice(None),) * axis + (index,)], axis, 0)
            )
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
                    stack.enter_context(opened(each.file))
            root = stack.enter_context(opened(self.storage.file))
            if self.dtype.hasobject:
                # As `opened` does for our own handles, keep the user's from closing meanwhile.
                stack.enter_context(H5PY_LOCK)
            dataset = root[self.storage.path]
            # Before the lock is released, since the caller's name for it outlives the block.
            stack.callback(dataset.id.close)
            yield dataset


class GzipChunkColumn(H5pyColumn):
    """The same rows out of gzipped chunks, inflated outside h5py's lock so that threads scale."""

    def __init__(self, storage: DatasetStorage, chunks: tuple[int, ...], is_shuffled: bool) -> None:
        super().__init__(storage)
        self.chunks, self.is_shuffled = chunks, is_shuffled

    def _rows(self, dataset: h5py.Dataset, index: slice | Rows, count: int) -> Array:
        rows = np.arange(index.start, index.stop) if isinstance(index, slice) else index
        out, (height, *widths) = self.empty(count), self.chunks
        corners = list(itertools.product(*map(range, itertools.repeat(0), self.shape[1:], widths)))
        for band, at in group_by(rows // height):
            within = slice(None) if len(at) == height else rows[at] - band * height
            for corner in corners:
                chunk = self._chunk(dataset, (band * height, *corner))
                if chunk is None:
                    return super()._rows(dataset, index, count)
                spans = (slice(low, low + n) for low, n in zip(corner, widths, strict=True))
                place = out[(slice(at[0], at[-1] + 1), *spans)]
                place[...] = chunk[(within, *map(slice, place.shape[1:]))]
        return out

    def _chunk(self, dataset: h5py.Dataset, corner: tuple[int, ...]) -> Array | None:
        """A chunk's values, or `None` for an odd one, which HDF5 must read or refuse."""
        # In h5py 3.13, this read alone lets go of the GIL without taking the lock.
        with H5PY_LOCK:
            skipped_filters, packed = dataset.id.read_direct_chunk(corner)
        size, inflater = math.prod(self.chunks) * self.dtype.itemsize, zlib.decompressobj()
        try:
            raw = inflater.decompress(packed, size + 1)
        except zlib.error:
            return None
        if skipped_filters or len(raw) != size or not inflater.eof:
            return None
        if self.is_shuffled and self.dtype.itemsize > 1:
            raw = numcodecs.Shuffle(self.dtype.itemsize).decode(raw)
        return np.frombuffer(raw, self.dtype).reshape(self.chunks)


def h5py_column(storage: DatasetStorage, dataset: h5py.Dataset) -> H5pyColumn:
    """The reader for a dataset that cannot be read by offset."""
    properties = dataset.id.get_create_plist()
    filters = list(map(properties.get_filter, range(properties.get_nfilters())))
    for code, _, _, name in filters:
        # To leave the dataset out would make a cache's content depend on what is installed.
        if not h5py.h5z.filter_avail(code):
            raise SourceError(
                f"{storage.label} needs the HDF5 filter {code} ({name_text(name) or 'unnamed'}). "
                "Install hdf5plugin (the `hdf5-filters` extra), or put the filter on "
                "HDF5_PLUGIN_PATH, or leave the dataset out with keys=."
            )
    if storage.axis or not storage.may_list_chunks:
        return H5pyColumn(storage)
    codes, gzip = [each[0] for each in filters], [h5py.h5z.FILTER_DEFLATE]
    if codes in (gzip, [h5py.h5z.FILTER_SHUFFLE, *gzip]) and is_verbatim(dataset.id.get_type()):
        count = math.prod(-(-n // m) for n, m in zip(dataset.shape, dataset.chunks, strict=True))
        is_large = math.prod(dataset.chunks) * storage.dtype.itemsize >= _LEAST_INFLATED_BYTES
        if is_large and not storage.dtype.shape and dataset.id.get_num_chunks() == count:
            return GzipChunkColumn(storage, dataset.chunks, codes != gzip)
    return H5pyColumn(storage)
