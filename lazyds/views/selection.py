"""Tables of chosen samples."""

from array import array as packed_array
from dataclasses import replace
from typing import Any

import numpy as np

from lazyds.convert.blocks import fold_into_graph
from lazyds.digests import digest_arrays
from lazyds.errors import DatasetError
from lazyds.model.arrays import MemoryColumn
from lazyds.model.column import Array, RowsView
from lazyds.model.runs import Rows, offsets_of
from lazyds.model.table import SAMPLE, Ragged, Table, make_origin
from lazyds.model.views import RunsView


def as_rows(rows: Any, length: int) -> Rows:
    """Any way of choosing rows as an array of positions of our own, all in range."""
    if isinstance(rows, slice):
        return np.arange(*rows.indices(length))
    if (positions := _listed_positions(rows, length)) is not None:
        return positions
    array = np.atleast_1d(np.asarray(rows))
    if array.dtype == bool and array.shape == (length,):
        return np.flatnonzero(array)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise DatasetError(
            f"Cannot choose among {length} samples with {array.dtype} values of shape "
            f"{array.shape}. Give integers, a slice, or a boolean for each sample."
        )
    if array.size and not (-length <= array.min() and array.max() < length):
        bad = array.max() if array.max() >= length else array.min()
        raise RowError(f"There is no sample {bad}: the dataset has {length}.")
    array = array.astype(np.int64)
    return np.where(array < 0, array + length, array)


def _listed_positions(rows: Any, length: int) -> Rows | None:
    """A list such as a sampler gives, several times as fast as NumPy. None for anything else."""
    if type(rows) is not list or not rows or type(rows[0]) is not int:
        return None
    try:
        # Without a sign, a negative number is refused as a fraction is.
        unsigned = np.frombuffer(packed_array("Q", rows), np.uint64)
    except (OverflowError, TypeError):
        return None
    return unsigned.view(np.int64) if unsigned[unsigned.argmax()] < length else None


class RowError(DatasetError, IndexError):
    """A position is past the end of a dataset."""


def select_rows(table: Table, rows: Rows) -> Table:
    """The table of some samples."""
    fields = {
        name: replace(each, column=fold_into_graph(RowsView(each.column, rows)))
        if each.dims[:1] == (SAMPLE,)
        else each
        for name, each in table.fields.items()
    }
    ragged = {
        dim: Ragged(RowsView(each.start, rows), RowsView(each.count, rows), each.origin)
        for dim, each in table.ragged.items()
    }
    return narrow_ragged(Table(fields, ragged, table.attrs))


def narrow_ragged(table: Table) -> Table:
    """The same samples, with only the ragged values that they use, in the order of their use."""
    fields, ragged = dict(table.fields), dict(table.ragged)
    for dim, each in table.ragged.items():
        starts, counts = each.start.load(), each.count.load()
        first, owner = _distinct_runs(starts, counts)
        offsets = offsets_of(counts[first])
        new_starts = offsets[owner]
        used = counts > 0
        if offsets[-1] == table.sizes[dim] and np.array_equal(new_starts[used], starts[used]):
            continue
        runs = starts[first], counts[first]
        origin = make_origin([each.origin, digest_arrays(runs)], int(offsets[-1]))
        ragged[dim] = Ragged(MemoryColumn(new_starts), each.count, origin)
        for name, field in table.fields.items():
            if table.ragged_dim(name) == dim:
                fields[name] = replace(field, column=fold_into_graph(RunsView(field.column, *runs)))
    return Table(fields, ragged, table.attrs)


def _distinct_runs(starts: Rows, counts: Rows) -> tuple[Rows, Rows]:
    """The first sample to have each distinct run, and for each sample which of those it shares."""
    order = np.lexsort((counts, starts))
    new = np.ones(len(order), bool)
    new[1:] = (np.diff(starts[order]) != 0) | (np.diff(counts[order]) != 0)
    leader = np.empty_like(order)
    leader[order] = order[new][np.cumsum(new) - 1]
    return np.unique(leader, return_inverse=True)


def values_of(table: Table, what: Any) -> Array:
    """One value for each sample: a variable's, or the given ones."""
    if isinstance(what, str):
        field = table.only([what]).fields[what]
        values = field.column.load() if field.dims[0] == SAMPLE else np.empty((0, 0))
    else:
        values = np.asarray(what)
    # In windows, a variable that has one value in each run has it at every step.
    is_stepped = isinstance(what, str) and values.ndim == 2 and field.dims[-1].endswith("step")
    if is_stepped:
        marks = table.fields.get(f"{what}_valid")
        valid = marks.column.load() if marks else np.ones(values.shape, bool)
        first = values[np.arange(len(values)), valid.argmax(1), None]
        values = first if ((values == first) | ~valid).all() else values
    if values.shape not in ((len(table),), (len(table), 1)):
        name = repr(what) if isinstance(what, str) else f"An array of shape {values.shape}"
        raise DatasetError(
            f"{name} cannot group {len(table)} samples: it takes one value for each."
        )
    return values.reshape(-1)


def codes_of(table: Table, what: Any) -> Rows:
    """A number for each sample, equal where a variable's values, or the given values, are equal."""
    values = values_of(table, what)
    # Records are runs of equal names, and sorting millions of names is slow.
    starts = np.ones(len(values), bool)
    starts[1:] = values[1:] != values[:-1]
    codes: Rows = np.unique(values[starts], return_inverse=True)[1][np.cumsum(starts) - 1]
    return codes
