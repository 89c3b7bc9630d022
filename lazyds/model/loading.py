"""Reading a whole table into memory, on several threads."""

import os
from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import replace

import numpy as np

from lazyds.model.arrays import Memory, PackedText, pack_text
from lazyds.model.column import SLAB_BYTES, TEXT, Array, Column
from lazyds.model.computed import Computed, conform
from lazyds.model.table import Ragged, Table


def load_table(
    table: Table,
    pool: Executor,
    hold: Callable[[Array], Column] = Memory,
    slab_bytes: int = SLAB_BYTES,
    advance: Callable[[int], object] = lambda size: None,
) -> Table:
    """The same table, each of whose columns is what `hold` makes of its values."""

    def load(column: Column) -> Column:
        values = _load(column, pool, slab_bytes, advance)
        if values.dtype == TEXT and values.ndim == 1:
            return PackedText(*map(hold, pack_text(values.tolist())))
        return hold(values) if values.dtype != TEXT else Memory(values)

    fields = {name: replace(each, column=load(each.column)) for name, each in table.fields.items()}
    ragged = {d: Ragged(load(r.start), load(r.count), r.origin) for d, r in table.ragged.items()}
    return Table(fields, ragged, table.attrs)


def usable_cores() -> int:
    """The cores that this process may run on, which a cluster's scheduler often limits."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _load(
    column: Column, pool: Executor, slab_bytes: int, advance: Callable[[int], object]
) -> Array:
    if isinstance(column, Computed):
        # One computation, since slabs would each compute again the blocks that they share.
        values = column.array.compute(scheduler="threads", pool=pool)
        advance(column.nbytes)
        return np.require(
            conform(values, column.name, column.dtype, column.shape), None, ["O", "W"]
        )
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
