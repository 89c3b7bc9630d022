"""Laying out text, whose size a build must measure. Text from dask must be computed for that."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from dask.task_spec import TaskRef

from lazyds.cache.format.layout import ShardLayout
from lazyds.cache.format.metadata import STAGING
from lazyds.cache.format.shards import ShardInfo
from lazyds.cache.read.ranges import RangeReadColumn
from lazyds.cache.write.scheduling import run
from lazyds.cache.write.tasks import BuildGraph
from lazyds.convert.columns import conform
from lazyds.model.arrays import MemoryColumn
from lazyds.model.column import TEXT, Array
from lazyds.storage.store import Store

# A shard's task holds all its blocks. From this many, it pays to compute one first to measure it.
_MANY_BLOCKS = 8


def string_bytes(graph: BuildGraph, layouts: Mapping[str, ShardLayout]) -> dict[str, int]:
    """The mean size of a string by variable, given the layouts that short text would have.

    Computed text is left out, for `recut`, unless a shard would take many of its blocks.
    """
    found: dict[str, int] = {}
    blocks: dict[str, Any] = {}
    for name, layout in layouts.items():
        if not (layout.is_text and layout.shape and layout.shards):
            continue
        if name not in graph.arrays:
            found[name] = graph.columns[name].string_bytes
            continue
        lengths, *others = graph.arrays[name].chunks
        filled = [number for number, rows in enumerate(lengths) if rows]
        if len(filled) >= _MANY_BLOCKS * layout.shards:
            blocks[name] = (graph.names[name], filled[len(filled) // 2], *[0] * len(others))
    calls = ((_measure, TaskRef(key), name) for name, key in blocks.items())
    return found | dict(zip(blocks, run("measure-block", calls, graph.graph), strict=True))


def recut(
    store: Store,
    name: str,
    layout: ShardLayout,
    infos: Sequence[ShardInfo],
    shard_bytes: int | None,
) -> tuple[ShardLayout, Sequence[ShardInfo]]:
    """Measure text that was written as if it were short, and if it is long write it again."""
    size = RangeReadColumn(store.child(name), layout, dict(enumerate(infos))).string_bytes
    better = ShardLayout.plan(layout.shape, TEXT, layout.compression, shard_bytes, size)
    if better == replace(layout, string_bytes=size):
        return better, infos
    aside = f"{STAGING}/text/{name}"
    for file in map(layout.file_name, range(layout.shards)):
        store.move(f"{name}/{file}", f"{aside}/{file}")
    written = RangeReadColumn(store.child(aside), layout, dict(enumerate(infos)))
    shards = [(name, number) for number in range(better.shards)]
    return better, BuildGraph({name: written}).write(store, {name: better}, shards)


def _measure(block: Array, name: str) -> int:
    texts = conform(block, name, TEXT)
    return MemoryColumn(texts).string_bytes if texts.ndim and texts.size else 0
