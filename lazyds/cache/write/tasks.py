"""The dask tasks of a build. Each shard has exactly one, whatever the input's blocks are."""

import itertools
import math
import uuid
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from dask.delayed import Delayed
from dask.task_spec import List, Task, TaskRef

from lazyds.cache.format.layout import ShardLayout
from lazyds.cache.format.shards import DamageError, ShardInfo, audit_shard, write_shard
from lazyds.cache.read.ranges import RangeReadColumn
from lazyds.convert.blocks import computation_of
from lazyds.convert.columns import conform
from lazyds.convert.graphs import Graph, merged
from lazyds.digests import digest_arrays
from lazyds.model.arrays import MemoryColumn
from lazyds.model.column import Array, Column
from lazyds.model.runs import cut_runs, offsets_of
from lazyds.model.views import JoinedView
from lazyds.storage.store import Store


class BuildGraph:
    """Tasks over some columns, run on whatever scheduler is active.

    Tasks return only digests and verdicts, so no sample data passes through a cluster's client.
    """

    def __init__(self, columns: Mapping[str, Column]) -> None:
        self.columns = columns
        self.arrays = {n: computation_of(c) for n, c in columns.items() if c.uses_dask}
        self.graph, self.names = merged(self.arrays)

    def write(
        self, store: Store, layouts: Mapping[str, ShardLayout], wanted: Iterable[tuple[str, int]]
    ) -> list[ShardInfo]:
        """Write the shards named by variable and number."""
        return self._run("write-shard", (self._write(store, n, layouts[n], s) for n, s in wanted))

    def stage(self, store: Store, name: str) -> Column:
        """Store each block of a variable whose length is unknown, and give the column they make."""
        folders = [store.child(str(n)) for n in range(self.arrays[name].numblocks[0])]
        tasks = ((_stage, folder, self._block(name, n)) for n, folder in enumerate(folders))
        return JoinedView(self._run("stage-block", tasks))

    def agrees(self, stored: Mapping[str, Column]) -> bool:
        """Whether a few blocks of each computed variable, computed again, equal the stored ones."""
        tasks = []
        for name, array in self.arrays.items():
            blocks = array.numblocks[0] if array.ndim else 1
            tasks.append((_agrees, stored[name], False, self._block(name, 0)))
            if blocks >= 8:
                tasks.append((_agrees, stored[name], True, self._block(name, blocks - 1)))
        return all(self._run("check-block", tasks))

    def _write(self, store: Store, name: str, layout: ShardLayout, shard: int) -> tuple[Any, ...]:
        column, (start, stop) = self.columns[name], layout.span(shard)
        if name not in self.arrays:
            part = column.part(start, stop) if layout.shape else column
            return _write, store.child(name), layout, shard, part
        if not layout.shape:
            return _write_blocks, store.child(name), layout, shard, List(self._block(name, 0)), 0
        bounds = offsets_of(np.array(self.arrays[name].chunks[0]))
        numbers, within, _ = cut_runs(bounds, np.array([start]), np.array([stop - start]))
        blocks = List(*(self._block(name, number) for number in numbers.tolist()))
        return _write_blocks, store.child(name), layout, shard, blocks, int(within[0])

    def _block(self, name: str, number: int) -> Task:
        """A nested task that gives one block of whole rows, checked."""
        array, key = self.arrays[name], self.names[name]
        index = (
            [(number, *rest) for rest in np.ndindex(array.numblocks[1:])] if array.ndim else [()]
        )
        pieces = List(*(TaskRef((key, *each)) for each in index))
        chunks = ((array.chunks[0][number],), *array.chunks[1:]) if array.ndim else ()
        return Task(None, _assemble, pieces, name, self.columns[name].dtype, chunks)

    def _run(self, label: str, calls: Iterable[tuple[Any, ...]]) -> list[Any]:
        return run(label, calls, self.graph)


def run(label: str, calls: Iterable[tuple[Any, ...]], graph: Graph | None = None) -> list[Any]:
    """The results of some `(function, *arguments)`, which may refer to the keys of `graph`."""
    name = f"{label}-{uuid.uuid4().hex}"
    tasks = {(name, n): Task((name, n), *call) for n, call in enumerate(calls)}
    if not tasks:
        return []
    last = Task(f"gather-{name}", list, List(*map(TaskRef, tasks)))
    return list(Delayed(last.key, {**(graph or {}), **tasks, last.key: last}).compute())


def audit(store: Store, layout: ShardLayout, shard: int, info: ShardInfo | None) -> ShardInfo | str:
    """A shard's info if it is sound, else what is wrong with it."""
    try:
        return audit_shard(store, layout, shard, info)
    except DamageError as error:
        return str(error)


def _write(store: Store, layout: ShardLayout, shard: int, part: Column) -> ShardInfo:
    return write_shard(store, layout, shard, part.for_storage())


def _write_blocks(
    store: Store, layout: ShardLayout, shard: int, blocks: list[Array], skip: int
) -> ShardInfo:
    start, stop = layout.span(shard)
    columns = [MemoryColumn(block) for block in blocks]
    rows = JoinedView(columns).part(skip, skip + stop - start) if layout.shape else columns[0]
    return write_shard(store, layout, shard, rows)


def _assemble(
    pieces: list[Any], name: str, dtype: np.dtype[Any], chunks: tuple[tuple[Any, ...], ...]
) -> Array:
    if chunks and math.isnan(chunks[0][0]):
        chunks = ((len(pieces[0]),), *chunks[1:])
    shapes = itertools.product(*chunks)
    arrays = [conform(p, name, dtype, shape) for p, shape in zip(pieces, shapes, strict=True)]
    if len(arrays) == 1:
        return arrays[0]
    whole = np.empty([sum(sizes) for sizes in chunks], dtype)
    edges = (itertools.accumulate(sizes, initial=0) for sizes in chunks)
    slices = ([slice(*pair) for pair in itertools.pairwise(each)] for each in edges)
    for where, array in zip(itertools.product(*slices), arrays, strict=True):
        whole[where] = array
    return whole


def _stage(store: Store, block: Array) -> Column:
    layout = ShardLayout.plan(block.shape, block.dtype, None, shard_bytes=1 << 60)
    shards = range(layout.shards)
    return RangeReadColumn(
        store, layout, {s: write_shard(store, layout, s, MemoryColumn(block)) for s in shards}
    )


def _agrees(stored: Column, at_end: bool, block: Array) -> bool:
    if not stored.shape:
        return digest_arrays([stored.load()]) == digest_arrays([block])
    if len(block) > len(stored):
        return False
    start = len(stored) - len(block) if at_end else 0
    return digest_arrays([stored.read(start, start + len(block))]) == digest_arrays([block])
