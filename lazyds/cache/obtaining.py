"""Deciding between a hit and a build."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

from lazyds.cache.build import Plan, build
from lazyds.cache.entry import Recipe, entry_for, look_up
from lazyds.cache.layout import Compression
from lazyds.cache.metadata import check_storable
from lazyds.cache.stored import Stored
from lazyds.errors import warn
from lazyds.files.stages import working_in
from lazyds.files.store import Store
from lazyds.model.table import Table
from lazyds.progress import printable

logger = logging.getLogger("lazyds")


@dataclass(frozen=True)
class Want:
    """A cache that is wanted in the cache folder `root`.

    Attributes:
        agrees: Recomputes a sample and compares it, where the key may miss an edit to some code.
    """

    root: Store
    recipe: Recipe
    force: bool = False
    agrees: Callable[[Stored], bool] | None = None

    def find(self) -> tuple[Stored | None, str]:
        """The cache if it can be trusted, and in words why or why not."""
        found, reason = look_up(self.root, self.recipe)
        if found and self.agrees and not self.agrees(found):
            found, reason = None, "a sample that was computed again differs from the cache"
            warn(
                f"Building {self.recipe.name} again: {reason}. Code that it calls has changed, or "
                "is not deterministic. If the latter, pass version=, which skips this check."
            )
        if found:
            logger.info("Reusing %s: %s", found.store.location, reason)
        return found, reason

    def obtain(
        self,
        make: Callable[[], Table],
        compression: Compression = None,
        shard_bytes: int | None = None,
    ) -> Stored:
        """Find the cache, or wait for whoever is building it, or store what `make` gives."""
        name, entry = self.recipe.name, entry_for(self.root, self.recipe)
        before = entry.pointer()
        found, reason = (None, "it was forced") if self.force else self.find()
        if found:
            return found
        with working_in(entry.store, f"building {name}"):
            if not self.force:
                entry.recover()
            if (latest := entry.pointer()) != before:
                # Another process built it while this one waited, which does for `force` too.
                found, reason = self.find()
                if found:
                    return found
            logger.info("Building %s: %s", printable(name), printable(reason))
            table = make()
            check_storable(table)
            plan = Plan(
                table,
                self.recipe,
                compression,
                shard_bytes,
                reason,
                resume=not self.force,
                distrust=self.agrees is not None,
            )
            return build(entry, plan, latest)
