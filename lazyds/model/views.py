"""Columns that rearrange other columns, and copy nothing until they are read."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from lazyds.digests import digest_arrays
from lazyds.model.arrays import MemoryColumn
from lazyds.model.column import Allowance, Array, Column, ColumnView, RowsView, RunColumn
from lazyds.model.crops import Shape
from lazyds.model.provenance import ChunksRoot, JoinedProvenance, Provenance, Root, join_provenance
from lazyds.model.runs import Rows, cut_runs, expand_runs, group_by, merge_runs, offsets_of
from lazyds.threads import cached_property

# A list of rows is faster to read through than runs are, but takes 8 bytes for each.
_MOST_LISTED_ROWS = 1 << 22


class RootedView(ColumnView):
    """A variable of a source or a cache, which knows whose it is."""

    def __init__(self, column: Column, root: Root, name: str) -> None:
        super().__init__([column])
        self.root, self.name = root, name

    def take(self, rows: Rows) -> Array:
        return self.column.take(rows)

    def bounded(self, room: int) -> Column | None:
        return self.column.bounded(room)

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

    @cached_property
    def _joint(self) -> Column | None:
        return _joint_reader(self.inputs) if len(self.inputs) > 1 else None

    def __getstate__(self) -> dict[str, Any]:
        # A copy may be given other inputs.
        return {name: value for name, value in vars(self).items() if name != "_joint"}

    def release(self) -> None:
        super().release()
        if (joint := vars(self).get("_joint")) is not None:
            joint.release()

    def keeping(self, allowance: Allowance) -> Column:
        view = super().keeping(allowance)
        if self._joint is not None:
            vars(view)["_joint"] = self._joint.keeping(allowance)
        return view

    def take(self, rows: Rows) -> Array:
        if self._joint is not None:
            return self._joint.take(rows)
        out = self.empty(len(rows))
        for index, at in group_by(np.searchsorted(self.bounds, rows, "right") - 1):
            out[at] = self.inputs[index].take(rows[at] - self.bounds[index])
        return out

    def crops(self, rows: Rows, corners: Rows, shape: Shape) -> Array:
        if self._joint is not None:
            return self._joint.crops(rows, corners, shape)
        out = np.empty((len(rows), *shape), self.dtype)
        for index, at in group_by(np.searchsorted(self.bounds, rows, "right") - 1):
            out[at] = self.inputs[index].crops(rows[at] - self.bounds[index], corners[at], shape)
        return out

    def read(self, start: int, stop: int) -> Array:
        pieces = [column.read(begin, end) for column, begin, end in self._cut(start, stop)]
        return pieces[0] if len(pieces) == 1 else np.concatenate([self.empty(0), *pieces])

    def runs(self, starts: Rows, counts: Rows) -> Array:
        if self._joint is not None:
            return self._joint.runs(starts, counts)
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
        if self._joint is not None:
            return self._joint.pick(rows)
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


def _joint_reader(columns: Sequence[Column]) -> Column | None:
    """One reader for all the stored columns below a join, if their class has one.

    A read of each costs some microseconds, which for a batch of small rows is most of the work.
    """
    columns = [_bare(each) for each in columns]
    if any(isinstance(each, JoinedView) for each in columns):
        nested = (each.inputs if isinstance(each, JoinedView) else [each] for each in columns)
        return _joint_reader([each for inputs in nested for each in inputs])
    below = [_bare(c.column) if isinstance(c, RowsView | RunsView) else c for c in columns]
    # Parts of one dataset share its maps.
    distinct = list({id(each): each for each in below}.values())
    if distinct == columns:
        return columns[0].joint_reader(columns)
    if (joint := _joint_reader(distinct)) is None:
        return None
    firsts = offsets_of(np.array([len(each) for each in distinct]))
    first_of = dict(zip(map(id, distinct), firsts.tolist(), strict=False))
    shifts = [first_of[id(each)] for each in below]
    runs = [_runs_of(each) for each in columns]
    starts = np.concatenate([own + at for (own, _), at in zip(runs, shifts, strict=True)])
    counts = np.concatenate([own for _, own in runs])
    has_runs = any(isinstance(each, RunsView) for each in columns)
    if has_runs or counts.sum() - len(counts) > _MOST_LISTED_ROWS:
        return RunsView(joint, starts, counts)
    return RowsView(joint, expand_runs(starts, counts))


def _runs_of(column: Column) -> tuple[Rows, Rows]:
    """The runs that a view of chosen rows takes. Any other column is one run."""
    if isinstance(column, RowsView):
        return column.rows, np.ones(len(column), np.int64)
    if isinstance(column, RunsView):
        return column.starts, np.diff(column.bounds)
    return np.zeros(1, np.int64), np.array([len(column)])


def join_flat(columns: Sequence[Column]) -> JoinedView:
    """A join that takes over the parts of those it has made, so that a loop of joins stays flat."""
    view = JoinedView(columns)
    inputs: list[Column] = []
    ends = [view.bounds[:1]]
    for column, start in zip(columns, view.bounds, strict=False):
        if isinstance(column, JoinedView) and isinstance(column.provenance, JoinedProvenance):
            inputs += column.inputs
            ends.append(column.bounds[1:] + start)
        else:
            inputs.append(column)
            ends.append(np.array([len(column)]) + start)
    view.inputs, view.bounds = tuple(inputs), np.concatenate(ends)
    view.provenance = join_provenance([column.provenance for column in columns])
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
