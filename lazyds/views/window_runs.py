"""Where the runs of a dimension end: at another value, a gap in time, or a row left out."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from lazyds.convert.blocks import columns_under
from lazyds.convert.columns import DaskColumn
from lazyds.errors import DatasetError, warn
from lazyds.model.arrays import MemoryColumn
from lazyds.model.column import Array, Column, RowsView
from lazyds.model.runs import Rows
from lazyds.model.table import RECORD, SAMPLE, Field, Table
from lazyds.model.views import JoinedView

_GAP = 1.5


@dataclass(frozen=True)
class Runs:
    """The runs along one dimension.

    Attributes:
        edges: Where each starts, and then the dimension's size.
        constant: The variables that were told to have one value in each.
        causes: What ends them, in words.
    """

    edges: Rows
    constant: tuple[str, ...] = ()
    causes: tuple[str, ...] = ()


def markers_of(table: Table, by: Any, dims: list[str]) -> dict[str, dict[str | None, Field]]:
    """For each dimension that `by` lies along, its variables by name. An array has no name."""
    if by is None:
        return {}
    is_names = isinstance(by, list | tuple) and 0 < len(by) != len(table)
    if not (isinstance(by, str) or (is_names and all(isinstance(each, str) for each in by))):
        values = np.asarray(by)
        named = [dim for dim in getattr(by, "dims", ())[:1] if dim in dims]
        fitting = (d for d in named or dims if values.shape in _shapes(table.sizes[d]))
        if (dim := next(fitting, None)) is None:
            raise DatasetError(
                f"by is an array of shape {values.shape}, but takes one value for each place "
                f"along one of { {dim: table.sizes[dim] for dim in dims} }."
            )
        return {dim: {None: Field((dim,), MemoryColumn(values))}}
    usable = {
        name: each
        for name, each in table.fields.items()
        if each.dims[:1] and each.dims[0] in dims and set(each.column.shape[1:]) <= {1}
    }
    markers: dict[str, dict[str | None, Field]] = {}
    for name in [by] if isinstance(by, str) else by:
        if name not in usable:
            raise DatasetError(
                f"by names {name!r}, but the dataset has no such variable with one value for each "
                f"place along one of {dims}. Choose from {list(usable)}, or give an array."
            )
        markers.setdefault(usable[name].dims[0], {})[name] = usable[name]
    return markers


def _shapes(size: int) -> tuple[tuple[int, ...], ...]:
    return (size,), (size, 1)


def find_runs(table: Table, dim: str, told: dict[str | None, Field] | None) -> Runs:
    """The runs along a dimension, by some of `markers_of`, or else by the default ones."""
    markers = _default_markers(table, dim) if told is None else told
    ends, causes = [np.array([0, table.sizes[dim]])], []
    for name, each in markers.items():
        ends.append(_gaps(each.column.load()) if _is_time(each) else _changes(each.column))
        what = "by" if name is None else repr(name)
        if len(ends[-1]):
            causes.append(f"a gap in {what}" if _is_time(each) else f"a change of {what}")
    # Two datasets can each have a record of one name, and those are two episodes.
    if RECORD in markers and (parts := _joined_parts(markers[RECORD].column)) is not None:
        ends.append(np.flatnonzero(np.diff(parts)) + 1)
    # An array is taken at its word.
    if dim == SAMPLE and None not in markers:
        known = np.concatenate(ends)
        ends += [_jumps(rows, known, told is None) for rows in _selections(table)]
        if len(np.setdiff1d(np.concatenate(ends), known)):
            causes.append("rows that select or split left out or moved")
    constant = (name for name, each in markers.items() if name is not None and not _is_time(each))
    return Runs(np.unique(np.concatenate(ends)), tuple(constant), tuple(causes))


def _default_markers(table: Table, dim: str) -> dict[str | None, Field]:
    along = {name: each for name, each in table.fields.items() if each.dims == (dim,)}
    times = [name for name, each in along.items() if each.is_coord and _is_time(each)]
    if len(times) > 1:
        warn(
            f"{times} are all times along {dim!r}, so windows follows none, and may cross gaps in "
            "time. Name one in by=."
        )
    names = [RECORD] * (RECORD in along) + (times if len(times) == 1 else [])
    return {name: along[name] for name in names}


def _is_time(field: Field) -> bool:
    kind = field.column.dtype.kind
    return kind in "mM" or (kind in "iuf" and " since " in str(field.attrs.get("units")))


def _changes(column: Column) -> Rows:
    # Slabs would each compute again the blocks that they share.
    slabs = [(0, column.load())] if column.uses_dask and len(column) else column.slabs()
    found, last = [np.empty(0, np.int64)], None
    for start, slab in slabs:
        slab = slab.reshape(-1)
        if last is not None and last != slab[0]:
            found.append(np.array([start]))
        found.append(np.flatnonzero(slab[1:] != slab[:-1]) + start + 1)
        last = slab[-1]
    return np.concatenate(found)


def _gaps(times: Array) -> Rows:
    times = times.reshape(-1)
    # A missing time, NaT or NaN, is neither before nor after its neighbours.
    forward = times[1:] > times[:-1]
    steps = (times[1:][forward] - times[:-1][forward]).astype(np.float64)
    if len(steps):
        forward[forward] = steps <= _GAP * np.median(steps)
    return np.flatnonzero(~forward) + 1


def _joined_parts(column: Column) -> Rows | None:
    """For each row, which of the datasets that `concat` joined it is from."""
    if isinstance(column, RowsView):
        below = _joined_parts(column.column)
        return None if below is None else below[column.rows]
    if isinstance(column, JoinedView):
        return np.repeat(np.arange(len(column.inputs)), [len(each) for each in column.inputs])
    return None


def _selections(table: Table) -> Iterable[Rows]:
    """Which stored rows the samples are, as each variable tells it that was made by choosing."""
    columns = [each.column for each in table.fields.values() if each.dims[:1] == (SAMPLE,)]
    columns += [each.count for each in table.ragged.values()]
    for edited in [each for each in columns if isinstance(each, DaskColumn)]:
        columns += [each for each in columns_under(edited.array) if len(each) == len(table)]
    found: list[Rows] = []
    for column in columns:
        rows = _chosen_rows(column)
        if rows is not None and not any(np.array_equal(rows, each) for each in found):
            found.append(rows)
    return found


def _chosen_rows(column: Column) -> Rows | None:
    if isinstance(column, RowsView):
        below = _chosen_rows(column.column)
        return column.rows if below is None else below[column.rows]
    if not isinstance(column, JoinedView):
        return None
    parts = [_chosen_rows(each) for each in column.inputs]
    if all(each is None for each in parts):
        return None
    joined, shift = [], 0
    for each, rows in zip(column.inputs, parts, strict=True):
        # A selection does not go on from another part, nor another from it.
        margin = 0 if rows is None else len(column)
        shift += margin
        joined.append(shift + (np.arange(len(each)) if rows is None else rows))
        shift += margin + (len(each.column) if isinstance(each, RowsView) else len(each))
    return np.concatenate(joined)


def _jumps(rows: Rows, known: Rows, is_default: bool) -> Rows:
    """Where chosen rows stop following each other. Every n-th row is a sequence too."""
    steps = np.diff(rows)
    inside = np.delete(steps, known[(known > 0) & (known < len(rows))] - 1)
    # Rows that were sorted into the runs that `by` names are in the order that was meant.
    if not len(inside) or (not is_default and (steps <= 0).any()):
        return np.empty(0, np.int64)
    values, counts = np.unique(inside, return_counts=True)
    usual = values[counts.argmax()] if 2 * counts.max() > len(inside) else 1
    return np.flatnonzero(steps != (usual or 1)) + 1
