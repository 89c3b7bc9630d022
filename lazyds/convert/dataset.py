"""Tables as xarray datasets, and back."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr
from xarray.backends import BackendArray
from xarray.core import indexing

from lazyds.convert.alignment import check_aligned
from lazyds.convert.blocks import Chunks, block_lengths, column_of, cut_rows, later_cuts, to_dask
from lazyds.convert.columns import DaskColumn, XarrayColumn
from lazyds.errors import DatasetError
from lazyds.model.arrays import ConstantColumn, MemoryColumn
from lazyds.model.column import Array, Column
from lazyds.model.table import SAMPLE, Field, Ragged, Table, make_origin, origin_fits, ragged_names

# Marks ragged values, so that they are still known as such once their coordinates are lost.
ORIGIN_ATTR = "ragged_origin"
# xarray loads a coordinate that has its dimension's name.
INDEX_BYTES_LIMIT = 4 << 30
_KEEP_COORDS = (
    "Keep a variable along 'sample' beside it, or choose variables with keys=. To add it to a "
    "dataset, use ds.merge(other): `assign` leaves them behind."
)


def all_fields(table: Table) -> dict[str, Field]:
    """The variables that xarray and Zarr see: the table's, and those of its ragged dimensions."""
    fields = {}
    for name, each in table.fields.items():
        dim = table.ragged_dim(name)
        marks = {ORIGIN_ATTR: table.ragged[dim].origin} if dim else {}
        fields[name] = Field(each.dims, each.column, {**each.attrs, **marks}, each.is_coord)
    for dim, ragged in table.ragged.items():
        columns = ragged.start, ragged.count, ConstantColumn(ragged.origin, len(ragged.start))
        for name, column in zip(ragged_names(dim), columns, strict=True):
            fields[name] = Field((SAMPLE,), column, is_coord=True)
    return fields


def assemble(table: Table, data: Callable[[Field], Any]) -> xr.Dataset:
    """A dataset whose variables hold what `data` makes of each field."""
    variables: dict[bool, dict[str, xr.Variable]] = {False: {}, True: {}}
    for name, each in all_fields(table).items():
        if each.dims == (name,) and each.column.nbytes > INDEX_BYTES_LIMIT:
            raise DatasetError(
                f"The coordinate {name!r} has {each.column.shape[0]:,} values, which xarray would "
                f"load as an index, and the limit is {INDEX_BYTES_LIMIT >> 30} GiB. If that size "
                "is wrong, its file is damaged. If it is right, give the variable another name."
            )
        variables[each.is_coord][name] = xr.Variable(each.dims, data(each), each.attrs)
    ds = xr.Dataset(variables[False], variables[True], table.attrs)
    ds.set_close(table.release)
    return ds


def to_dataset(table: Table, chunks: Chunks = "auto") -> xr.Dataset:
    """A dask-backed dataset that reads nothing until asked."""
    lengths = block_lengths(table, chunks)

    def data(each: Field) -> Any:
        if isinstance(each.column, DaskColumn):
            return each.column.array
        if each.is_coord and each.dims and table.fields.get(each.dims[0]) is each:
            return each.column.load()
        array = to_dask(each.column, lengths[each.dims[0]] if each.dims else ())
        return cut_rows(array, each.column, later_cuts(each.dims, chunks))

    return assemble(table, data)


def from_dataset(ds: xr.Dataset) -> Table:
    """The table behind any dataset. One whose ragged variables xarray has broken is refused."""
    if not isinstance(ds, xr.Dataset):
        raise TypeError(
            f"Expected an xarray.Dataset, got {type(ds).__name__}. Open a source or a path with "
            "lazyds.open, and turn a DataArray into a dataset with .to_dataset()."
        )
    _check_names("variables", ds.variables)
    _check_names("dimensions", ds.sizes)
    fields = {}
    for name, variable in ds.variables.items():
        if SAMPLE in variable.dims[1:]:
            variable = variable.transpose(SAMPLE, ...)
        dims, attrs = tuple(map(str, variable.dims)), dict(variable.attrs)
        fields[str(name)] = Field(dims, _column(variable, str(name)), attrs, name in ds.coords)
    return from_fields(fields, dict(ds.attrs))


def _check_names(kind: str, names: Iterable[Hashable]) -> None:
    seen: dict[str, Hashable] = {}
    for name in names:
        if (other := seen.setdefault(str(name), name)) is not name:
            raise DatasetError(
                f"The {kind} {other!r} and {name!r} have one name as text, which is how lazyds "
                "knows them. Rename one with ds.rename."
            )


def _column(variable: xr.Variable, name: str) -> Column:
    if variable.chunks is not None and isinstance(array := variable.data, da.Array):
        direct = column_of(array)
        return DaskColumn(array, name) if direct is None else direct
    return XarrayColumn(variable.to_base_variable(), name)


