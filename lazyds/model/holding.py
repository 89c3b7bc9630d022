"""Keeping windows in memory as the rows that they are cut from, which they share."""

import copy
import math
from collections.abc import Callable

import numpy as np

from lazyds.model.column import Array, Column, RowsView
from lazyds.model.crops import Shape
from lazyds.model.runs import Rows
from lazyds.model.views import JoinedView
from lazyds.model.windows import WindowView, windows_in

# A read that ends within a chunk has the next one fetch it again, so each takes this many.
_CHUNKS_AT_ONCE = 16


class _SparseColumn(Column):
    """A column of which only `rows`, in ascending order, may be read. `held` has their values."""

    def __init__(self, held: Column, rows: Rows, length: int) -> None:
        self.inputs, self.rows = [held], rows
        self.shape, self.dtype = (length, *held.shape[1:]), held.dtype

    def take(self, rows: Rows) -> Array:
        return self.inputs[0].take(np.searchsorted(self.rows, rows))

    def crops(self, rows: Rows, corners: Rows, shape: Shape) -> Array:
        return self.inputs[0].crops(np.searchsorted(self.rows, rows), corners, shape)


def has_windows(column: Column) -> bool:
    return next(windows_in(column), None) is not None


def holding(column: Column, load: Callable[[Column], Column], rows: Rows | None = None) -> Column:
    """A column that reads from what `load` holds: all its rows, or just some."""
    if not has_windows(column):
        return _loaded(column, load, rows)
    view = copy.copy(column)
    if isinstance(column, RowsView):
        view.inputs = (
            holding(column.column, load, column.rows if rows is None else column.rows[rows]),
        )
    elif isinstance(column, JoinedView):
        view.inputs = tuple(
            holding(each, load, None if rows is None else rows[(low <= rows) & (rows < high)] - low)
            for each, low, high in zip(
                column.inputs, column.bounds, column.bounds[1:], strict=False
            )
        )
    elif isinstance(column, WindowView):
        needed = None if rows is None else column.input_rows(rows)
        shared = len(column.column if needed is None else needed) * column.column.row_bytes
        if len(column if rows is None else rows) * column.row_bytes < shared:
            return _loaded(column, load, rows)
        view.inputs = (holding(column.column, load, needed),)
    else:
        return _loaded(column, load, rows)
    view.uses_dask, view.block_rows, view.grain = False, None, 1
    return view


def _loaded(column: Column, load: Callable[[Column], Column], rows: Rows | None) -> Column:
    if rows is None:
        return load(column)
    rows = np.unique(rows)
    if not len(rows):
        return column
    chosen = RowsView(column, rows)
    if not has_windows(column):
        chosen.grain = max(chosen.grain, chosen.block_rows or 1) * _CHUNKS_AT_ONCE
    return _SparseColumn(load(chosen), rows, len(column))


def held_bytes(column: Column, count: int) -> int:
    """About what `holding` takes for this many neighbouring rows."""
    own = count * column.row_bytes
    if not (count and has_windows(column)):
        return own
    if isinstance(column, RowsView):
        spread = (int(np.ptp(column.rows)) + 1) / len(column)
        return min(own, held_bytes(column.column, math.ceil(count * spread)))
    if isinstance(column, JoinedView):
        if count >= len(column):
            return sum(held_bytes(each, len(each)) for each in column.inputs)
        return max(held_bytes(each, count) for each in column.inputs)
    if not isinstance(column, WindowView):
        return own
    below, cut = column.column, column.cuts[0]
    if cut is None or not column.follows_samples:
        return min(own, below.nbytes)
    anchors = math.ceil(count / column.grid.inner[0])
    rows = min(anchors * len(cut.steps), (anchors - 1) * column.grid.axes[0].stride + cut.span)
    return min(own, held_bytes(below, min(rows, len(below))))
