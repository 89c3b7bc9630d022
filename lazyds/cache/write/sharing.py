"""Taking whole variables from other caches in the same folder, in place of writing them again.

A variable that is read straight from sources or caches has a *content id*: the digest of where its
values come from, as keys hash it. Each build records those. Where an id and the layout are equal,
so are the shards, and the store gives them a second name.
"""

import contextlib
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import PurePath
from typing import NamedTuple

from lazyds.cache.format.layout import ShardLayout
from lazyds.cache.format.shards import DamageError, ShardInfo, audit_shard
from lazyds.cache.read.finished_build import FinishedBuild
from lazyds.cache.write.scheduling import run
from lazyds.errors import CacheError, warn
from lazyds.model.column import Column
from lazyds.model.provenance import ChunksRoot, KnownRoot, key_of, roots_of
from lazyds.progress import log
from lazyds.storage.store import Store

Shard = tuple[str, int]


class SharedVariable(NamedTuple):
    """A variable of a finished build, by the name that it has there."""

    build: FinishedBuild
    name: str


def content_ids(columns: Mapping[str, Column]) -> dict[str, str]:
    """The id of each variable that has one. Code and data in memory can change unseen."""
    is_stored: dict[type, bool] = {}
    found = {}
    for name, column in columns.items():
        if column.uses_dask:
            continue
        roots = [root for root in roots_of(column.provenance) if not isinstance(root, ChunksRoot)]
        for root in roots:
            if type(root) not in is_stored:
                is_stored[type(root)] = root.lineage() is not None
        if roots and all(is_stored[type(root)] for root in roots):
            found[name] = key_of(column.provenance)
    return found


def find_shared(
    ids: Mapping[str, str], layouts: Mapping[str, ShardLayout], relatives: Iterable[FinishedBuild]
) -> dict[str, SharedVariable]:
    """The variables that some relative has, stored alike. The first to have one gives it."""
    found: dict[str, SharedVariable] = {}
    unlike = set()
    for build in relatives if ids else ():
        offered = _offered(build)
        for name in ids.keys() - found.keys():
            if (theirs := offered.get(ids[name])) is None:
                continue
            layout = build.layouts[theirs]
            if replace(layout, string_bytes=layouts[name].string_bytes) == layouts[name]:
                found[name] = SharedVariable(build, theirs)
            else:
                unlike.add(name)
        if len(found) == len(ids):
            break
    if unlike := unlike - found.keys():
        log(
            f"Writing {', '.join(sorted(unlike)[:5])} again: to share shards takes the same "
            "compression and shard_bytes as the cache that has them"
        )
    return found


def link_shards(
    root: Store, build: Store, shared: Mapping[str, SharedVariable], shards: list[Shard]
) -> dict[Shard, ShardInfo]:
    """Link some shards into a build in `root`. Those left out are for the caller to write."""
    calls = []
    for name, number in shards:
        other, theirs = shared[name]
        old, new = f"{_path_of(other.store)}/{theirs}", f"{_path_of(build)}/{name}"
        info = other.shard_infos[theirs][number]
        calls.append((_link, root, old, new, other.layouts[theirs], number, info))
    verdicts = dict(zip(shards, run("link-shard", calls), strict=True))
    if damage := [each for each in verdicts.values() if isinstance(each, str)]:
        warn(
            f"The shard {damage[0]}, so it is not shared. `lazyds verify` names each bad shard "
            "of that cache, and materialize(..., force=True) builds it again."
        )
    return {shard: each for shard, each in verdicts.items() if isinstance(each, ShardInfo)}


def _path_of(build: Store) -> str:
    """`<name>-<key>/<build id>`, where a build lies in its cache folder."""
    return "/".join(PurePath(build.location).parts[-2:])


def _offered(build: FinishedBuild) -> dict[str, str]:
    """A build's variables by each id that they have: as it was made, and as it is opened."""
    opened = KnownRoot("", build.checksum)
    offered = {key_of((opened, name)): name for name in build.layouts}
    recorded = build.record.get("content_ids", {})
    return offered | {recorded[name]: name for name in build.layouts if name in recorded}


def _link(
    root: Store, old: str, new: str, layout: ShardLayout, shard: int, info: ShardInfo
) -> ShardInfo | str | None:
    """Gives the shard's info, or what is wrong with it, or `None` if it cannot be had."""
    file = layout.file_name(shard)
    # Its cache may be pruned meanwhile, or be another user's. A store may be unable to copy.
    with contextlib.suppress(OSError, CacheError):
        try:
            # Before linking, since a resumed build checks a shard only against its own digest.
            audit_shard(root.child(old), layout, shard, info)
        except DamageError as error:
            is_there = file in root.child(old).names()
            return f"{root.child(old).location}/{file} is damaged ({error})" if is_there else None
        root.link(f"{old}/{file}", f"{new}/{file}")
        return info
    return None
