"""Deleting from a cache folder: only what lazyds made, and never work in progress."""

import contextlib
import os
import re

from lazyds.cache.entry import CacheEntry
from lazyds.cache.format.metadata import METADATA
from lazyds.cache.format.pointer import POINTER
from lazyds.cache.item import CacheItem
from lazyds.cache.names import NAMES, all_namings
from lazyds.cache.relatives import folders_of
from lazyds.storage.lease import is_lease, lease, live_leases
from lazyds.storage.stages import MARKER
from lazyds.storage.store import TEMPORARY_SUFFIX, LocalStore, Store

_BUILD_FILE = re.compile(rf"(?s)(.+/)?zarr\.json|.+/c(\.\d+)*|.+{re.escape(TEMPORARY_SUFFIX)}")


def delete_items(root: Store, items: list[CacheItem]) -> list[CacheItem]:
    """Delete some items in turn, and give those that went. One that came into use stays."""
    gone = [each for each in items if _delete(root, each)]
    if gone:
        _forget_names(root)
    return gone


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
    store.remove_empty_folders()
    return True


def _delete_build(entry: CacheEntry, item: CacheItem) -> bool:
    if item.build:
        if entry.pointer() == item.build:
            if not item.is_published:
                # It was published after the listing was made.
                return False
            entry.store.remove(POINTER)
        build = entry.store.child(item.build)
        # Metadata goes first: stock readers would take the rest, without its shards, for zeros.
        own = filter(_BUILD_FILE.fullmatch, build.files())
        for name in sorted(own, key=lambda name: (name != METADATA, not name.endswith(METADATA))):
            build.remove(name)
        build.remove_empty_folders()
    if not entry.builds():
        for name in entry.store.names():
            if name == MARKER or name.startswith(POINTER):
                entry.store.remove(name)
    return True


def _forget_names(root: Store) -> None:
    """Delete the namings whose caches are all gone."""
    # Read before the folders are listed, since a name is given after its cache is built.
    namings = all_namings(root)
    folders = folders_of(root, keys=[key for each in namings for key in each.keys])
    present = {folder.rpartition("-")[2] for folder in folders}
    for each in namings:
        if present.isdisjoint(each.keys):
            root.remove(each.path)
            root.child(each.path.rpartition("/")[0]).remove_empty_folders()
    if namings and isinstance(root, LocalStore):
        with contextlib.suppress(OSError):
            os.rmdir(root.path(NAMES))