def from_fields(fields: dict[str, Field], attrs: dict[str, Any]) -> Table:
    """The inverse of `all_fields`."""
    fields, ragged = dict(fields), {}
    dims = {dim for each in fields.values() for dim in each.dims}
    stems = {name.rpartition("_")[0] for name in fields}
    for dim in sorted(stem for stem in stems if set(ragged_names(stem)) <= set(fields)):
        coords = [fields[name] for name in ragged_names(dim)]
        if dim not in dims and not all(each.is_coord for each in coords):
            continue
        for name in ragged_names(dim):
            del fields[name]
        if dim in dims:
            ragged[dim] = _ragged(dim, coords, {n: f for n, f in fields.items() if dim in f.dims})
            check_aligned(dim, coords[0].column, coords[1].column, fields)
    for name, each in fields.items():
        if ORIGIN_ATTR in each.attrs:
            # With none of its dimensions ragged, it has lost its coordinates or been reduced.
            if each.dims and each.dims[0] not in ragged and _is_orphan(each, ragged):
                raise DatasetError(
                    f"The ragged variable {name!r} has lost the start, count and origin "
                    f"coordinates of its dimension {each.dims[0]!r}, which say whose values are "
                    f"whose. {_KEEP_COORDS}"
                )
            plain = {key: value for key, value in each.attrs.items() if key != ORIGIN_ATTR}
            fields[name] = Field(each.dims, each.column, plain, each.is_coord)
    return Table(fields, ragged, attrs)


def _is_orphan(each: Field, ragged: dict[str, Ragged]) -> bool:
    origin = each.attrs[ORIGIN_ATTR]
    return any(origin_fits(origin, size) for size in each.column.shape)


def _ragged(dim: str, coords: list[Field], values: dict[str, Field]) -> Ragged:
    for name, each in values.items():
        if each.dims[0] != dim or SAMPLE in each.dims:
            raise DatasetError(
                f"The ragged variable {name!r} has dimensions {each.dims}, but {dim!r} must come "
                "first and without 'sample'. `where` and `xr.concat` broadcast ragged values: "
                "filter with lazyds.select, and join with lazyds.concat."
            )
    if not coords[0].dims:
        raise DatasetError(
            "The dataset has lost its 'sample' dimension. Keep it with lazyds.select(ds, [i]), or "
            "get one sample's values with lazyds.sample(ds, i)."
        )
    if not all(each.is_coord and each.dims == (SAMPLE,) for each in coords):
        raise DatasetError(
            f"{list(ragged_names(dim))} must be coordinates along 'sample' alone, since arithmetic "
            "changes data variables. Restore them with ds.set_coords, and choose samples with "
            "lazyds.select."
        )
    start, count, origin = (each.column for each in coords)
    length = len(next(iter(values.values())).column)
    origins = (
        {origin.value} if isinstance(origin, ConstantColumn) else set(np.unique(origin.load()))
    )
    origins.update(each.attrs[ORIGIN_ATTR] for each in values.values() if ORIGIN_ATTR in each.attrs)
    if len(origins) > 1:
        raise DatasetError(
            f"The samples and the values of {list(values)} come from different datasets: "
            "`xr.concat` and `assign` do not shift the starts of ragged variables. Join with "
            "lazyds.concat."
        )
    found = int(origins.pop()) if origins else make_origin(dim, length)
    if not origin_fits(found, length):
        raise DatasetError(
            f"The ragged dimension {dim!r} was cut or joined, so the starts of {list(values)} "
            "no longer point at their values. Choose samples with lazyds.select, and join with "
            "lazyds.concat."
        )
    if isinstance(start, DaskColumn | XarrayColumn) or isinstance(count, DaskColumn | XarrayColumn):
        start, count = _checked(dim, start, count, length)
    return Ragged(start, count, found)


def _checked(dim: str, start: Column, count: Column, length: int) -> tuple[Column, Column]:
    """Starts and counts that xarray has handled, loaded: every read needs them."""
    starts, counts = start.load(), count.load()
    if not (
        starts.dtype.kind == counts.dtype.kind == "i"
        and ((starts >= 0) & (counts >= 0) & (starts + counts <= length)).all()
    ):
        raise DatasetError(
            f"The starts and counts of {dim!r} are not whole numbers within its {length} values. "
            "Leave them as they are, and choose samples with lazyds.select."
        )
    return MemoryColumn(starts.astype(np.int64)), MemoryColumn(counts.astype(np.int64))


def item_table(ds: xr.Dataset, keys: Sequence[str] | None) -> Table:
    """The variables of a dataset that its items are to have: `keys`, or all that they can."""
    table = from_dataset(ds)
    len(table)
    names = table.item_names() if keys is None else [keys] if isinstance(keys, str) else keys
    if not names:
        raise DatasetError(f"Items need at least one variable. Choose from {table.item_names()}.")
    return table.only(names)


def to_indexed_dataset(table: Table) -> xr.Dataset:
    """A dataset that reads just the rows that are indexed, when their values are asked for."""
    return assemble(table, lambda each: indexing.LazilyIndexedArray(ColumnArray(each.column)))


class ColumnArray(BackendArray):
    """A column as xarray's guide to writing a backend wants it."""

    def __init__(self, column: Column) -> None:
        self.lazyds_identity = column
        self.shape, self.dtype = column.shape, column.dtype

    def __getitem__(self, key: indexing.ExplicitIndexer) -> Any:
        support = indexing.IndexingSupport.OUTER_1VECTOR
        key = type(key)(tuple(map(_forwards_if_empty, key.tuple, self.shape)))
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


def _forwards_if_empty(index: Any, size: int) -> Any:
    """xarray looks for the last item of a reversed slice, and fails on an empty one.

    Some of its versions turn `::-1` into a stop of -1. That must fail, and not pass for empty.
    """
    empty = isinstance(index, slice) and index.stop != -1 and not range(size)[index]
    return slice(0) if empty else index
