"""Building a cache: write a private folder, make it durable, then publish it in one step."""

import contextlib
import math
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numcodecs
import numpy as np

from lazyds.cache.entry import CacheEntry, new_build_id
from lazyds.cache.format.layout import Compression, ShardLayout
from lazyds.cache.format.metadata import STAGING, metadata_files, write_metadata
from lazyds.cache.format.pointer import POINTER
from lazyds.cache.format.shards import ShardInfo
from lazyds.cache.read.finished_build import FinishedBuild
from lazyds.cache.read.shard_maps import check_again
from lazyds.cache.recipe import Recipe
from lazyds.cache.write.scheduling import StaleWorkerError, run
from lazyds.cache.write.sharing import Shard, content_ids, find_shared, link_shards
from lazyds.cache.write.tasks import BuildGraph, audit
from lazyds.cache.write.text import recut, string_bytes
from lazyds.errors import CacheError, DatasetError, LazydsError
from lazyds.model.table import Table
from lazyds.progress import format_bytes, log, progress
from lazyds.storage.stages import NO_ROOM, unwritable
from lazyds.storage.store import LocalStore, Store


@dataclass(frozen=True)
class BuildPlan:
    """One build to do.

    Attributes:
        reason: Why it is built, in words.
        resume: Whether shards that a dead build finished may be kept.
        needs_spot_check: Whether the key may miss an edit to the code that computes the values.
        check_inputs: Raises if what the key describes has changed, where reads would not notice.
        relatives: Builds in the same cache folder that may have some of the variables.
    """

    table: Table
    recipe: Recipe
    compression: Compression
    shard_bytes: int | None
    reason: str
    resume: bool
    needs_spot_check: bool
    check_inputs: Callable[[], None] | None = None
    relatives: Iterable[FinishedBuild] = ()


def build(root: Store, entry: CacheEntry, plan: BuildPlan, before: str | None) -> FinishedBuild:
    """Build, and publish in place of the build `before`.

    The caller holds the entry's lease, though nothing here counts on that.
    """
    build_id = new_build_id()
    # A pointer that makes no sense must be replaced too.
    replacing = before is not None or (POINTER in entry.store.names() and not entry.pointer())
    try:
        _fill(root, entry, entry.store.child(build_id), plan)
        if entry.pointer() == before:
            entry.publish(build_id, replace=replacing)
    except (OSError, LazydsError) as error:
        # Had another process got there first, it might have taken this build's shards.
        if entry.pointer() == before:
            if isinstance(error, OSError) and error.errno in NO_ROOM:
                raise unwritable(entry.store.location, error) from error
            raise
    for debris in _unfinished(entry) if entry.pointer() == build_id else [build_id]:
        with contextlib.suppress(OSError):
            entry.store.remove(debris)
    published = entry.current()
    if published is None:
        raise CacheError(f"{entry.store.location} was pruned while it was being built. Try again.")
    return published


def _fill(root: Store, entry: CacheEntry, store: Store, plan: BuildPlan) -> None:
    # Data that is copied from a cache gets a new CRC, which would hide damage since its last check.
    check_again()
    table = _with_known_lengths(store, plan.table)
    graph = BuildGraph(dict(table.columns()))

    def lay_out(name: str, size: int | None = None) -> ShardLayout:
        column = graph.columns[name]
        return ShardLayout.plan(
            column.shape, column.dtype, plan.compression, plan.shard_bytes, size
        )

    layouts = {name: lay_out(name) for name in graph.columns}
    layouts |= {name: lay_out(name, size) for name, size in string_bytes(graph, layouts).items()}
    # Shards of the same rows go together, so that a source is read from start to end once.
    shards = [(name, number) for name, each in layouts.items() for number in range(each.shards)]
    shards.sort(key=lambda shard: shard[1] / layouts[shard[0]].shards)
    done = _adopt(entry, store, layouts, shards) if plan.resume else {}
    if plan.needs_spot_check and not _reproducible(graph, store, layouts, done):
        done = {}
    if done:
        log(f"Resuming with {len(done)} of {len(shards)} shards finished")
    todo = [shard for shard in shards if shard not in done]
    ids = content_ids(dict(plan.table.columns()))
    shared = find_shared(ids, layouts, plan.relatives)
    _check_space(store, graph, layouts, [shard for shard in todo if shard[0] not in shared])
    with (
        _discarding_if_stale(store, plan),
        _reporting_progress(store, layouts, shards, f"Building {plan.recipe.name}"),
    ):
        done |= link_shards(root, store, shared, [each for each in todo if each[0] in shared])
        todo = [shard for shard in todo if shard not in done]
        done.update(zip(todo, graph.write(store, layouts, todo), strict=True))
    shard_infos: dict[str, Sequence[ShardInfo]] = {
        name: [done[name, n] for n in range(each.shards)] for name, each in layouts.items()
    }
    store.remove(STAGING)
    _check_files(store, layouts, done)
    for name, each in layouts.items():
        if each.is_text and each.string_bytes is None:
            layouts[name], shard_infos[name] = recut(
                store, name, each, shard_infos[name], plan.shard_bytes
            )
            store.remove(STAGING)
    recipe = plan.recipe
    record = {
        "name": recipe.name,
        "key": recipe.key,
        "parts": recipe.key_parts,
        "lineage": recipe.lineage,
        "reason": plan.reason,
        "content_ids": ids,
        "fingerprints": recipe.fingerprints,
    }
    files = metadata_files(table, layouts, shard_infos, recipe.sources, record, recipe.manifest)
    write_metadata(store, files)


