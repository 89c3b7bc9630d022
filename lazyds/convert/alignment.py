"""Telling when xarray has moved a dataset's samples, but not their ragged values, or the reverse.

`roll` moves data variables and leaves coordinates. `update` and `assign_coords` replace coordinates
and leave variables. To move one label on purpose gives the same graph, so only what nobody means is
refused: samples with other samples' names, or all of a source's variables parted from its values.
"""

import math
from collections.abc import Mapping

import dask
import numpy as np
from dask.task_spec import DataNode
from dask.utils import key_split

from lazyds.convert.blocks import columns_under, read_block
from lazyds.convert.columns import DaskColumn
from lazyds.convert.graphs import block_keys, needed
from lazyds.errors import DatasetError
from lazyds.model.column import Column
from lazyds.model.provenance import Provenance, Root, same_rows
from lazyds.model.runs import Rows
from lazyds.model.table import RECORD, SAMPLE, Field

# The variables by which sources say which sample a row is.
IDENTIFIERS = ("name", RECORD)
# The steps of dask's that only move rows.
_MOVES = {"lazyds", "getitem", "concatenate", "rechunk-merge"}


def check_aligned(dim: str, start: Column, count: Column, fields: Mapping[str, Field]) -> None:
    """Refuse a ragged dimension whose starts and counts are other samples' than the variables."""
    columns = {n: f.column for n, f in fields.items() if f.dims[:1] == (SAMPLE,) and not f.is_coord}
    if not any(isinstance(each, DaskColumn) for each in (count, *columns.values())):
        return
    if (counted := _unmoved(count)) is None or _unmoved(start) is None:
        return
    witnesses = {
        name: column
        for name, column in columns.items()
        if (base := _unmoved(column)) is not None
        and _variable_of(base.provenance) == name
        and same_rows(base.provenance, counted.provenance)
        and (base is column or math.prod(column.shape[1:]) == 1)
    }
    if not witnesses:
        return
    ours = _rows(count)
    parted = [n for n in IDENTIFIERS if n in witnesses and (_rows(witnesses[n]) != ours).any()]
    if not parted and _all_parted(list(witnesses.values()), ours, count):
        parted = list(witnesses)
    if parted:
        raise DatasetError(
            f"The ragged values along {dim!r} belong to other samples than {parted}: `roll`, "
            "`update` and `assign_coords` move variables apart from the coordinates that say whose "
            "values are whose. Reorder samples with lazyds.select, and set a variable with "
            "ds.assign. To pair them like this on purpose, assign the variables' .values."
        )


def _all_parted(witnesses: list[Column], ours: Rows, count: Column) -> bool:
    """Whether several variables were all rolled, or all stayed while the coordinates moved."""
    if len(witnesses) < 2 or np.array_equal(theirs := _rows(witnesses[0]), ours):
        return False
    stayed = isinstance(count, DaskColumn) and not any(isinstance(w, DaskColumn) for w in witnesses)
    rolled = np.array_equal(np.roll(ours, -int(np.argmax(ours == theirs[0]))), theirs)
    return stayed or (rolled and all(np.array_equal(_rows(w), theirs) for w in witnesses[1:]))


def _unmoved(column: Column) -> Column | None:
    """The column of lazyds's that this one is, or whose rows it merely moves."""
    if not isinstance(column, DaskColumn):
        return column
    under, layers = columns_under(column.array), getattr(column.array.dask, "layers", ())
    if len(under) != 1 or not all(key_split(name) in _MOVES for name in layers):
        return None
    known = not math.isnan(column.shape[0])
    return under[0] if known and under[0].shape[1:] == column.shape[1:] else None


def _variable_of(provenance: Provenance) -> object:
    """What its source or its cache calls the variable that a column's first part is from."""
    while isinstance(provenance, tuple) and not isinstance(provenance[0], Root):
        provenance = provenance[1]
    return provenance[1] if isinstance(provenance, tuple) else None


def _rows(column: Column) -> Rows:
    """Which rows of `_unmoved(column)` it has. Its graph is run on their numbers, not on data."""
    if not isinstance(column, DaskColumn):
        return np.arange(len(column))
    graph = needed(dict(column.array.dask), block_keys(column.array))
    for key, node in graph.items():
        if getattr(node, "func", None) is read_block:
            (block,) = node.args
            numbers = np.arange(block.start, block.start + len(block.part))
            graph[key] = DataNode(key, numbers.reshape(block.part.shape))
    blocks = dask.get(graph, block_keys(column.array))  # type: ignore[attr-defined]
    return np.concatenate([np.ravel(block) for block in blocks])
