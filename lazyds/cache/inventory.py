"""Listing a cache folder, and pruning it of only what lazyds made."""

import contextlib
import os
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from lazyds.cache.entry import FOLDER_NAME, POINTER, SERIES, CacheEntry
from lazyds.cache.format.metadata import METADATA
from lazyds.cache.read.finished_build import FinishedBuild, NewerFormatError
from lazyds.digests import digest_json
from lazyds.errors import CacheError
from lazyds.storage.lease import is_lease, lease, live_leases
from lazyds.storage.stages import MARKER, STAGES
from lazyds.storage.store import TEMPORARY_SUFFIX, LocalStore, Store

State = Literal["current", "superseded", "unfinished", "building", "damaged", "newer format"]
_BUILD_FILE = re.compile(rf"(?s)(.+/)?zarr\.json|.+/c(\.\d+)*|.+{re.escape(TEMPORARY_SUFFIX)}")


@dataclass(frozen=True)
class CacheItem:
    """One build, or one stage such as a download.

    Attributes:
        kind: `"cache"`, or the kind of stage.
        folder: The folder in the cache folder that holds it.
        build: The build's id, for a cache.
        modified: When it was last written. A hit writes nothing, so this is not its last use.
        sources: The names of the files that it was made from, where those are recorded.
        series: For a dataset that could not be identified, what its builds share, and when this
            one was asked for.
    """

    kind: str
    name: str
    state: State
    folder: str
    build: str | None
    size: int
    modified: float
    sources: tuple[str, ...] = ()
    series: tuple[str, float] | None = None

    @property
    def path(self) -> str:
        return f"{self.folder}/{self.build}" if self.build else self.folder


def list_items(root: Store) -> list[CacheItem]:
    """All that lazyds keeps in a cache folder, oldest first."""
    found = [each for folder in _own_folders(root, "") for each in _builds(root, folder)]
    newest = dict(sorted(each.series for each in found if each.series))
    found = [
        replace(each, state="superseded")
        if each.series and each.series[1] < newest[each.series[0]]
        else each
        for each in found
    ]
    for kind in root.child(STAGES).names():
        for folder in _own_folders(root, f"{STAGES}/{kind}/"):
            store = root.child(folder)
            state: State = "building" if live_leases(store) else "current"
            found.append(CacheItem(kind, _name(folder), state, folder, None, *_usage(store)))
    return sorted(found, key=lambda each: each.modified)


def prune(
    root: Store,
    *,
    older_than: float | None = None,
    max_size: int | None = None,
    dry_run: bool = False,
) -> list[CacheItem]:
    """Delete dead and superseded builds, then by age in seconds, then the oldest past a size.

    Returns what was deleted, or in a dry run what would be. Live work is never touched.
    """
    everything = list_items(root)
    busy = {each.folder for each in everything if each.state == "building"}
    idle = [each for each in everything if each.folder not in busy]
    limit = -1 if older_than is None else time.time() - older_than
    doomed = [h for h in idle if h.state in ("unfinished", "superseded") or h.modified < limit]
    if max_size is not None:
        excess = sum(h.size for h in everything) - sum(h.size for h in doomed) - max_size
        for each in idle:
            if excess > 0 and each not in doomed:
                doomed.append(each)
                excess -= each.size
    return doomed if dry_run else [each for each in doomed if _delete(root, each)]


def _own_folders(root: Store, prefix: str) -> Iterator[str]:
    for name in (root.child(prefix.rstrip("/")) if prefix else root).names():
        if FOLDER_NAME.fullmatch(name):
            store = root.child(prefix + name)
            linked = isinstance(store, LocalStore) and os.path.islink(store.location)
            if not linked and {MARKER, POINTER} & set(store.names()):
                yield prefix + name


def _builds(root: Store, folder: str) -> Iterator[CacheItem]:
    entry = CacheEntry(root.child(folder))
    current, live, builds = entry.pointer(), live_leases(entry.store), entry.builds()
    if not builds:
        state: State = "building" if live else "unfinished"
        yield CacheItem("cache", _name(folder), state, folder, None, *_usage(entry.store))
    for build in builds:
        store, sources, series = entry.store.child(build), (), None
        state = "current" if build == current else "superseded"
        try:
            stored = FinishedBuild(store)
            sources = tuple(source["name"] for source in stored.attrs["sources"])
            if build == current and SERIES in (parts := stored.record["parts"]):
                series = digest_json([parts[SERIES]["id"], parts["options"]]), parts[SERIES]["time"]
        except FileNotFoundError:
            state = "damaged" if build == current else "building" if live else "unfinished"
        except CacheError as error:
            state = "newer format" if isinstance(error, NewerFormatError) else "damaged"
        yield CacheItem(
            "cache", _name(folder), state, folder, build, *_usage(store), sources, series
        )


def _name(folder: str) -> str:
    return folder.rpartition("/")[2].rpartition("-")[0]


def _usage(store: Store) -> tuple[int, float]:
    files = store.files().values()
    return sum(file.size for file in files), max((file.mtime for file in files), default=0.0)


def _delete(root: Store, item: CacheItem) -> bool:
    store = root.child(item.folder)
    if live_leases(store):
        return False
    with lease(store, "pruning"):
        if item.kind != "cache":
            for name in store.names():
                if not is_lease(name):
                    store.remove(name)
        elif not _delete_build(CacheEntry(store), item):
            return False
    _remove_empty_folders(store)
    return True


def _delete_build(entry: CacheEntry, item: CacheItem) -> bool:
    if item.build:
        if entry.pointer() == item.build:
            if item.state in ("unfinished", "superseded") and not item.series:
                # It was published after the listing was made.
                return False
            entry.store.remove(POINTER)
        build = entry.store.child(item.build)
        # Metadata goes first: stock readers would take the rest, without its shards, for zeros.
        own = filter(_BUILD_FILE.fullmatch, build.files())
        for name in sorted(own, key=lambda name: (name != METADATA, not name.endswith(METADATA))):
            build.remove(name)
        _remove_empty_folders(build)
    if not entry.builds():
        for name in entry.store.names():
            if name == MARKER or name.startswith(POINTER):
                entry.store.remove(name)
    return True


def _remove_empty_folders(store: Store) -> None:
    if isinstance(store, LocalStore):
        for folder, _, _ in os.walk(store.location, topdown=False):
            with contextlib.suppress(OSError):
                os.rmdir(folder)