@contextlib.contextmanager
def _discarding_if_stale(store: Store, plan: BuildPlan) -> Iterator[None]:
    """Delete what was written if its inputs or code changed, and raise that, not a read's error."""
    try:
        yield
    except StaleWorkerError:
        _empty(store)
        raise
    finally:
        try:
            if plan.check_inputs:
                plan.check_inputs()
        except LazydsError:
            _empty(store)
            raise


def _empty(store: Store) -> None:
    for name in store.names():
        store.remove(name)


def _with_known_lengths(store: Store, table: Table) -> Table:
    """Stage each variable whose length only computing it can tell."""
    fields = dict(table.fields)
    for number, (name, each) in enumerate(table.fields.items()):
        if any(map(math.isnan, each.column.shape[1:])):
            raise DatasetError(
                f"The rows of {name!r} are of unknown size. Call compute_chunk_sizes() on its "
                "dask array."
            )
        if any(map(math.isnan, each.column.shape)):
            staged = BuildGraph({name: each.column}).stage(store.child(f"{STAGING}/{number}"), name)
            fields[name] = replace(each, column=staged)
    return replace(table, fields=fields)


def _unfinished(entry: CacheEntry) -> list[str]:
    return [each for each in entry.builds() if not entry.is_finished(each)]


def _adopt(
    entry: CacheEntry, store: Store, layouts: dict[str, ShardLayout], shards: list[Shard]
) -> dict[Shard, ShardInfo]:
    """Take over the sound shards of dead builds, which had the same key and so the same source."""
    names = {f"{name}/{layouts[name].file_name(number)}": (name, number) for name, number in shards}
    own = os.path.basename(store.location)
    taken: dict[Shard, None] = {}
    for dead in _unfinished(entry):
        if dead != own:
            with contextlib.suppress(OSError):
                for file in entry.store.child(dead).files().keys() & names.keys():
                    entry.store.move(f"{dead}/{file}", f"{own}/{file}")
                    taken[names[file]] = None
                entry.store.remove(dead)
    verdicts = run("audit-shard", ((audit, store.child(n), layouts[n], s, None) for n, s in taken))
    return {s: v for s, v in zip(taken, verdicts, strict=True) if isinstance(v, ShardInfo)}


def _reproducible(
    graph: BuildGraph, store: Store, layouts: dict[str, ShardLayout], done: dict[Shard, ShardInfo]
) -> bool:
    """Whether today's code gives one adopted shard of each computed variable again."""
    sample = list({name: (name, number) for name, number in done if name in graph.arrays}.values())
    return graph.write(store, layouts, sample) == [done[shard] for shard in sample]


def _check_space(
    store: Store, graph: BuildGraph, layouts: dict[str, ShardLayout], todo: list[Shard]
) -> None:
    free = store.free_bytes()
    sizes = dict.fromkeys(layouts, 0.0)
    for name, number in todo:
        sizes[name] += layouts[name].raw_bytes(number)
    if free is None or sum(sizes.values()) <= free:
        return
    for name, layout in layouts.items():
        if layout.compression and layout.shards > 1:
            last = layout.rows - layout.chunk_rows
            starts = np.linspace(0, last, 5).astype(np.int64)
            values = graph.columns[name].runs(starts, np.full(5, layout.chunk_rows))
            sample = "\n".join(values.flat).encode() if layout.is_text else values.tobytes()
            sizes[name] *= len(numcodecs.Zstd().encode(sample)) / len(sample)
    if (needed := sum(sizes.values())) > free:
        raise CacheError(
            f"The cache needs about {format_bytes(needed)}, but {store.location} has only "
            f"{format_bytes(free)} of free space. Free some (see `lazyds prune`), name another "
            "cache_dir, or store fewer keys or smaller images."
        )


def _check_files(
    store: Store, layouts: dict[str, ShardLayout], done: dict[Shard, ShardInfo]
) -> None:
    """Make sure that every shard is here, and clear away what killed workers left."""
    files = store.files()
    for (name, number), info in done.items():
        file = f"{name}/{layouts[name].file_name(number)}"
        if file not in files or files.pop(file).size != info.size:
            raise CacheError(
                f"The shard {store.location}/{file} was written, but is not there. Every dask "
                "worker must see the same cache folder, and nothing may delete from it meanwhile."
            )
    for debris in files:
        store.remove(debris)


@contextlib.contextmanager
def _reporting_progress(
    store: Store, layouts: dict[str, ShardLayout], shards: list[Shard], description: str
) -> Iterator[None]:
    """Report progress by watching shards appear, which works under any scheduler."""
    sizes = {f"{n}/{layouts[n].file_name(s)}": layouts[n].raw_bytes(s) for n, s in shards}
    seconds = (0.25 if isinstance(store, LocalStore) else 2) * (1 + len(sizes) / 500)
    finished = threading.Event()
    with progress(description, sum(sizes.values()), delay=0) as advance:

        def watch() -> None:
            while not finished.wait(seconds):
                with contextlib.suppress(OSError, CacheError):
                    advance(sum(sizes.pop(name, 0) for name in store.files()))

        watcher = threading.Thread(target=watch, daemon=True)
        watcher.start()
        try:
            yield
        finally:
            finished.set()
            watcher.join()
        advance(sum(sizes.values()))
