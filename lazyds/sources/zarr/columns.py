"""An array of a store as a column, with any of its axes first."""

import itertools
from typing import Any

import numpy as np

from lazyds.model.column import TEXT, Allowance, Array, Column, RowsView, SliceView
from lazyds.model.crops import Shape, crops_by_chunk
from lazyds.model.runs import Rows, group_by
from lazyds.sources.dtypes import decode_strings
from lazyds.sources.zarr.chunks import Cell, ChunkedArray, EncodedChunk, KeptChunks


class ZarrColumn(Column):
    """An array with `axis` moved to the front. A read decodes each of its chunks once.

    Args:
        dtype: What the values become. Bytes become `TEXT` as UTF-8, and uint8 along a last axis.
        fields: The way to one field of a structured dtype.
        used: The chunks along `axis` that the view over it reads, if those are not all.
    """

    def __init__(
        self,
        array: ChunkedArray,
        axis: int,
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
        fields: tuple[str, ...] = (),
        used: range | Rows | None = None,
    ) -> None:
        self.array, self.axis, self.fields, self.used = array, axis, fields, used
        self.shape, self.dtype = shape, dtype
        if chunk_shape := array.format.chunk_shape:
            self.block_rows = self.grain = max(1, min(chunk_shape[axis], shape[0]))
        # Holding the states keeps them alive, so that reads here obey any key that is made later.
        self._keyed, self._kept = array.keyed, array.kept
        self.has_chunk_key = array.is_keyed

    def __reduce__(self) -> tuple[Any, ...]:
        numbers = self._file_numbers() if self._keyed.pages else np.empty(0, np.int64)
        codes = self._keyed.get(numbers)
        own = self.array, self.axis, self.shape, self.dtype, self.fields, self.used
        return type(self), own, (numbers[codes != 0], codes[codes != 0])

    def __setstate__(self, state: tuple[Rows, Array]) -> None:
        self._keyed.set(*state)

    def take(self, rows: Rows) -> Array:
        if not self.array.grid:
            return self.load()[rows]
        self.take_into(rows, out := self.empty(len(rows)))
        return out

    def take_into(self, rows: Rows, out: Array) -> None:
        if not self.array.grid:
            return super().take_into(rows, out)
        pieces: dict[int, tuple[Any, Any]] = {}
        for number, at in group_by(rows // self.grain):
            pieces[number] = _as_slice(at), _as_slice(rows[at] % self.grain)
        self._gather(out, pieces)

    def read(self, start: int, stop: int) -> Array:
        if not self.array.grid:
            return self.load()[start:stop]
        pieces: dict[int, tuple[Any, Any]] = {}
        for number in self._chunks_between(start, stop):
            edge = number * self.grain
            begin, end = max(start, edge), min(stop, edge + self.grain)
            pieces[number] = slice(begin - start, end - start), slice(begin - edge, end - edge)
        self._gather(out := self.empty(stop - start), pieces)
        return out

    def crops(self, rows: Rows, corners: Rows, shape: Shape) -> Array:
        form, axis = self.array.format, self.axis
        if len(form.shape) != len(self.shape):
            return super().crops(rows, corners, shape)
        out = np.empty((len(rows), *shape), self.dtype)
        order = [axis, *(n for n in range(len(form.shape)) if n != axis)]
        pieces = crops_by_chunk(rows, corners, shape, tuple(form.chunk_shape[n] for n in order))

        def use(cell: Cell, encoded: EncodedChunk | None) -> None:
            chunk = self._kept.values(cell, encoded).transpose(order) if encoded else None
            for place, within in pieces[tuple(cell[n] for n in order)]:
                out[place] = self._converted(form.fill if chunk is None else chunk[within])

        self.array.visit([(*c[1 : axis + 1], c[0], *c[axis + 1 :]) for c in pieces], use)
        return out

    def load(self) -> Array:
        if self.array.grid:
            return self.read(0, len(self))
        out = np.empty(self.shape, self.dtype)

        def use(cell: Cell, encoded: EncodedChunk | None) -> None:
            values = self.array.format.fill
            if encoded:
                values = self._kept.values(cell, encoded)
            out[...] = self._converted(values)

        self.array.visit([()], use)
        return out

    def part(self, start: int, stop: int) -> Column:
        return SliceView(self._using(self._chunks_between(start, stop)), start, stop)

    def pick(self, rows: Rows) -> Column:
        return RowsView(self._using(np.unique(rows // self.grain)), rows)

    def keeping(self, allowance: Allowance) -> Column:
        twin = self._using(self.used)
        twin._kept = KeptChunks(allowance)
        return twin

    def chunk_key(self) -> str:
        return self.array.digest(self._file_numbers())

    def _using(self, used: range | Rows | None) -> "ZarrColumn":
        used = used if self.array.grid else None
        twin = ZarrColumn(self.array, self.axis, self.shape, self.dtype, self.fields, used)
        twin._kept = self._kept
        return twin

    def _chunks_between(self, start: int, stop: int) -> range:
        return range(start // self.grain, -(-stop // self.grain)) if start < stop else range(0)

    def _file_numbers(self) -> Rows:
        used = None if self.used is None else np.asarray(self.used, np.int64)
        return self.array.file_numbers(self.axis, used)

    def _gather(self, out: Array, pieces: dict[int, tuple[Any, Any]]) -> None:
        """`pieces` has, for each chunk along the axis, where its rows go and which they are."""
        axis, form = self.axis, self.array.format
        others = [n for n in range(len(form.shape)) if n != axis]

        def use(cell: Cell, encoded: EncodedChunk | None) -> None:
            at, within = pieces[cell[axis]]
            place, kept = [], []
            for n in others:
                edge = cell[n] * form.chunk_shape[n]
                size = min(form.chunk_shape[n], form.shape[n] - edge)
                place.append(slice(edge, edge + size))
                kept.append(slice(size))
            values = form.fill
            if encoded:
                rows = min(self.grain, len(self) - cell[axis] * self.grain)
                if isinstance(within, slice) and within == slice(0, rows):
                    is_verbatim = isinstance(at, slice) and not (axis or self.fields)
                    room = out[at, *place] if is_verbatim else None
                    content, decode = encoded
                    if (chunk := decode(content, room)) is room:
                        return
                else:
                    chunk = self._kept.values(cell, encoded)
                values = chunk.transpose(axis, *others)[within, *kept]
            out[at, *place] = self._converted(values)

        along: list[Any] = [range(each) for each in self.array.grid]
        along[axis] = pieces
        self.array.visit(list(itertools.product(*along)), use)

    def _converted(self, values: Array) -> Array:
        for name in self.fields:
            values = values[name]
        if values.dtype.kind in "SV" and self.dtype == np.uint8:
            return np.array(values, order="C")[..., None].view(np.uint8)
        if values.dtype.kind in "SO" and self.dtype == TEXT:
            return decode_strings(values, self.array.label)
        if values.dtype.kind == "O":
            rows = (np.frombuffer(each, np.uint8) for each in values.flat)
            return np.fromiter(rows, object, values.size).reshape(values.shape)
        return values.astype(values.dtype.newbyteorder("=")) if values.dtype.kind == "U" else values


def _as_slice(rows: Rows) -> slice | Rows:
    """Consecutive rows as a slice, which NumPy copies once and not twice."""
    first, count = int(rows[0]), len(rows)
    is_run = count == 1 or (rows[-1] == first + count - 1 and (np.diff(rows) == 1).all())
    return slice(first, first + count) if is_run else rows
