"""`select`: a view of chosen samples."""

from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr

from lazyds.digests import digest_arrays
from lazyds.errors import DatasetError
from lazyds.model.arrays import Memory
from lazyds.model.blocks import folded
from lazyds.model.column import Selected
from lazyds.model.dataset import from_dataset, to_dataset
from lazyds.model.runs import Rows, offsets_of
from lazyds.model.table import SAMPLE, Ragged, Table, make_origin
from lazyds.model.views import Spliced


def select(ds: xr.Dataset, rows: Any) -> xr.Dataset:
    """A view of some samples, which copies nothing and keeps the fast read path.

    Unlike `ds.isel`, it also narrows ragged values to those of the chosen samples.

    Args:
        ds: Any dataset with a `sample` dimension.
        rows: Positions, in any order and with repeats; a slice; or a boolean mask, which may be
            lazy, such as `ds.label == 3`.
    """
    table = from_dataset(ds)
    return to_dataset(select_rows(table, as_rows(rows, len(table))))


def as_rows(rows: Any, length: int) -> Rows:
    """Any way of choosing rows as an array of positions of our own, all in range."""
    if isinstance(rows, slice):
        return np.arange(*rows.indices(length))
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


class RowError(DatasetError, IndexError):
    """A position is past the end of a dataset."""


def select_rows(table: Table, rows: Rows) -> Table:
    """The table of some samples."""
    fields = {
        name: replace(each, column=folded(Selected(each.column, rows)))
        if each.dims[:1] == (SAMPLE,)
        else each
        for name, each in table.fields.items()
    }
    ragged = {
        dim: Ragged(Selected(each.start, rows), Selected(each.count, rows), each.origin)
        for dim, each in table.ragged.items()
    }
    return narrowed(Table(fields, ragged, table.attrs))


def narrowed(table: Table) -> Table:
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
        ragged[dim] = Ragged(Memory(new_starts), each.count, origin)
        for name, field in table.fields.items():
            if table.ragged_dim(name) == dim:
                fields[name] = replace(field, column=folded(Spliced(field.column, *runs)))
    return Table(fields, ragged, table.attrs)


def _distinct_runs(starts: Rows, counts: Rows) -> tuple[Rows, Rows]:
    """The first sample to have each distinct run, and for each sample which of those it shares."""
    order = np.lexsort((counts, starts))
    new = np.ones(len(order), bool)
    new[1:] = (np.diff(starts[order]) != 0) | (np.diff(counts[order]) != 0)
    leader = np.empty_like(order)
    leader[order] = order[new][np.cumsum(new) - 1]
    return np.unique(leader, return_inverse=True)
