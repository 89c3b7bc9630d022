"""A cache's place in the cache folder: `<name>-<key>/`, with its builds and a pointer to one."""

import calendar
import contextlib
import json
import re
import time
import uuid
from dataclasses import dataclass, field
from typing import Any

from lazyds.cache.format.manifest import Manifest
from lazyds.cache.format.metadata import FORMAT, METADATA
from lazyds.cache.format.pointer import BUILD_ID, read_pointer
from lazyds.cache.format.pointer import POINTER as POINTER
from lazyds.cache.read.finished_build import FinishedBuild
from lazyds.digests import digest_json
from lazyds.storage.store import Store, write
from lazyds.storage.urls import slug
from lazyds.threads import cached_property

# The part of a random key that says which dataset it is probably of, and when it was made.
SERIES = "series"
FOLDER_NAME = re.compile(r"(?P<name>.+)-(?P<key>[0-9a-f]{32})")
_TIME = "%Y%m%dT%H%M%S"


@dataclass(frozen=True)
class Recipe:
    """What a cache is made from.

    Attributes:
        name: Names its folder.
        key_parts: What the key is a digest of. All have `content`, `keys` and `options`. A revised
            reader adds `revision`. A derived dataset adds `computation`, and perhaps `folders` and
            `series`. They are stored as `parts`, so that a miss can be explained.
        sources: The `sources` attribute.
        lineage: The datasets and operations that it is derived from.
        fingerprints: Digests of the pieces of `computation`, which say which of them changed.
        is_named: Whether the user chose the name.
        manifest: For a per-file cache, the parts that hold its other variables.
    """

    name: str
    key_parts: dict[str, Any]
    sources: list[dict[str, Any]]
    lineage: dict[str, Any] | None = field(default=None)
    fingerprints: dict[str, Any] | None = None
    is_named: bool = False
    manifest: Manifest | None = None

    @cached_property
    def key(self) -> str:
        return digest_json({"format": FORMAT, **self.key_parts})


class CacheEntry:
    """The builds for one key. Only `prune` and `rm` delete one that was ever published."""

    def __init__(self, store: Store) -> None:
        self.store = store

    def pointer(self) -> str | None:
        """The id of the published build. A pointer that makes no sense counts as none."""
        return read_pointer(self.store)

    def current(self) -> FinishedBuild | None:
        """The published build."""
        build = self.pointer()
        try:
            return FinishedBuild(self.store.child(build)) if build else None
        except FileNotFoundError:
            return None

    def builds(self) -> list[str]:
        """Every build, finished or not, oldest first."""
        return [name for name in self.store.names() if BUILD_ID.fullmatch(name)]

    def is_finished(self, build: str) -> bool:
        return METADATA in self.store.child(build).names()

    def publish(self, build: str, *, replace: bool) -> None:
        """Point at a build. Without `replace`, the first of several processes to do so wins."""
        content = json.dumps({"build": build}).encode()
        if replace:
            write(self.store, POINTER, content)
        else:
            self.store.create(POINTER, content)
        self.store.sync()

    def recover(self) -> None:
        """Publish a build whose process was killed between finishing it and publishing it."""
        if POINTER not in self.store.names():
            for build in list(filter(self.is_finished, self.builds()))[-1:]:
                self.publish(build, replace=False)


def new_build_id() -> str:
    return f"{time.strftime(_TIME, time.gmtime())}-{uuid.uuid4().hex[:8]}"


def start_of(build: str) -> float:
    """When the build with an id began."""
    with contextlib.suppress(ValueError):
        return calendar.timegm(time.strptime(build.partition("-")[0], _TIME))
    return 0


def entry_for(root: Store, recipe: Recipe) -> CacheEntry:
    """Where a cache is or would be. One made when the source had another name is found too."""
    own = CacheEntry(root.child(f"{slug(recipe.name)}-{recipe.key}"))
    if own.pointer():
        return own
    renamed = (CacheEntry(root.child(n)) for n in root.names() if n.endswith(f"-{recipe.key}"))
    return next((entry for entry in renamed if entry.pointer()), own)
