"""Reading a whole table into memory, on several threads."""

import functools
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from dataclasses import replace
from itertools import chain
from typing import TypeAlias, TypeVar

import numpy as np
from dask import threaded
from dask.array.core import slices_from_chunks
from dask.base import optimize
from dask.task_spec import Task, TaskRef

from lazyds.convert.blocks import computation_of
from lazyds.convert.columns import conform
from lazyds.convert.graphs import block_keys
from lazyds.model.arrays import MemoryColumn, PackedTextColumn, pack_text
from lazyds.model.column import SLAB_BYTES, TEXT, Array, Column, RowsView
from lazyds.model.holding import holding
from lazyds.model.runs import Rows, offsets_of
from lazyds.model.table import Ragged, Table

# A long read keeps its own requests under way. More of them would mostly wait for the GIL.
_LONG_PARTS = 4

T = TypeVar("T")
_PackedText: TypeAlias = tuple[Array, Rows]


def _fresh(name: str, column: Column) -> Array:
    return column.empty(len(column))


def load_table(
    table: Table,
    pool: Executor,
    hold: Callable[[Array], Column] = MemoryColumn,
    slab_bytes: int = SLAB_BYTES,
    advance: Callable[[int], object] = lambda size: None,
    empty: Callable[[str, Column], Array] = _fresh,
    run: int = 1,
    room: int = 0,
) -> Table:
    """The same table, each of whose columns is what `hold` makes of its values.

    Of windows it is given the rows that they share. `empty` gives the room to read into.
    If the rows lie in storage in runs of `run`, a slab takes whole runs, which saves requests.
    With `room`, a column that can keep within that many bytes is read in a few long parts instead.
    """

    def load(name: str, column: Column) -> Column:
        return holding(column, functools.partial(load_whole, name))

    def load_whole(name: str, column: Column) -> Column:
        if column.dtype == TEXT and len(column.shape) == 1:
            return PackedTextColumn(*map(hold, _load_text(name, column, pool, slab_bytes, advance)))
        values = _load(name, column, pool, slab_bytes, advance, empty, run, room)
        return hold(values) if values.dtype != TEXT else MemoryColumn(values)

    fields = {
        name: replace(each, column=load(name, each.column)) for name, each in table.fields.items()
    }
    ragged = {
        d: Ragged(load(d, r.start), load(d, r.count), r.origin) for d, r in table.ragged.items()
    }
    return Table(fields, ragged, table.attrs)


def _load(
    name: str,
    column: Column,
    pool: Executor,
    slab_bytes: int,
    advance: Callable[[int], object],
    empty: Callable[[str, Column], Array],
    run: int,
    room: int,
) -> Array:
    out = empty(name, column)
    if column.uses_dask:
        _for_each_block(name, column, pool, lambda block, place: out.__setitem__(place, block))
        advance(column.nbytes)
        return out
    step = _step(column, slab_bytes, run)
    if room and isinstance(column, RowsView):
        bounded = column.column.bounded(room // _LONG_PARTS)
        if bounded is not None:
            column = RowsView(bounded, column.rows)
            step = max(1, -(-len(column) // (_LONG_PARTS * run))) * run

    def fill(start: int) -> int:
        slab = out[start : start + step]
        if isinstance(column, RowsView):
            column.column.take_into(column.rows[start : start + step], slab)
        else:
            slab[...] = column.read(start, start + len(slab))
        return len(slab) * column.row_bytes

    for size in pool.map(fill, range(0, len(column), step)):
        advance(size)
    return out


def _load_text(
    name: str, column: Column, pool: Executor, slab_bytes: int, advance: Callable[[int], object]
) -> _PackedText:
    """Text is packed a slab at a time, since each step from array to bytes makes a copy."""
    if column.uses_dask:
        slabs = _computed_slabs(name, column, pool, slab_bytes)
    else:
        slabs = _packed_slabs(column, slab_bytes, pool.map)
    utf8, counts = bytearray(), [np.empty(0, np.int64)]
    for packed, offsets in slabs:
        utf8 += packed.data
        counts.append(np.diff(offsets))
        advance(len(counts[-1]) * column.row_bytes)
    return np.frombuffer(utf8, np.uint8), offsets_of(np.concatenate(counts))


def _packed_slabs(
    column: Column, slab_bytes: int, map_slabs: Callable[..., Iterator[_PackedText]]
) -> Iterator[_PackedText]:
    # Each slab is held three or four times over while it is packed.
    step = _step(column, slab_bytes // 4 if column.has_long_text else slab_bytes)

    def pack(start: int) -> _PackedText:
        return pack_text(column.read(start, min(start + step, len(column))).tolist())

    return map_slabs(pack, range(0, len(column), step))


def _computed_slabs(
    name: str, column: Column, pool: Executor, slab_bytes: int
) -> Iterator[_PackedText]:
    def pack(block: Array, place: tuple[slice, ...]) -> list[_PackedText]:
        return list(_packed_slabs(MemoryColumn(block), slab_bytes, map))

    slabs = deque(chain.from_iterable(_for_each_block(name, column, pool, pack)))
    while slabs:
        yield slabs.popleft()


def _for_each_block(
    name: str, column: Column, pool: Executor, use: Callable[[Array, tuple[slice, ...]], T]
) -> list[T]:
    """What `use` makes of each block of a computed column and its place, in order.

    It is one computation, since slabs would each compute again the blocks that they share. Each
    block is used as it comes, since joining them first would hold the values twice.
    """

    def checked(place: tuple[slice, ...], block: Array) -> T:
        shape = tuple(each.stop - each.start for each in place)
        return use(conform(block, name, column.dtype, shape), place)

    (array,) = optimize(computation_of(column))
    uses = {}
    for key, place in zip(block_keys(array), slices_from_chunks(array.chunks), strict=True):
        own = ("lazyds-use", *key[1:])
        uses[own] = Task(own, functools.partial(checked, place), TaskRef(key))
    return list(threaded.get(dict(array.dask) | uses, list(uses), pool=pool))


def _step(column: Column, slab_bytes: int, run: int = 1) -> int:
    rows = slab_bytes // max(1, column.row_bytes)
    # What a source would have read at once was set before its strings were seen.
    unit = max(column.grain, 1 if column.has_long_text else column.block_rows or 1)
    if run <= rows and not run % unit:
        unit = run
    return max(1, rows // unit) * unit
