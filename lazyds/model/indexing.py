"""Columns behind xarray's own lazy indexing, for datasets without dask."""

from typing import Any

import numpy as np
import xarray as xr
from xarray.backends import BackendArray
from xarray.core import indexing

from lazyds.model.column import Array, Column
from lazyds.model.dataset import assemble
from lazyds.model.table import Table


def to_undasked(table: Table) -> xr.Dataset:
    """A dataset that reads just the rows that are indexed, when their values are asked for."""
    return assemble(table, lambda each: indexing.LazilyIndexedArray(ColumnArray(each.column)))


class ColumnArray(BackendArray):
    """A column as xarray's guide to writing a backend wants it."""

    def __init__(self, column: Column) -> None:
        self.lazyds_identity = column
        self.shape, self.dtype = column.shape, column.dtype

    def __getitem__(self, key: indexing.ExplicitIndexer) -> Any:
        support = indexing.IndexingSupport.OUTER_1VECTOR
        return indexing.explicit_indexing_adapter(key, self.shape, support, self._read)

    def _read(self, key: tuple[Any, ...]) -> Array:
        column = self.lazyds_identity
        if not key:
            return column.load()
        if isinstance(key[0], slice):
            rows = range(len(column))[key[0]]
            if rows.step == 1 and rows:
                values = column.read(rows.start, rows.stop)
            else:
                values = column.take(np.arange(rows.start, rows.stop, rows.step))
        else:
            values = column.take(np.asarray(key[0], np.int64).reshape(-1) % max(1, len(column)))
        # One axis at a time, last first: NumPy would move an axis indexed beside an integer.
        for axis in reversed(range(1, len(key))):
            values = values[(*[slice(None)] * axis, key[axis], ...)]
        return values[0, ...] if isinstance(key[0], int | np.integer) else values
