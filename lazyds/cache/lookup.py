"""Deciding between a hit and a build."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass

from lazyds.cache.entry import entry_for
from lazyds.cache.format.layout import Compression
from lazyds.cache.format.metadata import check_storable
from lazyds.cache.read.finished_build import FinishedBuild, NewerFormatError
from lazyds.cache.reasons import why_missing
from lazyds.cache.recipe import Recipe
from lazyds.cache.relatives import relatives_of
from lazyds.cache.write.build import BuildPlan, build
from lazyds.errors import CacheError, warn
from lazyds.fingerprint.foreign.inputs import ForeignInputs
from lazyds.model.table import Table
from lazyds.progress import log
from lazyds.storage.stages import working_in
from lazyds.storage.store import AccessDeniedError, Store
from lazyds.storage.urls import is_http


@dataclass(frozen=True)
class CacheLookup:
    """A cache that is wanted in the cache folder `root`.

    Attributes:
        agrees: Recomputes a sample and compares it, where the key may miss an edit to some code.
        is_outdated: Whether an earlier release misread the source, and stored it under this key.
        foreign: The files that other libraries read. Those libraries do not notice a change.
    """

    root: Store
    recipe: Recipe
    force: bool = False
    agrees: Callable[[FinishedBuild], bool] | None = None
    is_outdated: Callable[[FinishedBuild], bool] | None = None
    foreign: ForeignInputs | None = None

    def find(self) -> tuple[FinishedBuild | None, str]:
        """The cache if it can be trusted, and in words why or why not."""
        found, reason = look_up(self.root, self.recipe)
        if found and self.is_outdated and self.is_outdated(found):
            found, reason = None, "an earlier release of lazyds misread the source"
        if found and self.agrees and not self.agrees(found):
            found, reason = None, "a sample that was computed again differs from the cache"
            warn(
                f"Building {self.recipe.name} again: {reason}. Code that it calls has changed, or "
                "is not deterministic. If the latter, pass version=, which skips this check."
            )
        if found:
            log(f"Reusing {found.store.location}: {reason}")
        return found, reason

    def obtain(
        self,
        make: Callable[[], Table],
        compression: Compression = None,
        shard_bytes: int | None = None,
    ) -> FinishedBuild:
        """Find the cache, or wait for whoever is building it, or store what `make` gives.

        Raises:
            UnidentifiedError: A handle in `foreign` does not show what the key describes.
        """
        name, entry = self.recipe.name, entry_for(self.root, self.recipe)
        before = entry.pointer()
        found, reason = (None, "it was forced") if self.force else self.find()
        if found:
            return found
        if self.foreign:
            self.foreign.confirm()
        with working_in(entry.store, f"building {name}"):
            if not self.force:
                entry.recover()
            if (latest := entry.pointer()) != before:
                # Another process built it while this one waited, which satisfies `force` too.
                found, reason = self.find()
                if found:
                    return found
            log(f"Building {name}: {reason}")
            table = make()
            check_storable(table)
            plan = BuildPlan(
                table,
                self.recipe,
                compression,
                shard_bytes,
                reason,
                # A foreign file may have been other than it is now while a dead build read it.
                resume=not (self.force or self.foreign),
                needs_spot_check=self.agrees is not None,
                check_inputs=self.foreign.check if self.foreign else None,
                relatives=relatives_of(self.root, self.recipe, table, force=self.force),
            )
            return build(self.root, entry, plan, latest)


def look_up(root: Store, recipe: Recipe) -> tuple[FinishedBuild | None, str]:
    """The cache for a recipe if it is there and whole, and in words why or why not."""
    entry = entry_for(root, recipe)
    try:
        found = entry.current()
    except NewerFormatError:
        raise
    except CacheError:
        return None, "its metadata is damaged"
    if found is None:
        return None, why_missing(root, recipe)
    if found.record["key"] != recipe.key:
        return None, "its folder holds another dataset's build"
    try:
        _ = found.parts
    except CacheError:
        return None, "one of its parts is missing, damaged or changed"
    # A server need not list its folders. Reads there still raise on a missing shard.
    with contextlib.suppress(AccessDeniedError):
        if not is_http(root.location) and (missing := found.missing_shards()):
            return None, f"its shard {missing[0]} is missing"
    return found, "source, keys and options are unchanged"
