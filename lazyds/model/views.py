"""Columns that rearrange other columns, and copy nothing until they are read."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from lazyds.digests import digest_arrays
from lazyds.model.arrays import MemoryColumn
from lazyds.model.column import Array, Column, ColumnView, RowsView, RunColumn
from lazyds.model.crops import Shape
from lazyds.model.provenance import ChunksRoot, Joined, Provenance, Root, joined
from lazyds.model.runs import Rows, cut_runs, expand_runs, group_by, merge_runs, offsets_of
from lazyds.threads import cached_property


class RootedView(ColumnView):
    """A variable of a source or a cache, which knows whose it is."""

    def __init__(self, column: Column, root: Root, name: str) -> None:
        super().__init__([column])
        self.root, self.name = root, name

    def take(self, rows: Rows) -> Array:
        return self.column.take(rows)

    def take_into(self, rows: Rows, out: Array) -> None:
        self.column.take_into(rows, out)

    def read(self, start: int, stop: int) -> Array:
        return self.column.read(start, stop)

    def runs(self, starts: Rows, counts: Rows) -> Array:
        return self.column.runs(starts, counts)

    def crops(self, rows: Rows, corners: Rows, shape: Shape) -> Array:
        return self.column.crops(rows, corners, shape)

    def load(self) -> Array:
        return self.column.load()

    def apply(self, *arrays: Any) -> Any:
        return arrays[0]

    def part(self, start: int, stop: int) -> Column:
        return self.column.part(start, stop)

    def pick(self, rows: Rows) -> Column:
        return self.column.pick(rows)

    @cached_property
    def provenance(self) -> Provenance:
        own = [ChunksRoot(self.column)] if list(self.chunk_keyed()) else []
        return (self.root, self.name, *own)


class RunsView(ColumnView, RunColumn):
    """Chosen runs of a column, end to end."""

    def __init__(self, column: Column, starts: Rows, counts: Rows) -> None:
        if isinstance(column, RunsView):
            (starts, counts), column = column.locate(starts, counts), column.column
        starts, counts = merge_runs(starts, counts)
        self.starts: Rows = starts
        self.bounds = offsets_of(counts)
        super().__init__([column], int(self.bounds[-1]))

    def locate(self, starts: Rows, counts: Rows) -> tuple[Rows, Rows]:
        """The same runs, as rows of the underlying column."""
        segments, within, lengths = cut_runs(self.bounds, starts, counts)
        return self.starts[segments] + within, lengths

    def runs(self, starts: Rows, counts: Rows) -> Array:
        return self.column.runs(*self.locate(starts, counts))

    def apply(self, *arrays: Any) -> Any:
        return arrays[0][expand_runs(self.starts, np.diff(self.bounds))]

    def part(self, start: int, stop: int) -> Column:
        located = self.locate(np.array([start]), np.array([stop - start]))
        return RunsView(_bare(self.column), *located)

    @cached_property
    def provenance(self) -> Provenance:
        return ("runs", self.column.provenance, digest_arrays([self.starts, self.bounds]))


class ElementwiseView(ColumnView):
    """What a picklable function, which treats each value by itself, makes of a column."""

    def __init__(self, column: Column, function: Callable[[Array], Array], dtype: Any) -> None:
        super().__init__([column])
        self.function, self.dtype = function, np.dtype(dtype)

    def take(self, rows: Rows) -> Array:
        return self.function(self.column.take(rows))

    def read(self, start: int, stop: int) -> Array:
        return self.function(self.column.read(start, stop))

    def runs(self, starts: Rows, counts: Rows) -> Array:
        return self.function(self.column.runs(starts, counts))

    def crops(self, rows: Rows, corners: Rows, shape: Shape) -> Array:
        return self.function(self.column.crops(rows, corners, shape))

    def load(self) -> Array:
        return super().load() if self.shape else np.asarray(self.function(self.column.load()))

    def apply(self, *arrays: Any) -> Any:
        return arrays[0].map_blocks(self.function, dtype=self.dtype)

    def part(self, start: int, stop: int) -> Column:
        return ElementwiseView(self.column.part(start, stop), self.function, self.dtype)

    def pick(self, rows: Rows) -> Column:
        return ElementwiseView(self.column.pick(rows), self.function, self.dtype)


class JoinedView(ColumnView):
    """Columns of one dtype and row shape, one after another."""

    def __init__(self, columns: Sequence[Column]) -> None:
        self.bounds = offsets_of(np.array([len(column) for column in columns]))
        super().__init__(columns, int(self.bounds[-1]))

    def take(self, rows: Rows) -> Array:
        out = self.empty(len(rows))
        for index, at in group_by(np.searchsorted(self.bounds, rows, "right") - 1):
            out[at] = self.inputs[index].take(rows[at] - self.bounds[index])
        return out

    def crops(self, rows: Rows, corners: Rows, shape: Shape) -> Array:
        out = np.empty((len(rows), *shape), self.dtype)
        for index, at in group_by(np.searchsorted(self.bounds, rows, "right") - 1):
            out[at] = self.inputs[index].crops(rows[at] - self.bounds[index], corners[at], shape)
        return out

    def read(self, start: int, stop: int) -> Array:
        pieces = [column.read(begin, end) for column, begin, end in self._cut(start, stop)]
        return pieces[0] if len(pieces) == 1 else np.concatenate([self.empty(0), *pieces])

    def runs(self, starts: Rows, counts: Rows) -> Array:
        segments, within, lengths = cut_runs(self.bounds, starts, counts)
        offsets = offsets_of(lengths)
        out = self.empty(int(offsets[-1]))
        for index, at in group_by(segments):
            values = self.inputs[index].runs(within[at], lengths[at])
            _scatter(out, *merge_runs(offsets[at], lengths[at]), values)
        return out

    def part(self, start: int, stop: int) -> Column:
        parts = [column.part(begin, end) for column, begin, end in self._cut(start, stop)]
        return JoinedView(parts or [self.inputs[0].part(0, 0)])

    def pick(self, rows: Rows) -> Column:
        groups = list(group_by(np.searchsorted(self.bounds, rows, "right") - 1))
        if not groups:
            return self.part(0, 0)
        parts = [self.inputs[index].pick(rows[at] - self.bounds[index]) for index, at in groups]
        return RowsView(JoinedView(parts), np.argsort(np.concatenate([at for _, at in groups])))

    def _cut(self, start: int, stop: int) -> list[tuple[Column, int, int]]:
        cuts = cut_runs(self.bounds, np.array([start]), np.array([stop - start]))
        pieces = zip(*(each.tolist() for each in cuts), strict=True)
        return [(self.inputs[index], begin, begin + count) for index, begin, count in pieces]

    def apply(self, *arrays: Any) -> Any:
        return np.concatenate(arrays)

    @cached_property
    def provenance(self) -> Provenance:
        return ("joined", *(column.provenance for column in self.inputs))


def join_flat(columns: Sequence[Column]) -> JoinedView:
    """A join that takes over the parts of those it has made, so that a loop of joins stays flat."""
    view = JoinedView(columns)
    inputs: list[Column] = []
    ends = [view.bounds[:1]]
    for column, start in zip(columns, view.bounds, strict=False):
        if isinstance(column, JoinedView) and isinstance(column.provenance, Joined):
            inputs += column.inputs
            ends.append(column.bounds[1:] + start)
        else:
            inputs.append(column)
            ends.append(np.array([len(column)]) + start)
    view.inputs, view.bounds = tuple(inputs), np.concatenate(ends)
    view.provenance = joined([column.provenance for column in columns])
    return view


class JoinedStartsColumn(MemoryColumn):
    """The starts of joined ragged dimensions, each moved past the values that come before it.

    They are put together when first read, so that a loop of joins does not copy them each time.
    """

    shifts: Rows

    def __init__(self, columns: Sequence[Column], shifts: Rows) -> None:
        inputs: list[Column] = []
        moved = []
        for column, shift in zip(columns, shifts, strict=True):
            if isinstance(column, JoinedStartsColumn):
                inputs += column.inputs
                moved.append(column.shifts + shift)
            else:
                inputs.append(column)
                moved.append(np.array([shift]))
        self.inputs, self.shifts = tuple(inputs), np.concatenate(moved)
        self.shape, self.dtype = (sum(map(len, columns)),), np.dtype(np.int64)

    @cached_property
    def array(self) -> Array:  # type: ignore[override]
        pairs = zip(self.inputs, self.shifts, strict=True)
        return np.concatenate([column.load() + shift for column, shift in pairs])

    def __reduce__(self) -> tuple[Any, ...]:
        return MemoryColumn, (self.array,)


def _bare(column: Column) -> Column:
    """A column without its root, which a task has no use for."""
    return column.column if isinstance(column, RootedView) else column


def _scatter(out: Array, starts: Rows, counts: Rows, values: Array) -> None:
    if len(values) < 256 * len(starts):
        out[expand_runs(starts, counts)] = values
        return
    edges = offsets_of(counts).tolist()
    for start, begin, end in zip(starts.tolist(), edges, edges[1:], strict=False):
        out[start : start + end - begin] = values[begin:end]
