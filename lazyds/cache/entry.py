"""A cache's place in the cache folder: `<name>-<key>/`, with its builds and a pointer to one."""

import calendar
import contextlib
import json
import re
import time
import uuid

from lazyds.cache.format.metadata import METADATA
from lazyds.cache.format.pointer import BUILD_ID, POINTER, read_pointer
from lazyds.cache.read.finished_build import FinishedBuild
from lazyds.cache.recipe import Recipe
from lazyds.storage.store import Store, write
from lazyds.storage.urls import slug

FOLDER_NAME = re.compile(r"(?P<name>.+)-(?P<key>[0-9a-f]{32})")
_TIME = "%Y%m%dT%H%M%S"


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
