"""Reading rows by byte offset, which takes neither an HDF5 handle nor h5py's global lock."""

import contextlib
import math
from typing import Any

import h5py
import numpy as np

from lazyds.errors import CacheError
from lazyds.fetch.workspace import Workspace
from lazyds.model.arrays import MemoryColumn
from lazyds.model.column import SLAB_BYTES, Array, Column, RunColumn
from lazyds.model.crops import Shape, crop_array
from lazyds.model.runs import Rows, cut_runs, merge_runs, offsets_of
from lazyds.model.views import JoinedView
from lazyds.sources.hdf5.arrays.variables import DatasetStorage
from lazyds.storage.ranges import RangeReader

# One read costs about as much as copying this many bytes.
_READ_BYTES = 8192
# Every task carries the offsets of this many chunks. More are saved as an index.
_MOST_CARRIED = 256


class ExtentColumn(RunColumn):
    """Bytes that lie in a file in pieces of one size, at `offsets`."""

    def __init__(self, file: RangeReader, offsets: Column, piece: int, length: int) -> None:
        self.inputs, self.file, self.piece = [offsets], file, int(piece)
        self.shape, self.dtype = (length,), np.dtype(np.uint8)

    def runs(self, starts: Rows, counts: Rows) -> Array:
        pieces, within, lengths = cut_runs(self.piece, *merge_runs(starts, counts))
        places, sizes = merge_runs(self.inputs[0].take(pieces) + within, lengths)
        out = self.empty(int(counts.sum()))
        view, edges = out.data, offsets_of(sizes).tolist()
        spans = zip(places.tolist(), edges, edges[1:], strict=False)
        self.file.read_into((place, view[begin:end]) for place, begin, end in spans)
        return out


class OffsetColumn(RunColumn):
    """The rows that a column of bytes holds end to end, in the file's own dtype."""

    def __init__(self, data: Column, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        self.inputs, self.shape, self.dtype = [data], (*shape, *dtype.shape), dtype.base

    def take(self, rows: Rows) -> Array:
        if len(rows) > 1:
            low, high = int(rows.min()), int(rows.max()) + 1
            if (high - low) * self.row_bytes <= min(len(rows) * _READ_BYTES, SLAB_BYTES):
                return self.read(low, high).take(rows - low, axis=0)
        return super().take(rows)

    def runs(self, starts: Rows, counts: Rows) -> Array:
        data = self.inputs[0].runs(starts * self.row_bytes, counts * self.row_bytes)
        return data.view(self.dtype).reshape(-1, *self.shape[1:])

    def crops(self, rows: Rows, corners: Rows, shape: Shape) -> Array:
        # One read for each box: the band of its row that it lies in.
        out, line = np.empty((len(rows), *shape), self.dtype), self.row_bytes // self.shape[1]
        starts, size = rows * self.row_bytes + corners[:, 0] * line, shape[0] * line
        within = corners * (np.arange(len(shape)) > 0)
        for first in range(0, len(rows), step := max(1, SLAB_BYTES // size)):
            at = slice(first, first + step)
            data = self.inputs[0].runs(starts[at], np.full(len(starts[at]), size))
            bands = data.view(self.dtype).reshape(-1, shape[0], *self.shape[2:])
            out[at] = crop_array(bands, np.arange(len(bands)), within[at], shape)
        return out


def offset_column(
    workspace: Workspace, storage: DatasetStorage, dataset: h5py.Dataset, dtype: np.dtype[Any]
) -> OffsetColumn | None:
    """The stored bytes as rows of `dtype`, if every row is there, whole and unfiltered."""
    shape, file = storage.shape or (1,), storage.file
    row_bytes = math.prod(shape[1:]) * dtype.itemsize
    length = shape[0] * row_bytes
    if not length or storage.is_filtered or dataset.is_virtual or storage.axis:
        return None
    if storage.segments:
        return OffsetColumn(JoinedView([_whole(*each) for each in storage.segments]), shape, dtype)
    if not storage.chunk_rows:
        offset = dataset.id.get_offset()
        if offset is None or dataset.id.get_storage_size() != length:
            return None
        return OffsetColumn(_whole(file, offset, length), shape, dtype)
    # HDF5 versions disagree on whether a chunk's address counts the user block.
    if dataset.chunks[1:] != shape[1:] or dataset.file.userblock_size:
        return None
    piece, count = storage.chunk_rows * row_bytes, math.ceil(shape[0] / storage.chunk_rows)
    if dataset.id.get_storage_size() != count * piece:
        return None
    offsets = _chunk_offsets(workspace, storage, dataset, count)
    if offsets is None or offsets.load().min() < 0:
        return None
    return OffsetColumn(ExtentColumn(file, offsets, piece, length), shape, dtype)


def _whole(file: RangeReader, offset: int, size: int) -> ExtentColumn:
    return ExtentColumn(file, MemoryColumn(np.array([offset], np.int64)), size, size)


def _chunk_offsets(
    workspace: Workspace, storage: DatasetStorage, dataset: h5py.Dataset, count: int
) -> Column | None:
    def find() -> Rows:
        offsets, rows = np.full(count, -1, np.int64), storage.chunk_rows

        def note(chunk: Any) -> None:
            if (index := chunk.chunk_offset[0] // rows) < count:
                offsets[index] = chunk.byte_offset

        dataset.id.chunk_iter(note)
        return offsets

    if count <= _MOST_CARRIED:
        return MemoryColumn(find())
    # Where the index cannot be saved, h5py still reads the rows.
    with contextlib.suppress(CacheError):
        return storage.index(workspace, "chunks", lambda: {"offsets": find()}).column("offsets")
    return None
