"""Listing a cache folder, and choosing what to delete from it."""

import os
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from lazyds.cache.deletion import delete_items
from lazyds.cache.entry import FOLDER_NAME, CacheEntry, start_of
from lazyds.cache.format.pointer import POINTER
from lazyds.cache.item import CacheItem, State, counted_once, usage
from lazyds.cache.lineage import ancestor_keys
from lazyds.cache.names import all_namings
from lazyds.cache.part_items import (
    as_new_as_their_manifests,
    with_broken_manifests,
    with_needed_parts_current,
)
from lazyds.cache.read.finished_build import FinishedBuild, NewerFormatError
from lazyds.cache.recipe import SERIES
from lazyds.digests import digest_json
from lazyds.errors import CacheError
from lazyds.storage.lease import live_leases
from lazyds.storage.stages import MARKER, STAGES
from lazyds.storage.store import LocalStore, Store


def list_items(root: Store, *, stages: bool = True) -> list[CacheItem]:
    """All that lazyds keeps in a cache folder, oldest first.

    Shared bytes count for the oldest current cache that has them, since `prune` keeps that.
    """
    found = [each for folder in _own_folders(root, "") for each in _builds(root, folder)]
    found = with_needed_parts_current(list(_with_successions(root, with_broken_manifests(found))))
    for kind in root.child(STAGES).names() if stages else ():
        for folder in _own_folders(root, f"{STAGES}/{kind}/"):
            store = root.child(folder)
            state: State = "building" if live_leases(store) else "current"
            found.append(CacheItem(kind, _name(folder), state, folder, None, *usage(store)))
    found.sort(key=lambda each: (each.modified, len(each.ancestors)))
    by_standing = sorted(found, key=lambda each: each.state != "current")
    counted = {each.path: each for each in counted_once(by_standing)}
    return [counted[each.path] for each in found]


def prune(
    root: Store,
    *,
    older_than: float | None = None,
    max_size: int | None = None,
    dry_run: bool = False,
) -> list[CacheItem]:
    """Delete dead and superseded builds, then by age in seconds, then the oldest past a size.

    Returns what `delete` does. Live work is never touched.
    """
    everything = as_new_as_their_manifests(list_items(root))
    busy = {each.folder for each in everything if each.state == "building"}
    idle = [each for each in everything if each.folder not in busy]
    limit = -1 if older_than is None else time.time() - older_than
    doomed = [
        each for each in idle if each.state in ("unfinished", "superseded") or each.modified < limit
    ]
    if max_size is not None:
        taken = {each.path for each in doomed}
        kept = list(counted_once(each for each in everything if each.path not in taken))
        excess = sum(each.size for each in kept) - max_size
        holders = Counter(inode for each in kept for inode in each.links)
        for each in _derived_first([each for each in kept if each.folder not in busy]):
            if excess > 0:
                doomed.append(each)
                holders.subtract(each.links.keys())
                held = sum(size for inode, size in each.links.items() if holders[inode])
                excess -= each.size + each.shared - held
    return delete(root, doomed, everything, dry_run=dry_run)


def delete(
    root: Store, doomed: list[CacheItem], everything: list[CacheItem], *, dry_run: bool
) -> list[CacheItem]:
    """Give what was deleted, or in a dry run what would be, with `size` as the bytes freed."""
    gone = doomed if dry_run else delete_items(root, doomed)
    paths = {each.path for each in gone}
    kept = (each for each in everything if each.path not in paths)
    return list(counted_once(reversed(gone), kept))[::-1]


def _derived_first(items: list[CacheItem]) -> list[CacheItem]:
    """The items in their order, except that each comes after all that are derived from it."""
    descendants = defaultdict(list)
    for each in items:
        for key in each.ancestors | each.parts:
            descendants[key].append(each)
    ordered: dict[str, CacheItem] = {}
    for each in items:
        # A lineage names a manifest, but not its parts.
        joining = [one for one in descendants[each.key] if each.key in one.parts]
        family = descendants[each.key] + [d for one in joining for d in descendants[one.key]]
        # A cache has its parent's ancestors and one more.
        for one in [*sorted(family, key=lambda d: -len(d.ancestors)), each]:
            ordered.setdefault(one.path, one)
    return list(ordered.values())


def _with_successions(root: Store, builds: list[CacheItem]) -> Iterator[CacheItem]:
    """The builds under the names that users gave them, and superseded if a newer one took over."""
    sound = {each.key for each in builds if each.state == "current"}
    names: dict[str, str] = {}
    holders: dict[str, list[str]] = {}
    for naming in all_namings(root):
        names.update(dict.fromkeys(naming.keys, naming.name))
        # So a name falls back to the cache before, when the newest is deleted or damaged.
        if not sound.isdisjoint(naming.keys):
            holders.pop(naming.name, None)
            holders[naming.name] = naming.keys
    held = {key: name for name, keys in holders.items() for key in keys}
    newest = dict(sorted(each.series for each in builds if each.series))
    for each in builds:
        is_past = each.key in names or (each.series and each.series[1] < newest[each.series[0]])
        is_superseded = each.state == "current" and is_past and each.key not in held
        yield replace(
            each,
            name=held.get(each.key) or names.get(each.key) or each.name,
            state="superseded" if is_superseded else each.state,
        )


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
        yield CacheItem("cache", _name(folder), state, folder, None, *usage(entry.store))
    for build in builds:
        store, is_published, facts = entry.store.child(build), build == current, {}
        state = "current" if is_published else "superseded"
        try:
            facts = _facts(FinishedBuild(store), is_published)
        except FileNotFoundError:
            state = "damaged" if is_published else "building" if live else "unfinished"
        except CacheError as error:
            state = "newer format" if isinstance(error, NewerFormatError) else "damaged"
        item = CacheItem("cache", _name(folder), state, folder, build, *usage(store))
        if state in ("building", "unfinished"):
            # It may hold nothing but links, which have the times of older builds.
            facts["modified"] = max(item.modified, start_of(build))
        yield replace(item, is_published=is_published, **facts)


def _facts(stored: FinishedBuild, is_published: bool) -> dict[str, Any]:
    parts, series = stored.record["parts"], None
    if is_published and SERIES in parts:
        series = digest_json([parts[SERIES]["id"], parts["options"]]), parts[SERIES]["time"]
    return {
        "sources": tuple(source["name"] for source in stored.attrs["sources"]),
        "ancestors": ancestor_keys(stored.record["lineage"]),
        "parts": frozenset(stored.keys[1:]),
        "reason": stored.record["reason"],
        "series": series,
    }


def _name(folder: str) -> str:
    return folder.rpartition("/")[2].rpartition("-")[0]
