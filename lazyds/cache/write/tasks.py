"""The dask tasks of a build. Each shard has exactly one, whatever the input's blocks are."""

import itertools
import math
import random
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from dask.task_spec import List, Task, TaskRef

from lazyds.cache.format.layout import ShardLayout
from lazyds.cache.format.metadata import STAGING
from lazyds.cache.format.shards import DamageError, ShardInfo, audit_shard, write_shard
from lazyds.cache.read.ranges import RangeReadColumn
from lazyds.cache.write.scheduling import confirm_workers, run, shipped_imports
from lazyds.cache.write.spilling import spilled
from lazyds.convert.blocks import computation_of
from lazyds.convert.columns import conform
from lazyds.convert.graphs import AnnotatedGraph, merged
from lazyds.convert.setups import keep_together
from lazyds.digests import digest_arrays
from lazyds.model.arrays import MemoryColumn
from lazyds.model.column import Array, Column
from lazyds.model.runs import cut_runs, offsets_of
from lazyds.model.views import JoinedView
from lazyds.storage.store import Store

# Results smaller than this are shuffled in memory.
_SPILLED_BYTES = 64 << 20
_CHECKED_BLOCKS = 3


class BuildGraph:
    """Tasks over some columns, run on whatever scheduler is active.

    Tasks return only digests and verdicts, so no sample data passes through a cluster's client.
    """

    def __init__(self, columns: Mapping[str, Column]) -> None:
        self.columns = columns
        self.arrays = {n: computation_of(c) for n, c in columns.items() if c.uses_dask}
        keep_together(self.arrays.values())
        self.graph, self.names = merged(self.arrays)

    def write(
        self, store: Store, layouts: Mapping[str, ShardLayout], wanted: Iterable[tuple[str, int]]
    ) -> list[ShardInfo]:
        """Write the shards named by variable and number."""
        is_large = sum(self.columns[name].nbytes for name in self.arrays) > _SPILLED_BYTES
        graph = spilled(self.graph, store.child(STAGING)) if is_large else self.graph
        tasks = (self._write(store, name, layouts[name], shard) for name, shard in wanted)
        return _confirmed("write-shard", tasks, graph)

    def stage(self, store: Store, name: str) -> Column:
        """Store each block of a variable whose length is unknown, and give the column they make."""
        folders = [store.child(str(n)) for n in range(self.arrays[name].numblocks[0])]
        tasks = ((_stage, folder, self._block(name, n)) for n, folder in enumerate(folders))
        return JoinedView(_confirmed("stage-block", tasks, self.graph))

    def agrees(self, stored: Mapping[str, Column]) -> bool:
        """Whether a few blocks of each computed variable, computed again, equal the stored ones.

        One comes from each part of the data, and others each time. Variables get the same ones,
        since they may share the work.
        """
        # Not the global generator: scripts seed that, and would check the same rows for ever.
        draws = [random.SystemRandom().random() for _ in range(_CHECKED_BLOCKS)]
        tasks = []
        for name, array in self.arrays.items():
            lengths = array.chunks[0] if array.ndim else (0,)
            parts = np.array_split(np.arange(len(lengths)), min(len(lengths), _CHECKED_BLOCKS))
            chosen = [
                int(part[int(at * len(part))]) for part, at in zip(parts, draws, strict=False)
            ]
            starts: dict[int, int | None] = {n: sum(lengths[:n]) for n in chosen}
            if math.isnan(sum(lengths)):
                # Only the blocks at the ends have a known place.
                starts = {len(lengths) - 1: None, 0: 0}
            tasks += [(_agrees, stored[name], at, self._block(name, n)) for n, at in starts.items()]
        return all(_confirmed("check-block", tasks, self.graph))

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


def _confirmed(label: str, calls: Iterable[tuple[Any, ...]], graph: AnnotatedGraph) -> list[Any]:
    """`run`, on workers that have this process's code. One may join while the tasks run."""
    calls = list(calls)
    confirm_workers(imports := shipped_imports((calls, dict(graph))) if calls else {})
    results = run(label, calls, graph)
    confirm_workers(imports)
    return results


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


def _agrees(stored: Column, start: int | None, block: Array) -> bool:
    if not stored.shape:
        return digest_arrays([stored.load()]) == digest_arrays([block])
    start = len(stored) - len(block) if start is None else start
    if not 0 <= start <= len(stored) - len(block):
        return False
    return digest_arrays([stored.read(start, start + len(block))]) == digest_arrays([block])
