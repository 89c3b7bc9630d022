"""Reading a whole table into memory, on several threads."""

from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import replace

import numpy as np

from lazyds.convert.blocks import computation_of
from lazyds.convert.columns import conform
from lazyds.model.arrays import MemoryColumn, PackedTextColumn, pack_text
from lazyds.model.column import SLAB_BYTES, TEXT, Array, Column
from lazyds.model.table import Ragged, Table


def load_table(
    table: Table,
    pool: Executor,
    hold: Callable[[Array], Column] = MemoryColumn,
    slab_bytes: int = SLAB_BYTES,
    advance: Callable[[int], object] = lambda size: None,
) -> Table:
    """The same table, each of whose columns is what `hold` makes of its values."""

    def load(name: str, column: Column) -> Column:
        values = _load(name, column, pool, slab_bytes, advance)
        if values.dtype == TEXT and values.ndim == 1:
            return PackedTextColumn(*map(hold, pack_text(values.tolist())))
        return hold(values) if values.dtype != TEXT else MemoryColumn(values)

    fields = {
        name: replace(each, column=load(name, each.column)) for name, each in table.fields.items()
    }
    ragged = {
        d: Ragged(load(d, r.start), load(d, r.count), r.origin) for d, r in table.ragged.items()
    }
    return Table(fields, ragged, table.attrs)


def _load(
    name: str, column: Column, pool: Executor, slab_bytes: int, advance: Callable[[int], object]
) -> Array:
    if column.uses_dask:
        # One computation, since slabs would each compute again the blocks that they share.
        values = computation_of(column).compute(scheduler="threads", pool=pool)
        advance(column.nbytes)
        return np.require(conform(values, name, column.dtype, column.shape), None, ["O", "W"])
    out = column.empty(len(column))
    unit = max(column.grain, column.block_rows or 1)
    step = max(1, slab_bytes // max(1, column.row_bytes) // unit) * unit

    def fill(start: int) -> int:
        slab = column.read(start, min(start + step, len(column)))
        out[start : start + step] = slab
        return slab.nbytes

    for size in pool.map(fill, range(0, len(column), step)):
        advance(size)
    return out
