"""Windows that share data: how they can be split, and what storing them would cost."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from lazyds.convert.blocks import columns_under
from lazyds.convert.columns import DaskColumn
from lazyds.errors import DatasetError, warn
from lazyds.model.column import Column
from lazyds.model.runs import Rows
from lazyds.model.table import RECORD, SAMPLE, Table
from lazyds.model.views import RunsView
from lazyds.model.windows import WindowView, windows_in
from lazyds.progress import format_bytes
from lazyds.views.selection import codes_of

# Attrs, since a cache keeps nothing else. `concat` drops those that differ: never the first.
_IS_WINDOWS, _APART_BY = "is_windows", "windows_apart_by"
_MOST_GROWTH = 1.5


def overlap_attrs(
    source: Table, overlapping: Sequence[str], constant: Sequence[str]
) -> dict[str, Any]:
    """The attrs of a table's windows.

    Args:
        overlapping: The dimensions along which they overlap.
        constant: The variables that have one value in each run along `sample`.
    """
    before, names = _apart_by(source), list(constant)
    if SAMPLE not in overlapping and not constant and RECORD in source.fields:
        # Within one row there is one record. Windows across records have several, and are refused.
        names = [RECORD]
    if before is not None:
        names = [name for name in before if name in names]
    apart_by = names if overlapping or before is not None else [SAMPLE]
    return {_IS_WINDOWS: 1, _APART_BY: apart_by[0] if apart_by else ""}


def _apart_by(table: Table) -> list[str] | None:
    """A variable whose unequal values share no data, if any has. `None` if no samples do."""
    has_views = any(any(True for _ in _windows_under(column)) for _, column in table.columns())
    if not (_IS_WINDOWS in table.attrs or has_views):
        return None
    name = table.attrs.get(_APART_BY)
    return None if name == SAMPLE else [name] if name in table.item_names() else []


def _windows_under(column: Column) -> Iterator[WindowView]:
    for each in columns_under(column.array) if isinstance(column, DaskColumn) else [column]:
        yield from windows_in(each)


def groups_of_windows(table: Table, by: Any) -> tuple[Any, Rows] | None:
    """What to `split` overlapping windows by, and each one's group. `None` for other samples."""
    if (names := _apart_by(table)) is None:
        return None
    problem = "No variable tells their runs apart"
    if names:
        runs = codes_of(table, names[0])
        is_alone = isinstance(by, str) and by == SAMPLE
        groups = runs if by is None else np.arange(len(runs)) if is_alone else codes_of(table, by)
        of_run = np.zeros(runs.max(initial=-1) + 1, np.int64)
        of_run[runs] = groups
        if len(of_run) == 1:
            problem = f"They all have one {names[0]!r}"
        elif (of_run[runs] == groups).all():
            return names[0] if by is None else by, groups
        else:
            problem = f"by= would part windows of one {names[0]!r}, which its default keeps whole"
    raise DatasetError(
        f"These samples are windows that overlap, so the parts of a split would share data. "
        f"{problem}. Split first, and take lazyds.windows of each part."
    )


def warn_of_growth(table: Table) -> None:
    """Say so if storing a table's windows takes much more room than what they are windows of."""
    stored = read = 0
    for each in table.fields.values():
        column = each.column
        inputs = [view.column for view in _windows_under(column)]
        if _IS_WINDOWS in table.attrs and isinstance(column, RunsView):
            inputs = [column.column]
        if inputs and not each.is_coord and not np.isnan(column.shape[0]):
            stored += column.nbytes
            read += sum({id(one): one.nbytes for one in inputs}.values())
    if stored > _MOST_GROWTH * read:
        warn(
            f"These windows take {format_bytes(stored)} in a cache, {stored / read:,.1f} times the "
            "data that they are windows of. Materialize that data, and take lazyds.windows of its "
            "cache, which reads as fast."
        )
